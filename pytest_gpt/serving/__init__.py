"""What `load()` needs to run an export in a service."""
