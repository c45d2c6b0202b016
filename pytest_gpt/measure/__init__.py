"""Building, running and timing engines, in processes of their own. Nothing here passes a verdict."""
