"""A normalisation of any order in three steps: sums, coefficients, and a linear combination.

A set is a sample or the whole batch, with `rows` elements in each channel. It is cut into blocks: one per sample with
channels first, and of `block_rows` rows with channels last. A task covers some blocks and some channels.
"""

from typing import Any

import numpy as np

from gradwright.nn import formulas
from gradwright.nn.cpu.elements import Pointer, advance, inline, load, looping, pointer, wide
from gradwright.nn.cpu.launch import Kernel
from gradwright.nn.cpu.normalize_loops import Array, lane_combine, lane_sums, row_combine, row_sums

SUMS, COEFFICIENTS, COMBINE, PARAMETERS = 1, 2, 4, 8
TOTALS = 5  # sums for each block and channel
FIGURES = 10  # for each channel and each of two results: the shift, slope, offset and the factors of two tensors
_LANES = 192  # channels-last rows are joined until they are this long

_projection, _curvature = inline(formulas.projection), inline(formulas.curvature)


@inline
def _entry(values: int, channel: int, default: float, zero: Any) -> float:
    return pointer(values, zero)[channel] * 1.0 if values else default


@inline
def _set_figures(
    figures: Array, row: int, place: int, group: Any, slope: float, offset: float, first: float, second: float
) -> None:
    """`slope` multiplies the unit, and the loops multiply x - shift."""
    shift, residual, rstd = group
    figures[row, place] = shift
    figures[row + 1, place] = slope * rstd
    figures[row + 2, place] = offset - slope * rstd * residual
    figures[row + 3, place] = first
    figures[row + 4, place] = second


@looping
def _measure(
    totals: Array, first: int, width: int, start: float, count: int, eps: float, statistics: Pointer, stride: int
) -> None:
    plain = square = 0.0
    for place in range(first, first + width):
        plain += totals[0, place]
        square += totals[1, place]
    offset = plain / count
    variance = square / count - offset * offset
    variance = 0.0 if variance < 0 else variance
    statistics[0] = start + offset
    statistics[stride] = (start - statistics[0]) + offset
    statistics[2 * stride] = 1 / np.sqrt(variance + eps)
    statistics[3 * stride] = variance * count / max(count - 1, 1)


@looping
def _differentiate(
    order: int, totals: Array, figures: Array, parameters: Array, first: int, width: int, origin: int, group: Any,
    share: float, vectors: Any, zero: Any,
) -> None:  # fmt: skip
    """The coefficients of one group in backward or double backward, and its part of the parameters' gradients."""
    _, residual, rstd = group
    weight, q, p = vectors
    v = vu = h = hu = vh = pg = pgu = 0.0
    for place in range(first, first + width):
        w, along = _entry(weight, origin + place, 1.0, zero), _entry(p, origin + place, 0.0, zero)
        for plain in (0, 2):
            totals[plain + 1, place] = (totals[plain + 1, place] - residual * totals[plain, place]) * rstd
        if share:
            h, hu, vh = h + w * totals[0, place], hu + w * totals[1, place], vh + w * totals[4, place]
            v, vu = v + totals[2, place], vu + totals[3, place]
            pg, pgu = pg + along * totals[0, place], pgu + along * totals[1, place]
    slope, offset = _projection(rstd, h * share, hu * share) if order == 1 else _projection(rstd, v * share, vu * share)
    of_v, of_h, bend, lift = _curvature(
        rstd, v * share, vu * share, h * share, hu * share, vh * share, pg * share, pgu * share
    )
    for place in range(first, first + width):
        channel = origin + place
        w, along = _entry(weight, channel, 1.0, zero), _entry(p, channel, 0.0, zero)
        sum_g, sum_gu = totals[0, place], totals[1, place]
        parameters[1, channel] = sum_g
        if order == 1:
            parameters[0, channel] = sum_gu
            # With fixed statistics g takes the place of x, since an infinity in x must not reach the gradient.
            _set_figures(figures, 0, place, group if share else (0.0, 0.0, 0.0), slope, offset, rstd * w, 0.0)
            if not share:
                figures[1, place], figures[2, place] = rstd * w, 0.0
        else:
            parameters[0, channel] = rstd * totals[4, place] + slope * sum_gu + offset * sum_g
            _set_figures(figures, 0, place, group, bend, lift, rstd * along + of_h * w, of_v)
            _set_figures(
                figures, 5, place, group, w * slope + along, w * offset + _entry(q, channel, 0.0, zero), rstd * w, 0.0
            )


@looping
def _combine(
    terms: int, tensors: Any, offset: int, count: int, last: bool, figures: Array, place: int, span: int, lanes: Array
) -> None:
    """One block of one result. `figures` are that result's five rows."""
    x, g, v, out = tensors
    if last:
        channels = figures.shape[1]
        for row in range(3 + terms):
            for start in range(0, lanes.shape[1], channels):
                for channel in range(channels):
                    lanes[row, start + channel] = figures[row, channel]
        lane_combine(
            terms,
            advance(x, offset),
            advance(g, offset),
            advance(v, offset),
            advance(out, offset),
            count * channels,
            lanes,
        )
        return
    for c in range(place, place + span):
        at = offset + (c - place) * count
        coefficients = (
            wide(figures[0, c], x),
            wide(figures[1, c], x),
            wide(figures[2, c], x),
            wide(figures[3, c], x),
            wide(figures[4, c], x),
        )
        row_combine(terms, advance(x, at), advance(g, at), advance(v, at), advance(out, at), count, coefficients)


@looping
def _sum(
    order: int, tensors: Any, offset: int, count: int, last: bool, shifts: Array, totals: Array, place: int, span: int,
    lanes: Array,
) -> None:  # fmt: skip
    """Add one block to `totals`. `shifts` has an entry for each lane, or for each channel of the task."""
    x, g, v = tensors
    if last:
        lanes[:] = 0
        lane_sums(
            order, advance(x, offset), advance(g, offset), advance(v, offset), count * span, len(shifts), shifts, lanes
        )
        for row in range(TOTALS):
            for start in range(0, len(shifts), span):
                for channel in range(span):
                    totals[row, channel] += lanes[row, start + channel]
        return
    for c in range(span):
        at = offset + c * count
        sums = row_sums(order, advance(x, at), advance(g, at), advance(v, at), count, shifts[c])
        for row in range(TOTALS):
            totals[row, place + c] += sums[row]


@Kernel
def run(
    start: int, stop: int, steps: int, task_blocks: int, span: int, shared_totals: Array, shared_figures: Array,
    token: Any, order: int, x: int, g: int, v: int, out: int, grad_g: int,
    weight: int, bias: int, extra: int, statistics: int, grad_weight: int, grad_bias: int,
    sets: int, channels: int, rows: int, width: int, block_rows: int, last: bool, is_fixed: bool, eps: float,
    contributions: Array,
) -> tuple[float, ...]:  # fmt: skip
    """`extra` holds the fixed statistics in forward. In double backward it is p, and `bias` is q."""
    zero = wide(0, token)
    xs, gs, vs, stats = pointer(x, token), pointer(g, token), pointer(v, token), pointer(statistics, zero)
    blocks, groups = -(-rows // block_rows), channels // width
    stride = sets * groups
    lanes = channels * max(1, min(rows // 4, _LANES // channels)) if last else span
    shifts, lane_totals, lane_figures = np.empty(lanes), np.empty((TOTALS, lanes)), np.full((5, lanes), zero)
    own_totals, own_figures = np.empty((TOTALS, span)), np.zeros((FIGURES, span))
    is_shared = len(shared_totals) > 0
    for task in range(start, stop):
        first_block, channel = task // (channels // span) * task_blocks, task % (channels // span) * span
        which = first_block // blocks
        origin, place = (0, channel) if is_shared else (channel, 0)
        totals = shared_totals[first_block] if is_shared else own_totals
        figures = shared_figures[which] if is_shared else own_figures
        base, pitch = which * rows * channels, 1 if last else block_rows

        if steps & (SUMS | COEFFICIENTS):
            # Forward centres each group on its first element, which float64 sums can afford.
            for lane in range(lanes):
                number = (channel + lane % span) // width
                shifts[lane] = stats[which * groups + number] if order else load(xs, base + number * width * pitch)
        if steps & SUMS:
            totals[:, place : place + span] = 0
            for block in range(first_block % blocks, first_block % blocks + task_blocks * (order > 0 or not is_fixed)):
                offset, count = (
                    base + block * block_rows * channels + channel * pitch,
                    min(block_rows, rows - block * block_rows),
                )
                _sum(order, (xs, gs, vs), offset, count, last, shifts, totals, place, span, lane_totals)
        if steps & COEFFICIENTS:
            for block in range(first_block + 1, first_block + task_blocks * is_shared):
                for row in range(TOTALS):
                    for c in range(place, place + span):
                        totals[row, c] += shared_totals[block, row, c]
            for first in range(place, place + span, width):
                own = advance(stats, which * groups + (origin + first) // width)
                if order == 0 and is_fixed:
                    variance = _entry(extra, channels + origin + first, 0.0, zero)
                    own[0], own[stride] = _entry(extra, origin + first, 0.0, zero), 0
                    own[2 * stride], own[3 * stride] = 1 / np.sqrt(variance + eps), variance
                elif order == 0:
                    _measure(totals, first, width, shifts[first - place], rows * width, eps, own, stride)
                group = (own[0] * 1.0, own[stride] * 1.0, own[2 * stride] * 1.0)
                if order:
                    share = 0.0 if is_fixed else 1 / (rows * width)
                    _differentiate(
                        order,
                        totals,
                        figures,
                        contributions[which],
                        first,
                        width,
                        origin,
                        group,
                        share,
                        (weight, bias, extra),
                        zero,
                    )
                    continue
                for c in range(first, first + width):
                    scale, lift = _entry(weight, origin + c, 1.0, zero), _entry(bias, origin + c, 0.0, zero)
                    _set_figures(figures, 0, c, group, scale, lift, 0.0, 0.0)
        if steps & COMBINE and out:
            # Backwards, since the last blocks that were summed are the likeliest to be still in the cache.
            for block in range(first_block % blocks + task_blocks - 1, first_block % blocks - 1, -1):
                offset, count = (
                    base + block * block_rows * channels + channel * pitch,
                    min(block_rows, rows - block * block_rows),
                )
                terms, centred = (0, gs) if is_fixed and order == 1 else (order, xs)
                _combine(
                    terms,
                    (centred, gs, vs, pointer(out, token)),
                    offset,
                    count,
                    last,
                    figures[:5],
                    place,
                    span,
                    lane_figures,
                )
                if grad_g:
                    _combine(
                        order - 1,
                        (xs, vs, vs, pointer(grad_g, token)),
                        offset,
                        count,
                        last,
                        figures[5:],
                        place,
                        span,
                        lane_figures,
                    )

    if steps & PARAMETERS and order:
        for row, gradient in enumerate((grad_weight, grad_bias)):
            for c in range(channels if gradient else 0):
                total = 0.0
                for which in range(sets):
                    total += contributions[which, row, c]
                pointer(gradient, zero)[c] = total
    return 0.0, 0.0, 0.0


@Kernel
def blend(
    start: int, stop: int, zero: Any, mean: int, variance: int, statistics: int, channels: int, momentum: float
) -> tuple[float, ...]:
    for address, row in ((mean, 0), (variance, 3)):
        running, measured = pointer(address, zero), advance(pointer(statistics, zero), row * channels)
        for c in range(start, stop):
            running[c] = (1 - momentum) * running[c] + momentum * measured[c]
    return 0.0, 0.0, 0.0
