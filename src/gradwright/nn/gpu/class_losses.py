"""The passes of the losses over classes. The channels of a tile are the classes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn import formulas
from gradwright.nn.geometry import accumulator
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.tiles import Value, load, own_tile, store, strided

_spread_target, _softmax_slope = tiles.formula(formulas.spread_target), tiles.formula(formulas.softmax_slope)


def softmax_sums(
    x: Tensor, probabilities: Tensor | None, weight: Tensor | None, keep: float, spread: float
) -> tuple[Tensor, ...]:
    figures = x.new_empty((4, x.shape[0], x.shape[2]), dtype=accumulator(x.dtype))
    x, arguments, flags = _operands(x, probabilities, weight, keep, spread)
    samples, classes, positions = x.shape
    tile = tiles.tile_of(x)
    if tile["POSITIONS"] > 128 and classes > tile["CHANNELS"]:  # A program takes every class, so keep it narrow.
        tile = {"CHANNELS": min(triton.next_power_of_2(classes), tiles.TILE // 128), "POSITIONS": 128}
    programs = samples * triton.cdiv(positions, tile["POSITIONS"])
    tiles.launch(_sums, programs, *arguments, figures, figures.stride(0), classes, positions, **flags, **tile)
    return figures.unbind()


def softmax_gradient(
    x: Tensor, probabilities: Tensor | None, weight: Tensor | None, keep: float, spread: float, top: Tensor,
    mass_over_sum: Tensor, classes: Tensor, hit: Tensor, scale: Tensor,
) -> Tensor:  # fmt: skip
    gradient = tiles.empty_in_format_of(x)
    x, arguments, flags = _operands(x, probabilities, weight, keep, spread)
    figures = [figure.contiguous() for figure in (top, mass_over_sum, classes, hit, scale)]
    tile = tiles.tile_of(x)
    tiles.launch(
        _gradient,
        tiles.count_tiles(x, tile),
        *arguments,
        *strided(_folded(gradient), x),
        *figures,
        *x.shape[1:],
        **flags,
        **tile,
    )
    return gradient


def one_hot(classes: Tensor, values: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    gradient = values.new_empty((classes.shape[0], count, classes.shape[1]), dtype=dtype)
    out = _folded(gradient)
    tile = tiles.tile_of(out)
    tiles.launch(
        _one_hot,
        tiles.count_tiles(out, tile),
        *strided(out, out),
        classes.contiguous(),
        values.contiguous(),
        *out.shape[1:],
        **tile,
    )
    return gradient


def _folded(x: Tensor) -> Tensor:
    """Rows become the positions of one sample, so that short ones share a program."""
    return x.transpose(0, 2) if x.shape[2] == 1 else x


def _operands(
    x: Tensor, probabilities: Tensor | None, weight: Tensor | None, keep: float, spread: float
) -> tuple[Tensor, tuple[Value, ...], dict[str, bool]]:
    x, chances = _folded(x), None if probabilities is None else _folded(probabilities)
    weights = x if weight is None else tiles.plain(weight).contiguous()
    flags = {
        "CHANCES": chances is not None,
        "WEIGHTS": weight is not None,
        "SPREAD": chances is not None or spread != 0,
    }
    return x, (*strided(x, x), *strided(chances, x), weights, keep, spread), flags


@triton.jit
def _target(
    chances: Value, weights: Value, keep: Value, spread: Value, exists: Value, inside: Value, like: Value,
    CHANCES: tl.constexpr, WEIGHTS: tl.constexpr,
) -> Value:  # fmt: skip
    chance = tl.zeros(like.shape, like.dtype)
    weight = chance + 1
    if CHANCES:
        chance = load(chances, inside).to(like.dtype)
    if WEIGHTS:
        weight = load(weights, exists)
    return _spread_target(weight, chance, tl.full((), keep, like.dtype), tl.full((), spread, like.dtype))


@triton.jit
def _sums(
    x: Value, xn: Value, xc: Value, xs: Value, p: Value, pn: Value, pc: Value, ps: Value,
    weights: Value, keep: tl.float64, spread: tl.float64, out: Value, plane: Value, classes: Value, positions: Value,
    CHANCES: tl.constexpr, WEIGHTS: tl.constexpr, SPREAD: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, _, s = own_tile(1, positions, 1, POSITIONS)
    column = tl.arange(0, CHANNELS).to(tl.int64)[:, None]
    exponentials = tl.zeros((CHANNELS, POSITIONS), out.dtype.element_ty)
    drop, mass, largest = exponentials, exponentials, exponentials - float("inf")
    first = n * 0
    while first < classes:
        inside = (first + column < classes) & (s < positions)
        values = load(x + n * xn + (first + column) * xc + s * xs, inside)
        largest = tl.where(inside & (values > largest), values, largest)
        first += CHANNELS
    top = tl.max(largest, 0)[None, :]
    first = n * 0
    while first < classes:
        c = first + column
        inside = (c < classes) & (s < positions)
        below = load(x + n * xn + c * xc + s * xs, inside) - top
        exponentials += tl.where(inside, tl.exp(below), 0)
        if SPREAD:
            target = _target(
                p + n * pn + c * pc + s * ps, weights + c, keep, spread, c < classes, inside, below, CHANCES, WEIGHTS
            )
            drop -= tl.where(inside, target * below, 0)
            mass += tl.where(inside, target, 0)
        first += CHANNELS
    place, step = out + n * positions + s, n * 0 + plane
    tl.store(place, top, mask=s < positions)
    tl.store(place + step, tl.sum(exponentials, 0)[None, :], mask=s < positions)
    tl.store(place + 2 * step, tl.sum(drop, 0)[None, :], mask=s < positions)
    tl.store(place + 3 * step, tl.sum(mass, 0)[None, :], mask=s < positions)


@triton.jit
def _gradient(
    x: Value, xn: Value, xc: Value, xs: Value, p: Value, pn: Value, pc: Value, ps: Value,
    weights: Value, keep: tl.float64, spread: tl.float64, out: Value, on: Value, oc: Value, os: Value,
    tops: Value, ratios: Value, labels: Value, hits: Value, scales: Value, classes: Value, positions: Value,
    CHANCES: tl.constexpr, WEIGHTS: tl.constexpr, SPREAD: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, c, s = own_tile(classes, positions, CHANNELS, POSITIONS)
    place, exists = n * positions + s, s < positions
    inside = (c < classes) & exists
    below = load(x + n * xn + c * xc + s * xs, inside) - load(tops + place, exists)
    target = tl.where(c == tl.load(labels + place, mask=exists, other=0), load(hits + place, exists), 0)
    if SPREAD:
        target += _target(
            p + n * pn + c * pc + s * ps, weights + c, keep, spread, c < classes, inside, below, CHANCES, WEIGHTS
        )
    scale = load(scales + place, exists)
    slope = _softmax_slope(tl.exp(below), load(ratios + place, exists), target)
    store(out + n * on + c * oc + s * os, tl.where(scale == 0, 0, slope * scale), inside)


@triton.jit
def _one_hot(
    out: Value, on: Value, oc: Value, os: Value, labels: Value, values: Value, classes: Value, positions: Value,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, c, s = own_tile(classes, positions, CHANNELS, POSITIONS)
    place, exists = n * positions + s, s < positions
    result = tl.where(c == tl.load(labels + place, mask=exists, other=0), load(values + place, exists), 0)
    store(out + n * on + c * oc + s * os, result, (c < classes) & exists)
