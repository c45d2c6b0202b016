"""Routes, search orders, metrics, timing statistics and verdicts: pure, NumPy only."""
