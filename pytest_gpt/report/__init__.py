"""Records in; terminal text and JSON out."""
