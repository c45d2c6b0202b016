"""Models and samples in."""
