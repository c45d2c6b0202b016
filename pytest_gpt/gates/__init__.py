"""What an engine must pass, one file a gate. The same gates serve a search and a check."""
