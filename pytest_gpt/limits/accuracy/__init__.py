"""The limit on accuracy: tolerances and scores, their losses, and the proof that they can fail at all."""
