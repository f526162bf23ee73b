"""Kernels over [samples, classes, positions]. With one position a task is a row; with more, a tile of positions.

Each returns the sum of the losses, the sum of the weights, and how many targets were out of range.
"""

from typing import Any

import numpy as np

from gradwright.nn import formulas
from gradwright.nn.cpu.elements import (
    Pointer,
    advance,
    exp_below_zero,
    inline,
    larger,
    load,
    looping,
    pointer,
    store,
    summing,
    wide,
)
from gradwright.nn.cpu.launch import Kernel

TILE = 2048
_RUN = 1024  # terms summed in the accumulating dtype before they join a float64 total
Array = Any
Sums = tuple[float, ...]

_spread_target, _softmax_slope = inline(formulas.spread_target), inline(formulas.softmax_slope)


@inline
def _tile(task: int, classes: int, positions: int) -> tuple[int, int, int]:
    """Where a task starts among the logits and among the positions, and how many positions it has."""
    if positions == 1:
        return task * classes, task, 1
    sample, tile = divmod(task, -(-positions // TILE))
    first = tile * TILE
    return sample * classes * positions + first, sample * positions + first, min(TILE, positions - first)


@inline
def _weight(weight: int, label: int, zero: Any) -> Any:
    return pointer(weight, zero)[label] if weight else wide(1, zero)


@Kernel
def pick(
    start: int, stop: int, token: Any, x: int, target: int, weight: int, losses: int, classes: int, positions: int,
    by_sample: int, by_class: int, by_position: int, ignored: int,
) -> Sums:  # fmt: skip
    zero = wide(0, token)
    total = mass = outside = 0.0
    sample, position = divmod(start, positions)
    for i in range(start, stop):
        label, loss = pointer(target, classes)[i], zero
        if label != ignored and 0 <= label < classes:
            offset = sample * by_sample + label * by_class + position * by_position
            loss = -_weight(weight, label, zero) * load(pointer(x, token), offset)
            total += loss
            mass += _weight(weight, label, zero)
        elif label != ignored:
            outside += 1
        if losses:
            pointer(losses, zero)[i] = loss
        sample, position = (sample + 1, 0) if position + 1 == positions else (sample, position + 1)
    return total, mass, outside


@Kernel
def unpick(
    start: int, stop: int, token: Any, out: int, target: int, weight: int, g: int, scale: float, classes: int,
    positions: int, ignored: int,
) -> Sums:  # fmt: skip
    zero = wide(0, token)
    for task in range(start, stop):
        offset, first, count = _tile(task, classes, positions)
        outs = advance(pointer(out, token), offset)
        rows, length = (1, classes * count) if count == positions else (classes, count)
        for row in range(rows):
            for i in range(length):
                outs[row * positions + i] = 0
        for i in range(count):
            label = pointer(target, classes)[first + i]
            if label != ignored and 0 <= label < classes:
                factor = pointer(g, zero)[first + i] if g else scale
                store(outs, label * positions + i, wide(-factor * _weight(weight, label, zero), token))
    return 0.0, 0.0, 0.0


@inline
def _spread(probabilities: Pointer, i: int, weight: Any, options: Any) -> Any:
    has_probabilities, keep, spread = options
    return _spread_target(
        weight, wide(load(probabilities, i), keep) if has_probabilities else wide(0, keep), keep, spread
    )


@summing
def _row_sums(
    x: Pointer, probabilities: Pointer, weights: Pointer, has_weights: bool, classes: int, options: Any, sums: Array
) -> Any:
    top, one = wide(-np.inf, x), wide(1, x)
    for c in range(classes):
        top = larger(top, load(x, c))
    exponentials = drop = mass = 0.0
    for first in range(0, classes, _RUN):
        a = b = m = wide(0, x)
        for c in range(first, min(first + _RUN, classes)):
            a += exp_below_zero(load(x, c) - top)
        if options[0] or options[2]:
            for c in range(first, min(first + _RUN, classes)):
                target = _spread(probabilities, c, weights[c] if has_weights else one, options)
                b += target * (top - load(x, c))
                m += target
        exponentials, drop, mass = exponentials + a, drop + b, mass + m
    sums[0, 0], sums[1, 0], sums[2, 0] = exponentials, drop, mass
    return top


@looping
def _tile_sums(
    x: Pointer, probabilities: Pointer, weight: int, classes: int, positions: int, count: int, options: Any,
    tops: Pointer, sums: Array,
) -> None:  # fmt: skip
    exponentials, drop, mass = sums[0], sums[1], sums[2]
    for i in range(count):
        tops[i], exponentials[i], drop[i], mass[i] = -np.inf, 0, 0, 0
    for c in range(classes):
        for i in range(count):
            tops[i] = larger(tops[i], load(x, c * positions + i))
    for c in range(classes):
        row, chances, w = (
            advance(x, c * positions),
            advance(probabilities, c * positions),
            _weight(weight, c, wide(0, x)),
        )
        for i in range(count):
            exponentials[i] += exp_below_zero(load(row, i) - tops[i])
        if options[0] or options[2]:
            for i in range(count):
                target = _spread(chances, i, w, options)
                drop[i] += target * (tops[i] - load(row, i))
                mass[i] += target


@Kernel
def softmax(
    start: int, stop: int, token: Any, target_token: Any, x: int, target: int, probabilities: int, weight: int,
    statistics: int, losses: int, classes: int, positions: int, everywhere: int, ignored: int, smoothing: float,
) -> Sums:  # fmt: skip
    zero = wide(0, token)
    options = (probabilities != 0, wide(1 - smoothing, token), wide(smoothing / classes, token))
    sums = np.empty((3, min(positions, TILE)))
    total = weights = outside = 0.0
    for task in range(start, stop):
        offset, first, count = _tile(task, classes, positions)
        xs, chances = advance(pointer(x, token), offset), advance(pointer(probabilities, target_token), offset)
        tops = advance(pointer(statistics, zero), first)
        if positions > 1:
            _tile_sums(xs, chances, weight, classes, positions, count, options, tops, sums)
        elif not target or pointer(target, classes)[first] != ignored:
            tops[0] = _row_sums(xs, chances, pointer(weight, zero), weight != 0, classes, options, sums)
        for i in range(count):
            exponentials, drop, mass, share = sums[0, i], sums[1, i], sums[2, i], 1.0
            if target:
                label = pointer(target, classes)[first + i]
                if label == ignored or not 0 <= label < classes:
                    outside += label != ignored
                    tops[i], exponentials, drop, mass, share = zero, 1.0, 0.0, 0.0, 0.0
                else:
                    share = _weight(weight, label, zero)
                    drop += share * (1 - smoothing) * (tops[i] * 1.0 - load(xs, label * positions + i))
                    mass += share * (1 - smoothing)
            loss = mass * np.log(exponentials) + drop
            tops[everywhere + i] = mass / exponentials
            total += loss
            weights += share
            if losses:
                pointer(losses, zero)[first + i] = loss
    return total, weights, outside


@Kernel
def softmax_backward(
    start: int, stop: int, token: Any, target_token: Any, x: int, target: int, probabilities: int, weight: int,
    statistics: int, g: int, scale: float, out: int, classes: int, positions: int, everywhere: int, ignored: int,
    smoothing: float,
) -> Sums:  # fmt: skip
    zero = wide(0, token)
    options = (probabilities != 0, wide(1 - smoothing, token), wide(smoothing / classes, token))
    factors = np.full(min(positions, TILE), zero)
    for task in range(start, stop):
        offset, first, count = _tile(task, classes, positions)
        xs, outs = advance(pointer(x, token), offset), advance(pointer(out, token), offset)
        chances, labels = (
            advance(pointer(probabilities, target_token), offset),
            advance(pointer(target, classes), first),
        )
        tops, ratios = advance(pointer(statistics, zero), first), advance(pointer(statistics, zero), everywhere + first)
        for i in range(count):
            factor = pointer(g, zero)[first + i] if g else wide(scale, token)
            factors[i] = zero if target and labels[i] == ignored else factor
        if positions == 1:
            _row_slopes(xs, chances, weight, outs, classes, options, tops[0], ratios[0], factors[0])
        else:
            for c in range(classes):
                at = c * positions
                _tile_slopes(
                    advance(xs, at),
                    advance(chances, at),
                    _weight(weight, c, zero),
                    advance(outs, at),
                    count,
                    options,
                    tops,
                    ratios,
                    factors,
                )
        for i in range(count if target else 0):
            if labels[i] != ignored and 0 <= labels[i] < classes:
                at = labels[i] * positions + i
                wanted = _spread_target(_weight(weight, labels[i], zero), wide(1, token), options[1], options[2])
                store(outs, at, factors[i] * _softmax_slope(exp_below_zero(load(xs, at) - tops[i]), ratios[i], wanted))
    return 0.0, 0.0, 0.0


@looping
def _row_slopes(
    x: Pointer, probabilities: Pointer, weight: int, out: Pointer, classes: int, options: Any, top: Any, ratio: Any,
    factor: Any,
) -> None:  # fmt: skip
    zero = wide(0, x)
    if factor == 0:
        for c in range(classes):
            out[c] = 0
    elif options[0] or (weight and options[2]):
        for c in range(classes):
            target = _spread(probabilities, c, _weight(weight, c, zero), options)
            store(out, c, factor * _softmax_slope(exp_below_zero(load(x, c) - top), ratio, target))
    else:
        for c in range(classes):
            store(out, c, factor * _softmax_slope(exp_below_zero(load(x, c) - top), ratio, options[2]))


@looping
def _tile_slopes(
    x: Pointer, probabilities: Pointer, weight: Any, out: Pointer, count: int, options: Any, tops: Pointer,
    ratios: Pointer, factors: Array,
) -> None:  # fmt: skip
    for i in range(count):
        slope = _softmax_slope(
            exp_below_zero(load(x, i) - tops[i]), ratios[i], _spread(probabilities, i, weight, options)
        )
        store(out, i, factors[i] * slope if factors[i] else factors[i])
