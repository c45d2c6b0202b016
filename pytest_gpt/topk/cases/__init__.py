"""Which hard inputs there are, and how they are made."""
