"""Rewrites of an ONNX graph to fp16, bf16 and int8, for the whole graph or by group."""
