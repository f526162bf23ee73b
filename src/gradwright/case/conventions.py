"""Where PyTorch documents a gradient that is not the derivative of forward.

Under `Conventions` these calls are rewritten so that it is, and the code around them can be judged.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

OPERATORS = frozenset(
    [
        "embedding",
        "embedding_renorm_",
        "_embedding_bag",
        "linalg_cholesky_ex",
        "cholesky",
        "_linalg_eigh",
        "cholesky_solve",
        "cholesky_inverse",
        "_to_dense",
    ]
)


def _embedding(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The row of `padding_idx` is frozen, `max_norm` acts outside autograd, and frequent rows are scaled down."""
    off = {"max_norm": None, "scale_grad_by_freq": False} | ({"padding_idx": None} if function is F.embedding else {})
    return function(*args, **kwargs | off)  # `torch.nn.functional` passes its options on by name.


def _hermitian(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Forward reads one triangle, and backward takes the matrix to be Hermitian."""
    if not args:
        return function(**kwargs)
    return function((args[0] + args[0].mH) / 2, *args[1:], **kwargs)


def _triangular(position: int) -> Callable[..., Any]:
    """Forward reads one triangle of a Cholesky factor, and backward takes the other to be zero."""

    def rewrite(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) <= position:
            return function(*args, **kwargs)
        upper = kwargs.get("upper", any(args[position + 1 :]))
        factor = args[position].triu() if upper else args[position].tril()
        return function(*args[:position], factor, *args[position + 1 :], **kwargs)

    return rewrite


def _unmasked(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """By default, no gradient reaches the places that a sparse tensor leaves out."""
    return function(*args, **kwargs | {"masked_grad": False})


_linalg = torch.linalg
_REWRITES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.embedding, F.embedding_bag), _embedding),
    **dict.fromkeys((_linalg.cholesky, _linalg.cholesky_ex, _linalg.eigh, _linalg.eigvalsh), _hermitian),
    **dict.fromkeys((torch.cholesky, Tensor.cholesky), _hermitian),
    **dict.fromkeys((torch.cholesky_inverse, Tensor.cholesky_inverse), _triangular(0)),
    **dict.fromkeys((torch.cholesky_solve, Tensor.cholesky_solve), _triangular(1)),
    Tensor.to_dense: _unmasked,
}


class Conventions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inside a custom function's forward, PyTorch's backward plays no part.
        if func in _REWRITES and torch.is_grad_enabled():
            return _REWRITES[func](func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
