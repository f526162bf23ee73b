"""Gathering along a run of dimensions, and adding back. Each is the other's derivative, at every order."""

import math
from typing import Any

from torch import Tensor

from gradwright.nn.backends import module_of
from gradwright.nn.geometry import from_3d
from gradwright.nn.operators.arguments import require_in_range
from gradwright.nn.primitive import primitive


def require_indices(index: Tensor, size: int, dim: int) -> Tensor:
    """Returns which are outside, for where nothing can be raised."""
    is_outside = (index < -size) | (index >= size)
    where = f" for dimension {dim} with size {size}" if isinstance(size, int) else ""
    require_in_range(index, is_outside, "index {} is out of bounds" + where)
    return is_outside


@primitive(
    "(Tensor index, Tensor? outer, SymInt size, int dim, str backend) -> Tensor", opaque=True, takes_gradient=False
)
def flat_positions(index: Tensor, outer: Tensor | None, size: int, dim: int, backend: str) -> Tensor:
    """The positions so far, extended by one more dimension. Nothing is read until every index is known to fit."""
    is_outside = require_indices(index, size, dim)
    wrapped = index.where(index >= 0, index + size)
    if outer is not None:
        wrapped, is_outside = outer * size + wrapped, is_outside | (outer < 0)
    return wrapped.masked_fill(is_outside, -1).contiguous()  # Under vmap, the lookup then raises.


@primitive("(Tensor x, Tensor positions, int start, int stop, str backend) -> Tensor", opaque=True)
def take(x: Tensor, positions: Tensor, start: int, stop: int, backend: str) -> Tensor:
    merged = x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
    rows = merged.index_select(start, positions.flatten())
    return from_3d(rows, (*x.shape[:start], *positions.shape, *x.shape[stop:]), False)


@primitive("(Tensor g, Tensor positions, int start, int stop, SymInt[] shape, str backend) -> Tensor", opaque=True)
def put(g: Tensor, positions: Tensor, start: int, stop: int, shape: list[int], backend: str) -> Tensor:
    rows = g.reshape(math.prod(shape[:start]), positions.numel(), math.prod(shape[stop:]))
    return from_3d(module_of(backend).add_rows(rows, positions.flatten(), math.prod(shape[start:stop])), shape, False)


def _save_take(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, positions, start, stop, backend = inputs
    ctx.save_for_backward(positions)
    ctx.options = (start, stop, x.shape, backend)


def _save_put(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, positions, start, stop, _, backend = inputs
    ctx.save_for_backward(positions)
    ctx.options = (start, stop, backend)


def _take_derivative(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    return put(g, *ctx.saved_tensors, *ctx.options), None, None, None, None


def _put_derivative(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    return take(g, *ctx.saved_tensors, *ctx.options), None, None, None, None, None


take.differentiate(_save_take, _take_derivative)
put.differentiate(_save_put, _put_derivative)
