"""`bilinear` as matrix products, on every backend.

The output and all three gradients are partial derivatives of the one form sum(W[o, i, j] g[n, o] a[n, i] b[n, j]).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradwright.nn import _torch
from gradwright.nn.backends import select
from gradwright.nn.geometry import accumulator
from gradwright.nn.operators.arguments import is_autocast, require_tensors
from gradwright.nn.primitive import primitive

_ROWS = 256
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 18, 1 << 24  # elements of the largest temporary: a core's cache, or few launches
_WEIGHT = 3  # after the three vectors, among the partial derivatives


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """See `torch.nn.functional.bilinear`."""
    require_tensors({"input1": input1, "input2": input2, "weight": weight}, bias=bias)
    select(input1, input2, weight, bias)
    if input1.ndim != input2.ndim or input1.shape[:-1] != input2.shape[:-1]:
        raise RuntimeError(f"bilinear(): the batch dimensions of {list(input1.shape)} and {list(input2.shape)} differ")
    features = (input1.size(-1), input2.size(-1))
    if weight.shape[1:] != features:
        error = IndexError if weight.ndim < 3 else RuntimeError
        raise error(f"bilinear(): the weight {list(weight.shape)} does not fit the features {list(features)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"bilinear(): the bias {list(bias.shape)} does not fit {weight.shape[0]} outputs")
    dtype = torch.promote_types(torch.promote_types(input1.dtype, input2.dtype), weight.dtype)
    if not (input1.dtype is input2.dtype is weight.dtype or is_autocast(input1)):
        raise RuntimeError(f"bilinear(): the dtypes {input1.dtype}, {input2.dtype} and {weight.dtype} differ")
    rows = math.prod(input1.shape[:-1])
    a, b = (x if x.ndim == 2 else x.reshape(rows, x.shape[-1]) for x in (input1, input2))
    output = bilinear_product(a, b, weight, accumulator(dtype), "portable")
    if bias is not None:
        output, dtype = output + bias, torch.promote_types(dtype, bias.dtype)
    return output.to(dtype).reshape(*input1.shape[:-1], weight.shape[0]) if input1.ndim != 2 else output.to(dtype)


@primitive("(Tensor a, Tensor b, Tensor weight, ScalarType dtype, str backend) -> Tensor", opaque=True)
def bilinear_product(a: Tensor, b: Tensor, weight: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    return _partials(weight, [None, a, b], [0], dtype)[0]


@primitive(
    "(Tensor g, Tensor a, Tensor b, Tensor weight, int[] wanted, str backend) -> (Tensor, Tensor, Tensor)", opaque=True
)
def bilinear_backward(
    g: Tensor, a: Tensor, b: Tensor, weight: Tensor, wanted: list[int], backend: str
) -> tuple[Tensor | None, ...]:
    partials = _partials(weight, [g, a, b], wanted, g.dtype)
    return partials.get(1), partials.get(2), partials.get(_WEIGHT)


def _partials(weight: Tensor, vectors: Sequence[Any], wanted: Sequence[int], dtype: torch.dtype) -> dict[int, Tensor]:
    """The matrix products run along one axis of the weight, and the temporaries span the other two."""
    if is_autocast(weight):
        with torch.autocast(weight.device.type, enabled=False):
            return _partials(weight, vectors, wanted, dtype)
    longest = 1 if weight.shape[1] >= weight.shape[2] else 2
    order = [longest, 0, 3 - longest] if 2 * weight.shape[0] < weight.shape[longest] else [0, 1, 2]
    matrix = weight.permute(order).to(dtype).contiguous()
    ordered = [None if (vector := vectors[axis]) is None else vector.to(dtype) for axis in order]
    places = [which if which == _WEIGHT else order.index(which) for which in wanted]
    batch, limit = vectors[1].shape[0], _CPU_BLOCK if weight.is_cpu else _DEVICE_BLOCK
    # A graph would keep every block anyway, and a tracer needs only the shapes.
    is_whole = torch.is_grad_enabled() or _torch.is_transformed() or not _torch.has_values(weight)
    if is_whole or batch * matrix.shape[1] * matrix.shape[2] <= limit:
        found = _block(matrix, ordered, places)
    else:
        found = _blocked(matrix, ordered, places, batch, limit)
    partials = {order[place]: partial for place, partial in found.items() if place != _WEIGHT}
    if _WEIGHT in found:
        partials[_WEIGHT] = found[_WEIGHT].permute([order.index(axis) for axis in range(3)]).contiguous()
    return partials


def _block(weight: Tensor, vectors: Sequence[Any], wanted: Sequence[int]) -> dict[int, Tensor]:
    main, outer, inner = vectors
    matrix = weight.flatten(1)
    found = {}
    if 0 in wanted or _WEIGHT in wanted:
        products = (outer[:, :, None] * inner[:, None, :]).reshape(outer.shape[0], matrix.shape[1])
        if 0 in wanted:
            found[0] = products @ matrix.T
        if _WEIGHT in wanted:
            found[_WEIGHT] = (main.T @ products).reshape(weight.shape)
        del products
    if 1 in wanted or 2 in wanted:
        forms = (main @ matrix).reshape(main.shape[0], *weight.shape[1:])
        if 1 in wanted:
            found[1] = (forms * inner[:, None, :]).sum(2)
        if 2 in wanted:
            found[2] = (forms * outer[:, :, None]).sum(1)
    return found


def _blocked(
    weight: Tensor, vectors: Sequence[Tensor | None], wanted: Sequence[int], batch: int, limit: int
) -> dict[int, Tensor]:
    _, height, width = weight.shape
    span = max(1, min(height, limit // (min(batch, _ROWS) * width)))
    step = max(1, limit // (span * width))
    totals = {w: weight.new_zeros(weight.shape if w == _WEIGHT else (batch, weight.shape[w])) for w in wanted}
    for first in range(0, height, span):
        part = slice(first, first + span)
        for start in range(0, batch, step):
            rows = slice(start, start + step)
            places = ((rows,), (rows, part), (rows,), (slice(None), part))
            pieces = [None if vector is None else vector[place] for vector, place in zip(vectors, places)]
            for which, partial in _block(weight[:, part], pieces, wanted).items():
                totals[which][places[which]].add_(partial)
    return totals


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _derivative(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    gradients = bilinear_backward(g, *ctx.saved_tensors, [1 + i for i in range(3) if needs[i]], "portable")
    return *(gradient if need else None for gradient, need in zip(gradients, needs)), None, None


bilinear_product.differentiate(_save, _derivative)
