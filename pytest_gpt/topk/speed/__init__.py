"""Two kernels, timed in pairs over a grid."""
