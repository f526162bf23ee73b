"""What the operators check and convert in the same way."""

import operator
from typing import Any

import torch
from torch import Tensor

from gradwright.nn import _torch


def reduction_of(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is not None or reduce is not None:
        return _torch.legacy_reduction(size_average, reduce)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{reduction} is not a valid value for reduction. Choose from: mean, sum, none.")
    return reduction


def require_tensors(required: dict[str, object], **optional: object) -> None:
    for name, value in (required | optional).items():
        if not isinstance(value, Tensor) and (value is not None or name in required):
            raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}.")


def integer(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not (isinstance(value, int | torch.SymInt) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    return value if isinstance(value, int | torch.SymInt) else operator.index(value)


def is_autocast(tensor: Tensor) -> bool:
    """Under autocast PyTorch's losses are float32."""
    return _torch.is_any_autocast_enabled() and torch.is_autocast_enabled(tensor.device.type)


def require_in_range(values: Tensor, is_outside: Tensor, message: str) -> None:
    """`message` has a place for the first value that is outside."""
    if _torch.is_transformed():
        return  # Python cannot branch under vmap. The lookup that follows raises.
    if not _torch.has_values(values):
        _torch.assert_async(~is_outside.any(), message.format("?"))
    elif is_outside.any():
        raise IndexError(message.format(values[is_outside][0].item()))
