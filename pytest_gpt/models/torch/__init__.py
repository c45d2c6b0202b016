"""PyTorch modules: their identity, their outputs and their export."""
