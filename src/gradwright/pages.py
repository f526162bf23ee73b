"""Huge pages for large tensors on the CPU. The checker and the operators share this."""

import ctypes
import mmap
import sys

from torch import Tensor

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
