"""A `transformers` model that generates: split into engines, and put together again around them."""
