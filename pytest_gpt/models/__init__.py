"""The sources that engines are built from: ONNX files, PyTorch modules and a backend's own formats."""
