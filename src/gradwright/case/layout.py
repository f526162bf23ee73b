"""How a tensor's values lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.tensors import dense, is_inexact


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


@dataclass(frozen=True)
class Strided:
    strides: tuple[int, ...]
    offset: int = 0
    view: bool = False

    @staticmethod
    def of(tensor: Tensor) -> "Strided | None":
        """The tensor's layout, or None for the plain one."""
        if tensor.stride() == dense_strides(tensor.shape) and not tensor.storage_offset():
            return None
        return Strided(tensor.stride(), int(tensor.storage_offset()), _torch.is_view(tensor))

    def overlaps(self, shape: Sequence[int]) -> bool:
        """Whether two elements may share an address."""
        reach = 0
        for stride, size in sorted(zip(self.strides, shape)):
            if size > 1 and stride <= reach:
                return True
            reach += stride * max(size - 1, 0)
        return False

    def storage_size(self, shape: Sequence[int]) -> int:
        """At least the dense size, so that a kernel that ignores strides reads a wrong number and does not crash."""
        span = 1 + sum(stride * max(size - 1, 0) for stride, size in zip(self.strides, shape))
        return self.offset + max(span, math.prod(shape))

    def place(self, values: Tensor) -> Tensor:
        # A stray read of an integer gap must still be an index in range.
        gap = math.nan if is_inexact(values) else values.min().item() if values.numel() else 0
        storage = values.new_full((self.storage_size(values.shape),), gap)
        tensor = storage.as_strided(values.shape, self.strides, self.offset)
        once = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        tensor[once].copy_(values[once])
        return tensor if self.view else tensor.detach()


class Mkldnn:
    """oneDNN's opaque layout."""

    def place(self, values: Tensor) -> Tensor:
        return values.to_mkldnn()


@dataclass(frozen=True, eq=False)
class Sparse:
    """The pattern of a sparse tensor. The operand holds the stored values."""

    indices: Tensor
    shape: torch.Size
    layout: torch.layout
    blocksize: tuple[int, ...] | None
    given: "Sparse | None" = None  # the user's pattern, where this one was filled in

    @staticmethod
    def split(tensor: Tensor) -> tuple["Sparse", Tensor]:
        blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = tuple(tensor.values().shape[tensor.ndim - tensor.dense_dim() - 1 :][:2]) if blocked else None
        coo = tensor.to_sparse_coo().coalesce()
        return Sparse(coo.indices(), tensor.shape, tensor.layout, blocksize), coo.values()

    def place(self, values: Tensor) -> Tensor:
        indices = self.indices.to(values.device, copy=True)
        coo = torch.sparse_coo_tensor(
            indices, values, self.shape, device=values.device, is_coalesced=True, check_invariants=False
        )
        return coo if self.layout == torch.sparse_coo else coo.to_sparse(layout=self.layout, blocksize=self.blocksize)

    def filled(self) -> "Sparse":
        """The pattern that stores every element."""
        indices = torch.ones(self.shape[: len(self.indices)], dtype=torch.bool, device="cpu").nonzero().T
        return Sparse(indices, self.shape, self.layout, self.blocksize, self)

    def stored(self, tensor: Tensor) -> Tensor:
        return dense(tensor)[tuple(self.indices.to(tensor.device))]
