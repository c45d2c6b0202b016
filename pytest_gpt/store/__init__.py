"""Pins, engines and journals on disk."""
