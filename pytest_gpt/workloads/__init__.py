"""What engines are built from and run on: one call for each sample, or the user's own loop."""
