"""The public `Backend` class, the registry, and one folder a runtime."""
