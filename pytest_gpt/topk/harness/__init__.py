"""Putting cases to a kernel, and shrinking, saving and pinning what comes back."""
