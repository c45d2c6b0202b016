"""PyTorch's AOTInductor, on the CPU and on an NVIDIA GPU."""
