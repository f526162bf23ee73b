"""Tensors seen as [batch, channels, positions], in either memory format."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwright.nn import _torch

_ACCUMULATORS = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _ACCUMULATORS:
        raise NotImplementedError(f"{dtype} is not supported. Pass float64, float32, float16 or bfloat16.")
    return _ACCUMULATORS[dtype]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator(tensor.dtype))


def is_channels_last(x: Tensor) -> bool:
    if x.is_contiguous() or x.ndim < 3:
        return False
    if x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return True
    channel, *strides = x.stride()[1:]
    return channel > 0 and all(stride > channel for stride, size in zip(strides, x.shape[2:]) if size > 1)


def is_in_order(x: Tensor, channels_last: bool) -> bool:
    """Whether its memory holds its values in that order, without gaps."""
    if not channels_last:
        in_order = x.is_contiguous()
    elif x.ndim in _FORMATS:
        in_order = x.is_contiguous(memory_format=_FORMATS[x.ndim])
    else:
        in_order = x.movedim(1, -1).is_contiguous()
    # A lazy negation or a lazy zero has other values than its memory.
    return in_order and not x.is_neg() and x.data_ptr() != 0


def empty_in_format(shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    if channels_last:
        return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=dtype, device=device)
    sizes: Sequence[Any] = shape or [()]
    return torch.empty(*sizes, dtype=dtype, device=device)  # They parse faster one by one.


def aligned(x: Tensor, y: Tensor, empty_like: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Both without gaps and in the memory order of x."""
    if x.is_neg() or not (x.is_contiguous() or x.stride() == torch.empty_like(x, device="meta").stride()):
        x = empty_like(x).copy_(x)
    if y.is_neg() or y.stride() != x.stride() or y.dtype is not x.dtype or not y.data_ptr():
        y = empty_like(x).copy_(y)
    return x, y


def as_3d(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], math.prod(x.shape[2:]))


def from_3d(y: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """A result in that shape and format. It is no view, since callers may write to it."""
    y = y.reshape(shape)
    y = y.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else y.contiguous()
    return y if torch.is_grad_enabled() or _torch.is_transformed() else y.detach()
