"""The normalisations: how an input is cut into programs for `normalize_kernel`."""

import math
from dataclasses import replace
from functools import lru_cache

import torch
import triton
from torch import Tensor

from gradwright.nn.geometry import accumulator, is_channels_last
from gradwright.nn.gpu import normalize_kernel as kernels
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.launch import Launch, run
from gradwright.nn.gpu.normalize_kernel import COMBINE, MEANS, PARAMETERS, SUMS
from gradwright.nn.gpu.tiles import PROGRAMS, dense, listed

Optional = Tensor | None
_TILE, _PER_THREAD = 2048, 16
_ACROSS = 64
_FEW_STEPS = 32  # which one program takes in less time than it takes to start two more kernels
_LEAST_STEPS = 4
_WAVES = 2
_COMBINE_STEPS = 4
_WHOLE = PROGRAMS


def normalize(
    x: Tensor, weight: Optional, bias: Optional, fixed: Optional, groups: int, eps: float, backend: str
) -> tuple[Tensor, Tensor]:
    last, shape = is_channels_last(x), x.shape
    x = dense(x, last)
    launches, size = _plan(0, shape, x.dtype, last, fixed is not None, groups, True)
    y = torch.empty_like(x)
    statistics = x.new_empty((4, shape[0] * groups or shape[1]), dtype=accumulator(x.dtype))
    small = (listed(weight), listed(bias), None, listed(fixed), statistics, statistics.new_empty(size), None, None)
    run(launches, (x, None, None, y, None, *small), float(eps))
    return y, statistics


def normalize_backward(
    g: Tensor, x: Tensor, weight: Optional, statistics: Tensor, wants_input: bool, is_fixed: bool, groups: int,
    eps: float, backend: str,
) -> tuple[Optional, Tensor, Tensor]:  # fmt: skip
    last, weight, statistics = is_channels_last(x), listed(weight), dense(statistics)
    x, g = dense(x, last), dense(g, last)
    launches, size = _plan(1, x.shape, x.dtype, last, is_fixed, groups, wants_input)
    grad_x = torch.empty_like(x) if wants_input else None
    grad_weight = statistics.new_empty(x.shape[1]) if weight is None else torch.empty_like(weight)
    grad_bias = torch.empty_like(grad_weight)
    small = (weight, None, None, None, statistics, statistics.new_empty(size), grad_weight, grad_bias)
    run(launches, (x, g, None, grad_x, None, *small), 0.0)
    return grad_x, grad_weight, grad_bias


def normalize_double_backward(
    v: Tensor, p: Optional, q: Optional, g: Tensor, x: Tensor, weight: Optional, statistics: Tensor, is_fixed: bool,
    groups: int, eps: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    last, weight, statistics = is_channels_last(x), listed(weight), dense(statistics)
    x, g, v = dense(x, last), dense(g, last), dense(v, last)
    launches, size = _plan(2, x.shape, x.dtype, last, is_fixed, groups, True)
    grad_x, grad_g = torch.empty_like(x), torch.empty_like(x)
    grad_weight = statistics.new_empty(x.shape[1]) if weight is None else torch.empty_like(weight)
    small = (weight, listed(q), listed(p), None, statistics, statistics.new_empty(size), grad_weight, None)
    run(launches, (x, g, v, grad_x, grad_g, *small), 0.0)
    return grad_g, grad_x, grad_weight


def track(mean: Tensor, variance: Tensor, statistics: Tensor, momentum: float) -> None:
    """Move the running statistics."""
    run(_plan_tracking(mean.numel()), (mean, variance, statistics), float(momentum))


@lru_cache(tiles.PLANS)
def _plan_tracking(channels: int) -> list[Launch]:
    return [Launch(kernels.blend, triton.cdiv(channels, 256), channels, 256)]


@lru_cache(tiles.PLANS)
def _plan(
    order: int, shape: torch.Size, dtype: torch.dtype, last: bool, is_fixed: bool, groups: int, combines: bool
) -> tuple[list[Launch], int]:
    """The launches, and the size of the scratch through which their phases talk."""
    batch, channels, positions = shape[0], shape[1], math.prod(shape[2:])
    along, is_small = not last and positions > 1, math.prod(shape) <= tiles.SMALL
    sets, samples, width = (batch, 1, channels // groups) if groups else (1, batch, 1)
    if not along:
        samples, positions = 1, samples * positions
    tile = tiles.tile_for(sets * samples, channels, positions, along, dtype, _TILE, _ACROSS)
    steps = samples * tile.steps(positions)

    # A program that takes whole groups from their sums to their result may find them still in the cache.
    unit = width if along else math.lcm(width, tile.VECTOR)
    span = unit * max(tile.LINES // unit, 1)
    is_applied = is_fixed and order == 0
    is_short = steps * triton.cdiv(span, tile.LINES) <= _FEW_STEPS
    is_whole = not is_applied and (is_short or sets * triton.cdiv(channels, span) >= _WHOLE)
    share = steps
    if not is_whole:
        span = tile.LINES
        share = max(triton.cdiv(steps * sets * triton.cdiv(channels, span), _WAVES * PROGRAMS), _LEAST_STEPS)
    parts = triton.cdiv(steps, share)
    size = 0 if is_applied else sets * (kernels.FIGURES[order] * channels * parts + 7 * channels // width)
    tile = replace(tile, INDEX=tiles.index_type(max(size, math.prod(shape))))

    def launch(phases: int, programs: int, span: int, rows: int = 1, entries: int = 1, share: int = share) -> Launch:
        """`programs` for every `span` channels. The small phases take `rows` runs of `entries` figures."""
        rows = tile.LINES if is_small else triton.next_power_of_2(rows)
        columns = 8 if is_small else min(triton.next_power_of_2(entries), max(1024 // rows, 1))
        sizes = (sets, samples, channels, positions, width, tile.steps(positions), parts, share, span)
        constants = (order, is_fixed, phases, tile, rows, columns)
        programs *= triton.cdiv(channels, span)
        warps = tile.warps(_PER_THREAD) if phases & (SUMS | COMBINE) else 4
        return Launch(kernels.normalize, programs, *sizes, *constants, warps=warps)

    def rows_of(entries: int) -> int:
        return tile.LINES if is_small else min(max(1024 // triton.next_power_of_2(entries), 1), 16)

    pieces = triton.cdiv(steps, _COMBINE_STEPS)
    if is_applied:
        return [launch(MEANS | COMBINE, pieces, span, span, share=_COMBINE_STEPS)], size
    means = MEANS | (PARAMETERS if order and not groups else 0)
    if is_whole:
        launches = [launch(SUMS | means | COMBINE * combines, sets, span, span // width, width)]
    else:
        rows = rows_of(width * parts)
        launches = [launch(SUMS, sets * parts, span), launch(means, sets, rows * width, rows, width * parts)]
        launches += [launch(COMBINE, sets * pieces, span, share=_COMBINE_STEPS)] * combines
    if order and groups:
        rows = rows_of(sets * parts)
        launches.append(launch(PARAMETERS, 1, rows, rows, sets * parts))
    return launches, size
