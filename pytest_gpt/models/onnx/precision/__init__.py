"""Rewrites of an ONNX graph to a lower precision, for the whole graph, by group or by layer."""
