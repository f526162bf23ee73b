"""`index`: from a subscript to one run of dimensions and a flat position in them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwright.nn.backends import is_tiny, select
from gradwright.nn.operators.arguments import require_tensors
from gradwright.nn.operators.take import flat_positions, take

_MASKS = (torch.bool, torch.uint8)
_ALL = slice(None)


def index(x: Tensor, indices: Any) -> Tensor:
    """`x[indices]`. Where indices repeat, backward adds in a fixed order, and in float32 or wider."""
    require_tensors({"x": x})
    # At this size PyTorch's own backward is one plain loop in the order of the indices.
    if is_tiny(x) and is_tiny(result := x[indices]):
        return result
    items = _items(indices)
    if (
        all(isinstance(item, Tensor) and item.dtype is torch.int64 and item.ndim for item in items)
        and len(items) <= x.ndim
    ):
        dims, tensors = list(range(len(items))), list(items)
    else:
        x, dims, tensors = _apply_basic(x, items)
    if not tensors:
        return x[...]
    if not x.is_cpu:
        tensors = [tensor.to(x.device) for tensor in tensors]
    backend = select(x, *tensors)
    if any(tensor.shape != tensors[0].shape for tensor in tensors[1:]):
        try:
            tensors = torch.broadcast_tensors(*tensors)
        except RuntimeError:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            raise IndexError(
                f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
            ) from None
    positions = None
    for dim, tensor in zip(dims, tensors):
        positions = flat_positions(tensor, positions, x.shape[dim], dim, backend)

    start = dims[0]
    if dims[-1] - start >= len(dims):  # With slices between them, the indexed dimensions come first.
        x, start = x.movedim(dims, list(range(len(dims)))), 0
    elif len(dims) == tensors[0].ndim == 1 and not x.is_contiguous():  # The result keeps the input's memory order.
        order = (
            sorted(range(x.ndim), key=lambda dim: -x.stride()[dim])
            if not torch.compiler.is_compiling()
            else list(range(x.ndim))
        )
        start = order.index(start)
        return take(x.permute(order), positions, start, start + 1, backend).permute(
            [order.index(d) for d in range(x.ndim)]
        )
    return take(x, positions, start, start + len(dims), backend)


def _items(indices: Any) -> Sequence[Any]:
    if isinstance(indices, tuple):
        return indices
    # PyTorch reads a short list that holds anything but numbers as a tuple.
    is_short = isinstance(indices, list) and len(indices) < 32
    if is_short and any(
        i is None or i is ... or isinstance(i, Tensor | slice | Sequence | np.ndarray) for i in indices
    ):
        return indices
    return (indices,)


def _apply_basic(x: Tensor, items: Sequence[Any]) -> tuple[Tensor, list[int], list[Tensor]]:
    """The view that integers, slices and None select, and an integer tensor for each of its indexed dimensions."""
    items = [_as_item(item) for item in items]
    used = sum(0 if item is None or item is ... else item.ndim if _is_mask(item) else 1 for item in items)
    if used > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    basic: list[Any] = []
    dims: list[int] = []
    tensors: list[Tensor] = []
    selectors: list[slice | None]
    source = dim = 0  # in x, and in the view
    for item in items:
        if item is ... or item is None or not isinstance(item, Tensor):
            width = x.ndim - used if item is ... else 1
            basic += [_ALL] * width if item is ... else [item]
            source += 0 if item is None else width
            dim += width if item is ... or item is None or isinstance(item, slice) else 0
            continue
        if not _is_mask(item):
            found, selectors = [item.long()], [_ALL]
        elif item.ndim == 0:  # True adds a dimension of one element, and False one of none.
            found, selectors = [item.reshape(1).nonzero()[:, 0]], [None]
        elif item.shape != x.shape[source : source + item.ndim]:
            raise IndexError(
                f"The shape of the mask {list(item.shape)} does not match {list(x.shape)} at index {source}"
            )
        else:
            found, selectors = list(item.nonzero().unbind(1)), [_ALL] * item.ndim
        basic += selectors
        tensors += found
        dims += range(dim, dim + len(found))
        dim += len(found)
        source += 0 if selectors[0] is None else len(found)
    return (x if all(item == _ALL for item in basic) else x[tuple(basic)]), dims, tensors


def _as_item(item: Any) -> Any:
    if isinstance(item, bool | np.bool_ | np.ndarray | Sequence):
        tensor = torch.as_tensor(item)
        item = tensor.long() if isinstance(item, Sequence) and not tensor.numel() else tensor
    if not isinstance(item, Tensor) or _is_mask(item):
        return item
    if item.ndim == 0 and not item.is_floating_point() and not item.is_complex():
        return int(item)
    if item.dtype not in (torch.int64, torch.int32):
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    return item


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in _MASKS
