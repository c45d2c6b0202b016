"""Whether one answer is right."""
