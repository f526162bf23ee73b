"""The `triton` backend: kernels for the passes of `portable`, under the same definitions."""
