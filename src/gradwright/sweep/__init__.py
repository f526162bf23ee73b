"""PyTorch's own database of operators and modules, put through the engine on one device."""
