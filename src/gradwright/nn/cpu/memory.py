"""Tensors as kernels need them: dense, with a known order, and fresh ones in huge pages."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

TOKENS = {
    torch.float64: np.float64(0),
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
}
_CPU = torch.device("cpu")
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def advised(tensor: Tensor) -> Tensor:
    """Faulting in a large fresh tensor 4 kB at a time costs more than computing it."""
    size = tensor.nbytes
    if size >= 2 * _HUGE_PAGE and _libc is not None:
        address = tensor.data_ptr()
        start = address + -address % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), mmap.MADV_HUGEPAGE)
    return tensor


def empty(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    if channels_last:
        return advised(torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=dtype, device=_CPU))
    return advised(torch.empty(*shape, dtype=dtype, device=_CPU) if shape else scalar(0, dtype))


def empty_like(tensor: Tensor) -> Tensor:
    return advised(torch.empty_like(tensor))


def scalar(value: float, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device=_CPU)


def dense(tensor: Tensor, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """The tensor itself where its memory already holds its values in that dtype and order."""
    if not channels_last:
        in_order = tensor.is_contiguous()
    elif tensor.ndim in _FORMATS:
        in_order = tensor.is_contiguous(memory_format=_FORMATS[tensor.ndim])
    else:
        in_order = tensor.movedim(1, -1).is_contiguous()
    # A lazy negation or a lazy zero has other values than its memory.
    if in_order and tensor.dtype is dtype and not tensor.is_neg() and tensor.data_ptr():
        return tensor
    return empty(tensor.shape, dtype, channels_last).copy_(tensor)


def dense_or_none(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else dense(tensor, dtype)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
