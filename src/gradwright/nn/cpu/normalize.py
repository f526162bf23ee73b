"""The normalisations: how an input is cut into tasks for `normalize_kernel`."""

import math

import numpy as np
import torch
from torch import Tensor

from gradwright.nn.cpu.memory import TOKENS, address, dense, dense_or_none, empty, empty_like
from gradwright.nn.cpu.normalize_kernel import COEFFICIENTS, COMBINE, FIGURES, PARAMETERS, SUMS, TOTALS, blend, run
from gradwright.nn.geometry import accumulator, is_channels_last

Optional = Tensor | None
_BLOCK = 1 << 16  # elements of a channels-last block
_STREAM = 1 << 14
_ENOUGH_TASKS = 8
_WHOLE = SUMS | COEFFICIENTS | COMBINE
_NOTHING = np.empty((0, 0, 0))


def normalize(
    x: Tensor, weight: Optional, bias: Optional, fixed: Optional, groups: int, eps: float, backend: str
) -> tuple[Tensor, Tensor]:
    last, dtype, shape = is_channels_last(x), x.dtype, x.shape
    wide = accumulator(dtype)
    x = dense(x, dtype, last)
    y = empty_like(x)
    weight, bias, fixed = dense_or_none(weight, wide), dense_or_none(bias, wide), dense_or_none(fixed, wide)
    statistics = empty((4, shape[0] * groups or shape[1]), wide)
    addresses = (0, 0, y.data_ptr(), 0, address(weight), address(bias), address(fixed), statistics.data_ptr(), 0, 0)
    _launch(0, x, addresses, last, fixed is not None, groups, eps)
    return y, statistics


def normalize_backward(
    g: Tensor, x: Tensor, weight: Optional, statistics: Tensor, wants_input: bool, is_fixed: bool, groups: int,
    eps: float, backend: str,
) -> tuple[Optional, Tensor, Tensor]:  # fmt: skip
    last, dtype, shape, wide = is_channels_last(x), x.dtype, x.shape, statistics.dtype
    x, g, weight, statistics = (
        dense(x, dtype, last),
        dense(g, dtype, last),
        dense_or_none(weight, wide),
        dense(statistics, wide),
    )
    grad_x = empty_like(x) if wants_input else None
    grad_weight = statistics.new_empty(shape[1])
    grad_bias = torch.empty_like(grad_weight)
    small = (address(weight), 0, 0, statistics.data_ptr(), grad_weight.data_ptr(), grad_bias.data_ptr())
    _launch(1, x, (g.data_ptr(), 0, address(grad_x), 0, *small), last, is_fixed, groups, eps)
    return grad_x, grad_weight, grad_bias


def normalize_double_backward(
    v: Tensor, p: Optional, q: Optional, g: Tensor, x: Tensor, weight: Optional, statistics: Tensor, is_fixed: bool,
    groups: int, eps: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    last, dtype, shape, wide = is_channels_last(x), x.dtype, x.shape, statistics.dtype
    x, g, v = (dense(tensor, dtype, last) for tensor in (x, g, v))
    small = [dense_or_none(tensor, wide) for tensor in (weight, q, p, statistics)]
    grad_x, grad_g, grad_weight = empty_like(x), empty_like(x), statistics.new_empty(shape[1])
    _launch(2, x, (*map(address, (g, v, grad_x, grad_g, *small, grad_weight)), 0), last, is_fixed, groups, eps)
    return grad_g, grad_x, grad_weight


def track(mean: Tensor, variance: Tensor, statistics: Tensor, momentum: float) -> None:
    """Move the running statistics. On small inputs, PyTorch's operators would take as long as the normalisation."""
    channels = mean.numel()
    blend(
        channels,
        0,
        TOKENS[mean.dtype],
        mean.data_ptr(),
        variance.data_ptr(),
        statistics.data_ptr(),
        channels,
        float(momentum),
    )


def _launch(
    order: int, x: Tensor, addresses: tuple[int, ...], last: bool, is_fixed: bool, groups: int, eps: float
) -> None:
    samples, channels, *rest = x.shape
    positions, elements = math.prod(rest), x.numel()
    last = last or positions == 1
    sets, width = (samples, channels // groups) if groups else (1, 1)
    rows = elements // (sets * channels)
    block_rows = max(_BLOCK // channels, 64) if last else positions
    blocks = -(-rows // block_rows)
    span = channels if last else width
    # Across the batch, a channel is many short pieces. Its neighbours make them long enough to stream.
    while (
        not (groups or last)
        and channels % (2 * span) == 0
        and span * positions < _STREAM
        and channels // span > _ENOUGH_TASKS
    ):
        span *= 2
    tasks = sets * channels // span
    contributions = np.empty((sets, 2, channels)) if order else _NOTHING
    common = (
        TOKENS[x.dtype],
        order,
        x.data_ptr(),
        *addresses,
        sets,
        channels,
        rows,
        width,
        block_rows,
        last,
        is_fixed,
        float(eps),
        contributions,
    )
    if elements < _BLOCK:
        run(tasks, 0, _WHOLE | PARAMETERS, blocks, span, _NOTHING, _NOTHING, *common)
        return
    if tasks >= _ENOUGH_TASKS:  # One task takes a group from its sums to its result, while it is in the cache.
        run(tasks, elements, _WHOLE, blocks, span, _NOTHING, _NOTHING, *common)
    else:
        shared = (np.empty((sets * blocks, TOTALS, channels)), np.empty((sets, FIGURES, channels)))
        piece = channels if last else 1
        pieces = sets * blocks * channels // piece
        run(pieces, elements, SUMS, 1, piece, *shared, *common)
        run(tasks, 0, COEFFICIENTS, blocks, span, *shared, *common)
        run(pieces, elements, COMBINE, 1, piece, *shared, *common)
    if order:
        run(0, 0, PARAMETERS, blocks, span, _NOTHING, _NOTHING, *common)
