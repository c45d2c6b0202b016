"""Tune, replay, check and race, and the worker process that builds run in."""
