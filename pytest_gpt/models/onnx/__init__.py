"""ONNX files, and rewrites of their precision."""
