"""`smooth_l1_loss`: one pass forward, one backward."""

from typing import Any

import torch
from torch import Tensor

from gradwright.nn import formulas
from gradwright.nn.cpu.elements import Pointer, advance, inline, load, looping, pointer, store, summing, wide
from gradwright.nn.cpu.launch import Kernel
from gradwright.nn.cpu.memory import TOKENS, address, empty_like, scalar
from gradwright.nn.geometry import accumulator, aligned

_RUN = 1024  # losses summed in the accumulating dtype before they join a float64 total
_loss = inline(formulas.smooth_l1)


def smooth_l1(x: Tensor, y: Tensor, beta: float, reduction: str, dtype: torch.dtype, backend: str) -> Tensor:
    x, y = aligned(x, y, empty_like)
    count = x.numel()
    losses = empty_like(x) if reduction == "none" else None
    total, _, _ = _forward(count, count, TOKENS[x.dtype], x.data_ptr(), y.data_ptr(), address(losses), beta)
    if losses is not None:
        return losses
    loss = scalar(total / count if reduction == "mean" else total, accumulator(x.dtype))
    return loss if loss.dtype is dtype else loss.to(dtype)


def smooth_l1_backward(g: Tensor, x: Tensor, y: Tensor, beta: float, reduction: str, backend: str) -> Tensor:
    x, y = aligned(x, y, empty_like)
    count = x.numel()
    each, scale = (aligned(x, g, empty_like)[1], 1.0) if reduction == "none" else (None, g.item())
    gradient = empty_like(x)
    scale = scale / count if reduction == "mean" else scale
    _backward(
        count, count, TOKENS[x.dtype], x.data_ptr(), y.data_ptr(), address(each), gradient.data_ptr(), beta, scale
    )
    return gradient


@inline
def _slope(difference: Any, beta: Any, one: Any) -> Any:
    ratio = difference if difference == 0 else difference / beta
    return one if ratio > one else -one if ratio < -one else ratio


@summing
def _summed(x: Pointer, y: Pointer, count: int, beta: Any) -> Any:
    total = wide(0, x)
    for i in range(count):
        difference = load(x, i) - load(y, i)
        total += _loss(difference, _slope(difference, beta, wide(1, x)), beta * wide(0.5, x))
    return total


@looping
def _each(x: Pointer, y: Pointer, losses: Pointer, count: int, beta: Any) -> None:
    for i in range(count):
        difference = load(x, i) - load(y, i)
        store(losses, i, _loss(difference, _slope(difference, beta, wide(1, x)), beta * wide(0.5, x)))


@Kernel
def _forward(start: int, stop: int, token: Any, x: int, y: int, losses: int, beta: float) -> tuple[float, ...]:
    total = 0.0
    for first in range(start, stop, _RUN):
        xs, ys, count = advance(pointer(x, token), first), advance(pointer(y, token), first), min(_RUN, stop - first)
        if losses:
            _each(xs, ys, advance(pointer(losses, token), first), count, wide(beta, token))
        else:
            total += _summed(xs, ys, count, wide(beta, token))
    return total, 0.0, 0.0


@Kernel
def _backward(
    start: int, stop: int, token: Any, x: int, y: int, g: int, out: int, beta: float, scale: float
) -> tuple[float, ...]:
    xs, ys, gs, outs = pointer(x, token), pointer(y, token), pointer(g, token), pointer(out, token)
    width, one, uniform = wide(beta, token), wide(1, token), wide(scale, token)
    if g:
        for i in range(start, stop):
            store(outs, i, _slope(load(xs, i) - load(ys, i), width, one) * load(gs, i))
    else:
        for i in range(start, stop):
            store(outs, i, _slope(load(xs, i) - load(ys, i), width, one) * uniform)
    return 0.0, 0.0, 0.0
