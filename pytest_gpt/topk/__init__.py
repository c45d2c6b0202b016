"""The top-k checker: the oracle, the suite of hard inputs, and the timing grid."""
