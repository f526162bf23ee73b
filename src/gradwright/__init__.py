"""Find wrong gradients in PyTorch functions, training steps and device backends."""
