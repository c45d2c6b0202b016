"""Samples in: their files, their fit to a model, and their shapes."""
