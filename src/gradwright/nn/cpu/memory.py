"""Tensors as kernels need them: dense, with a known order, and fresh ones in huge pages."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradwright.nn.geometry import empty_in_format, is_in_order
from gradwright.pages import advised

TOKENS = {
    torch.float64: np.float64(0),
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
}
_CPU = torch.device("cpu")


def empty(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    return advised(empty_in_format(shape, dtype, _CPU, channels_last))


def empty_like(tensor: Tensor) -> Tensor:
    return advised(torch.empty_like(tensor))


def scalar(value: float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device=_CPU)


def dense(tensor: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """The tensor itself where its memory already holds its values in that dtype and order."""
    if tensor.dtype is dtype and is_in_order(tensor, channels_last):
        return tensor
    return empty(tensor.shape, dtype, channels_last).copy_(tensor)


def dense_or_none(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else dense(tensor, dtype)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
