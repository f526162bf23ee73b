"""The `numba` backend. Numba keys its cache by a kernel's own file, so clear __pycache__ after editing a helper."""
