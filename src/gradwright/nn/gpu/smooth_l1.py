"""`smooth_l1_loss`: one pass forward, one backward."""

from functools import lru_cache

import torch
import triton.language as tl
from torch import Tensor

from gradwright.nn import formulas
from gradwright.nn.geometry import accumulator, aligned
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.launch import Launch, Value, formula, inline, kernel, run
from gradwright.nn.gpu.reduction import finish, hand_in
from gradwright.nn.gpu.tiles import load, locate, read, write

_TILE, _PER_THREAD = 4096, 16
_loss = formula(formulas.smooth_l1)


def smooth_l1(x: Tensor, y: Tensor, beta: float, reduction: str, dtype: torch.dtype, backend: str) -> Tensor:
    x, y = _operands(x, y)
    launch = _plan(False, x.numel(), reduction)
    programs, is_each = launch.grid[0], reduction == "none"
    loss = torch.empty_like(x) if is_each else x.new_empty((), dtype=dtype)
    partial = None if is_each or programs == 1 else x.new_empty((2, programs), dtype=accumulator(x.dtype))
    run((launch,), (x, y, partial, loss), beta)
    finish(partial, loss, None, reduction)
    return loss


def smooth_l1_backward(g: Tensor, x: Tensor, y: Tensor, beta: float, reduction: str, backend: str) -> Tensor:
    x, y = _operands(x, y)
    scale = _operands(x, g)[1] if reduction == "none" else tiles.dense(g)
    gradient = torch.empty_like(x)
    run((_plan(True, x.numel(), reduction),), (x, y, scale, gradient), beta)
    return gradient


def _operands(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = aligned(x, y, torch.empty_like)
    return x if tiles.is_aligned(x) else x.clone(), y if tiles.is_aligned(y) else y.clone()


@lru_cache(tiles.PLANS)
def _plan(is_backward: bool, count: int, reduction: str) -> Launch:
    tile = tiles.line_tile(count, _TILE)
    constants = (count, int(reduction == "mean"), reduction == "none", tile)
    return Launch(_slopes if is_backward else _values, tile.steps(count), *constants, warps=tile.warps(_PER_THREAD))


@inline
def _slope(difference: Value, beta: Value) -> Value:
    ratio = tl.where(difference == 0, difference, difference / tl.full((), beta, difference.dtype))
    return tl.where(ratio > 1, 1, tl.where(ratio < -1, -1, ratio))


@kernel("x", "y", "loss")
def _values(
    x: Value, y: Value, partial: Value, loss: Value, beta: tl.float64, count: Value, is_mean: Value, EACH: tl.constexpr,
    T: tl.constexpr,
) -> None:  # fmt: skip
    step = tl.program_id(0).to(T.INDEX)
    place, _, inside = locate(step * 0, 0, 1, step, 1, count, T)
    difference = read(x, place) - read(y, place)
    losses = _loss(difference, _slope(difference, beta), tl.full((), beta, difference.dtype) / 2)
    if EACH:
        write(loss, place, losses, T)
    else:
        own = tl.minimum(count - step * T.LENGTH, T.LENGTH).to(losses.dtype)
        hand_in(partial, loss, None, tl.sum(tl.where(inside, losses, 0)), own, is_mean)


@kernel("x", "y", "g", "out")
def _slopes(
    x: Value, y: Value, g: Value, out: Value, beta: tl.float64, count: Value, is_mean: Value, EACH: tl.constexpr,
    T: tl.constexpr,
) -> None:  # fmt: skip
    step = (tl.num_programs(0) - 1 - tl.program_id(0)).to(T.INDEX)  # What forward read last may be in the cache.
    place = locate(step * 0, 0, 1, step, 1, count, T)[0]
    slope = _slope(read(x, place) - read(y, place), beta)
    scale = read(g, place) if EACH else load(g, True) / tl.where(is_mean != 0, count, 1).to(slope.dtype)
    write(out, place, slope * scale, T)
