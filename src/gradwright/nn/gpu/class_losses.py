"""The losses over classes: how an input is cut into programs for `class_kernels`. A line is a position's classes."""

import math
from functools import lru_cache

import torch
import triton
from torch import Tensor

from gradwright.nn.geometry import accumulator, as_3d, empty_in_format, is_channels_last
from gradwright.nn.gpu import class_kernels as kernels
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.launch import IS_INTERPRETED, Launch, run
from gradwright.nn.gpu.reduction import finish
from gradwright.nn.gpu.tiles import Tile, dense, listed
from gradwright.nn.operators.class_losses import require_classes

Optional = Tensor | None
_TILE, _PER_THREAD = 4096, 32
_BACKWARD_TILE, _BACKWARD_PER_THREAD = 4096, 16
_ACROSS = 1024
_PICKS = 1024


def picked_loss(
    x: Tensor, target: Tensor, weight: Optional, ignore_index: int, reduction: str, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    x = x if x.ndim == 2 else as_3d(x)
    x = dense(x) if x.is_neg() or not x.data_ptr() else x
    launch = _plan_picking(x.shape, x.stride(), reduction)
    return _forward(launch, (x,), target, target.shape, weight, reduction, dtype, ignore_index)


def picked_loss_backward(
    g: Tensor, target: Tensor, weight: Optional, total: Tensor, count: int, dtype: torch.dtype, channels_last: bool,
    ignore_index: int, reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    gradient = empty_in_format((target.shape[0], count, *target.shape[1:]), dtype, g.device, channels_last)
    launches = _plan_gradient(gradient.shape, dtype, channels_last, False, reduction)
    run(
        launches, (gradient, None, None, None, listed(target), listed(weight), listed(g), total), ignore_index, 1.0, 0.0
    )
    return gradient


def softmax_loss(
    x: Tensor, target: Tensor, weight: Optional, ignore_index: int, smoothing: float, reduction: str,
    dtype: torch.dtype, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    last, (samples, classes, *rest) = is_channels_last(x), x.shape
    labels, chances = _targets(target, last)
    statistics = x.new_empty((2, samples, math.prod(rest)), dtype=accumulator(x.dtype))
    launch = _plan_softmax(x.shape, x.dtype, last, chances is not None or smoothing != 0, reduction)
    large, numbers = (dense(x, last), chances, statistics), (ignore_index, 1.0 - smoothing, smoothing / classes)
    return *_forward(launch, large, labels, (samples, *rest), weight, reduction, dtype, *numbers), statistics


def softmax_loss_backward(
    g: Tensor, x: Tensor, target: Tensor, weight: Optional, total: Tensor, statistics: Tensor, ignore_index: int,
    smoothing: float, reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    last = is_channels_last(x)
    x, (labels, chances) = dense(x, last), _targets(target, last)
    gradient = torch.empty_like(x)
    launches = _plan_gradient(x.shape, x.dtype, last, chances is not None or smoothing != 0, reduction)
    tensors = (gradient, x, chances, listed(statistics), listed(labels), listed(weight), listed(g), total)
    run(launches, tensors, ignore_index, 1.0 - smoothing, smoothing / x.shape[1])
    return gradient


def _targets(target: Tensor, last: bool) -> tuple[Optional, Optional]:
    """The classes or the probabilities."""
    return (target, None) if target.dtype is torch.int64 else (None, dense(target, last))


def _forward(
    launch: Launch, large: tuple[Tensor, *tuple[Optional, ...]], labels: Optional, shape: tuple[int, ...],
    weight: Optional, reduction: str, dtype: torch.dtype, *numbers: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x, programs, is_each = large[0], launch.grid[0], reduction == "none"
    if IS_INTERPRETED and labels is not None:  # The interpreter skips a kernel's assertions.
        require_classes(labels, int(numbers[0]), x.shape[1])
    loss = x.new_empty(shape if is_each else (), dtype=dtype)
    total = x.new_empty((), dtype=accumulator(x.dtype))
    partial = None if is_each or programs == 1 else total.new_empty((2, programs))
    run((launch,), (*large, listed(labels), listed(weight), partial, loss, total), *numbers)
    finish(partial, loss, total, reduction)
    return loss, total


@lru_cache(tiles.PLANS)
def _plan_picking(shape: torch.Size, strides: tuple[int, ...], reduction: str) -> Launch:
    positions = math.prod(shape[2:])
    count = shape[0] * positions
    constants = (count, shape[1], positions, *(*strides, 0)[:3], int(reduction == "mean"), reduction == "none", _PICKS)
    return Launch(kernels.pick, triton.cdiv(count, _PICKS), *constants, warps=8, asserts=True)


@lru_cache(tiles.PLANS)
def _plan_softmax(shape: torch.Size, dtype: torch.dtype, last: bool, is_spread: bool, reduction: str) -> Launch:
    tile, samples, lines = _tile(shape, dtype, last, _TILE)
    sizes = (lines, shape[1], tile.steps(shape[1]), samples * lines, int(reduction == "mean"))
    programs, warps = samples * triton.cdiv(lines, tile.LINES), tile.warps(_PER_THREAD)
    return Launch(kernels.softmax, programs, *sizes, reduction == "none", is_spread, tile, warps=warps, asserts=True)


@lru_cache(tiles.PLANS)
def _plan_gradient(shape: torch.Size, dtype: torch.dtype, last: bool, is_spread: bool, reduction: str) -> list[Launch]:
    tile, samples, lines = _tile(shape, dtype, last, _BACKWARD_TILE)
    steps = tile.steps(shape[1])
    # Where a tile has many lines and few classes, their figures cost as much as the tile, so a program reuses them.
    blocks = samples * triton.cdiv(lines, tile.LINES)
    share = 1 if tile.ALONG else min(max(blocks * steps // tiles.PROGRAMS, 1), steps)
    sizes = (lines, shape[1], steps, share, samples * lines, int(reduction == "mean"))
    programs, warps = blocks * triton.cdiv(steps, share), tile.warps(_BACKWARD_PER_THREAD)
    return [Launch(kernels.gradient, programs, *sizes, reduction == "none", is_spread, tile, warps=warps)]


def _tile(shape: torch.Size, dtype: torch.dtype, last: bool, size: int) -> tuple[Tile, int, int]:
    """The tile, the number of samples, and the lines in each."""
    positions = math.prod(shape[2:])
    along = last or positions == 1
    samples, lines = (1, shape[0] * positions) if along else (shape[0], positions)
    across = min(max(triton.next_power_of_2(samples * lines) // tiles.PROGRAMS, 32), _ACROSS)
    return tiles.tile_for(samples, lines, shape[1], along, dtype, size, across), samples, lines
