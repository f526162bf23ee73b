"""Operators whose result is not a function of their inputs' values, by definition."""

ALLOCATORS = frozenset(("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"))
FOLLOW_MEMORY = frozenset(
    ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_", "set_")
)
# One of several right answers: the sign of a singular vector, the order of eigenvalues.
UNSPECIFIED = frozenset(("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals"))
