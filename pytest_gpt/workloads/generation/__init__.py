"""`run=Generate(...)`: the workload of a `transformers` model's own `generate()`."""
