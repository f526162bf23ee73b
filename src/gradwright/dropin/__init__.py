"""`gradcheck` and `gradgradcheck` with PyTorch's signatures, on our oracle."""
