"""One tensor of an example."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from gradwright.case.layout import Mkldnn, Sparse, Strided
from gradwright.case.tensors import contiguous_copy, dense

Role = Literal["argument", "parameter", "buffer", "captured", "grad_output"]


class Record:
    """A dataclass whose instances are never changed, only copied."""

    def but(self, **changes: Any) -> Self:
        # `dataclasses.replace` is five times as slow, and a check makes thousands of these copies.
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy


@dataclass(eq=False)
class Operand(Record):
    """A description of a tensor. Each run gets a fresh tensor made from it, so `value` is never written to."""

    name: str
    value: Tensor
    requires_grad: bool = False
    role: Role = "argument"
    layout: Strided | Sparse | Mkldnn | None = None
    written: bool = False  # forward changes it in place
    same_as: int | None = None  # the earlier operand whose very tensor is passed in its place
    # For a large parameter that forward leaves alone: the value, and copies of it by dtype that all runs share.
    shared: tuple[Tensor, dict[torch.dtype, Tensor]] | None = None

    @staticmethod
    def of(name: str, tensor: Tensor, role: Role) -> "Operand":
        if tensor.layout == torch.strided:
            return Operand(name, tensor.detach(), tensor.requires_grad, role, Strided.of(tensor))
        if tensor.is_mkldnn:
            return Operand(name, tensor.detach().to_dense(), tensor.requires_grad, role, Mkldnn())
        pattern, values = Sparse.split(tensor.detach())
        return Operand(name, values, tensor.requires_grad, role, pattern)

    @property
    def is_free(self) -> bool:
        """Whether callers choose its shape and layout."""
        return self.role in ("argument", "grad_output") and not isinstance(self.layout, Sparse | Mkldnn)

    @property
    def overlaps(self) -> bool:
        return isinstance(self.layout, Strided) and self.layout.overlaps(self.value.shape)

    def fresh(self, dtype: torch.dtype | None = None, shift: tuple[Tensor, float] | None = None) -> Tensor:
        """A new tensor with these values, moved by `shift = (direction, distance)`, in this layout."""
        dtype = dtype or self.value.dtype
        if self.shared and self.shared[0] is self.value and shift is None and self.layout is None:
            if dtype not in (copies := self.shared[1]):
                copies[dtype] = contiguous_copy(self.value, dtype)
            return copies[dtype].detach()
        values = contiguous_copy(self.value, dtype)
        if shift is not None:
            values.add_(shift[0], alpha=shift[1])
        if self.layout is None or (shift is not None and self.overlaps):
            return values
        tensor = self.layout.place(values)
        # Differences reach every element, and backward sees the pattern that it was given.
        if shift is None and isinstance(self.layout, Sparse) and (given := self.layout.given):
            return given.place(given.stored(tensor))
        return tensor

    def elements(self, tensor: Tensor) -> Tensor:
        """The part of a tensor like this one, such as its gradient, that lines up with `value`."""
        return self.layout.stored(tensor) if isinstance(self.layout, Sparse) else dense(tensor)
