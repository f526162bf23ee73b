"""The passes of `smooth_l1_loss`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn import formulas
from gradwright.nn.geometry import accumulator, aligned
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.tiles import TILE, Value, load, store

_loss = tiles.formula(formulas.smooth_l1)


def smooth_l1_values(x: Tensor, y: Tensor, beta: float, summed: bool) -> Tensor:
    x, y = aligned(x, y, torch.empty_like)
    programs = triton.cdiv(x.numel(), TILE)
    out = x.new_empty(programs, dtype=accumulator(x.dtype)) if summed else torch.empty_like(x)
    tiles.launch(_values, programs, x, y, out, beta, x.numel(), SUMMED=summed, BLOCK=_block(x))
    return out.sum() if summed else out


def smooth_l1_slopes(x: Tensor, y: Tensor, beta: float, scale: Tensor) -> Tensor:
    x, y = aligned(x, y, torch.empty_like)
    scale = aligned(x, scale, torch.empty_like)[1] if scale.ndim else tiles.plain(scale)
    out = torch.empty_like(x)
    tiles.launch(
        _slopes, triton.cdiv(x.numel(), TILE), x, y, scale, out, beta, x.numel(), EACH=scale.ndim > 0, BLOCK=_block(x)
    )
    return out


def _block(x: Tensor) -> int:
    return min(TILE, triton.next_power_of_2(x.numel()))


@triton.jit
def _slope(difference: Value, beta: Value) -> Value:
    ratio = tl.where(difference == 0, difference, difference / tl.full((), beta, difference.dtype))
    return tl.where(ratio > 1, 1, tl.where(ratio < -1, -1, ratio))


@triton.jit
def _values(
    x: Value, y: Value, out: Value, beta: tl.float64, count: Value, SUMMED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    difference = load(x + i, i < count) - load(y + i, i < count)
    losses = _loss(difference, _slope(difference, beta), tl.full((), beta, difference.dtype) / 2)
    if SUMMED:
        tl.store(out + tl.program_id(0), tl.sum(losses, 0))
    else:
        store(out + i, losses, i < count)


@triton.jit
def _slopes(
    x: Value,
    y: Value,
    scale: Value,
    out: Value,
    beta: tl.float64,
    count: Value,
    EACH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slope = _slope(load(x + i, i < count) - load(y + i, i < count), beta)
    store(out + i, slope * load(scale + i * (1 if EACH else 0), i < count), i < count)
