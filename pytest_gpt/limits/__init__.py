"""What a guard can hold an engine to. Each limit is declared, stored, compared, checked and reported by one file."""
