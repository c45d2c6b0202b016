"""Exact top-k for decode-time sparse attention: `gvr.gpu.topk` for tensors, `gvr.reference.topk` for NumPy arrays."""
