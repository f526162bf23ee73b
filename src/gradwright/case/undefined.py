"""Operators whose result is not a function of their inputs' values, by definition."""

from typing import Any

import torch

from gradwright import _torch
from gradwright.case.tensors import is_inexact

ALLOCATORS = frozenset(("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"))
_RESIZERS = frozenset(("resize_", "resize_as_"))
FOLLOW_MEMORY = _RESIZERS | {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_"}
# One of several right answers: the sign of a singular vector, the order of eigenvalues.
UNSPECIFIED = frozenset(("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals"))
_SCATTERS = frozenset(("scatter", "index_put", "index_copy", "put", "max_unpool2d", "max_unpool3d"))


class FreshMemory(_torch.OperatorMode):
    """Fills what `empty` and its kin return, and what `resize_` adds. Integers are filled only with an integer."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self._value = value

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _torch.operator_name(op)
        kept = args[0].untyped_storage().nbytes() if name in _RESIZERS and args[0].layout == torch.strided else None
        result = fresh = op(*args, **kwargs)
        if kept is not None:
            whole = result.as_strided((result.untyped_storage().nbytes() // result.element_size(),), (1,), 0)
            fresh = whole[kept // result.element_size() :]
        if (name in ALLOCATORS or kept is not None) and (is_inexact(result) or isinstance(self._value, int)):
            fresh.fill_(self._value)
        return result


def writes_twice(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call that has run assigns twice to one place, so that its threads race."""
    name = _torch.operator_name(op).removesuffix("_")
    if name not in _SCATTERS:
        return False
    arguments = _torch.named_arguments(op, args, kwargs)
    if arguments.get("accumulate") or arguments.get("reduce") or "value" in arguments:
        return False
    if name.startswith("max_unpool"):
        planes = arguments["indices"].flatten(-len(arguments["output_size"]))
        return bool((planes.sort().values.diff() == 0).any())
    counts = torch.zeros_like(arguments["self"], dtype=torch.float32)
    one = counts.new_ones(())
    if name == "index_put":
        torch.ops.aten.index_put_(counts, arguments["indices"], one, True)
        return bool((counts > 1).any())
    index = arguments["index"]
    if name == "scatter":
        return bool((counts.scatter_add_(arguments["dim"], index, one.expand(index.shape)) > 1).any())
    return index.unique().numel() < index.numel()
