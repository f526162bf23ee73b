"""Small facts about tensors and dtypes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.pages import advised

_HUGE = 1 << 19  # elements
_BLOCK = 1 << 17  # elements handled at once, so that temporaries stay small and in the cache


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


@functools.cache
def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dense(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return tensor.to_dense(masked_grad=False)
    return tensor.clone() if _torch.is_symbolic_zero(tensor) else tensor


def contiguous_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.numel() < _HUGE or not tensor.is_cpu or type(tensor) is not Tensor:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return advised(torch.empty(tensor.shape, dtype=dtype, device="cpu")).copy_(tensor)


def reals(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The tensor as one row of real numbers on the CPU. A complex element gives two. It may share memory."""
    if not tensor.is_cpu:
        tensor = tensor.cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(dtype).reshape(-1)


def from_reals(row: Tensor, like: Tensor) -> Tensor:
    """The inverse of `reals`, in the row's precision and on the device of `like`."""
    shaped = torch.view_as_complex(row.view(*like.shape, 2)) if like.is_complex() else row.view(like.shape)
    return shaped if like.is_cpu else shaped.to(like.device)


def blocks(*rows: Tensor) -> list[tuple[Tensor, ...]]:
    return [rows] if len(rows[0]) <= _BLOCK else list(zip(*(row.split(_BLOCK) for row in rows)))


def real_count(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def norm(row: Tensor) -> float:
    return torch.linalg.vector_norm(row).item()


def all_finite(tensor: Tensor) -> bool:
    """A sum answers in one pass, unless it overflows."""
    if tensor.dtype == torch.complex32:  # It has no sum.
        tensor = tensor.to(torch.complex64)
    return not is_inexact(tensor) or math.isfinite(abs(tensor.sum().item())) or bool(tensor.isfinite().all())


def magnitude(tensor: Tensor) -> float:
    """The typical size of the finite elements, from a sample, or 1 where they are all zero."""
    row = tensor.reshape(-1)
    sample = reals(row[:: len(row) // 4096 | 1])
    size = norm(sample)
    if not math.isfinite(size) or size > 1e8:
        sample = sample[sample.isfinite()]
        size = norm(sample)
    return size / math.sqrt(len(sample)) if 0 < size < math.inf else 1.0


def identical(a: Tensor, b: Tensor) -> bool:
    """`torch.equal`, which lacks complex32."""
    return torch.equal(reals(a), reals(b)) if a.dtype == torch.complex32 else torch.equal(a, b)


def is_hermitian(tensor: Tensor) -> bool:
    """Up to rounding, for a matrix or a batch of them."""
    if tensor.ndim < 2 or not tensor.shape[-1] == tensor.shape[-2] > 1 or not tensor.numel():
        return False
    corner = tensor[..., :32, :32]  # Most matrices show at once that they are not.
    close = 8 * epsilon(tensor.dtype) * magnitude(corner)
    return all(bool((part - part.mH).abs().max() <= close) for part in (corner, tensor))


def same_values(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (identical(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested sequences, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, Mapping):
        return tensors_in(list(value.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    return []
