"""pytest's items and reports, to and from the guard."""
