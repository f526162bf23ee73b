"""The kernels of the losses over classes. `formulas` has the derivation."""

import triton.language as tl

from gradwright.nn import formulas
from gradwright.nn.gpu.launch import Value, formula, inline, kernel, loop
from gradwright.nn.gpu.reduction import hand_in
from gradwright.nn.gpu.tiles import load, locate, read, store, write

_spread_target, _softmax_slope = formula(formulas.spread_target), formula(formulas.softmax_slope)


@kernel()
def pick(
    x: Value, labels: Value, weights: Value, partial: Value, loss: Value, weighed: Value, ignored: tl.int64,
    count: Value, classes: Value, positions: Value, of_sample: Value, of_class: Value, of_position: Value,
    is_mean: Value, EACH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    label, counts, weight = _positions(labels, weights, i, i < count, ignored, classes, weighed.dtype.element_ty)
    picked = load(x + i // positions * of_sample + label * of_class + i % positions * of_position, counts)
    _report(-picked * weight, counts, weight, i, i < count, partial, loss, weighed, is_mean, EACH)


@kernel("x", "chances")
def softmax(
    x: Value, chances: Value, statistics: Value, labels: Value, weights: Value, partial: Value, loss: Value,
    weighed: Value, ignored: tl.int64, keep: tl.float64, spread: tl.float64, lines: Value, classes: Value, steps: Value,
    count: Value, is_mean: Value, EACH: tl.constexpr, SPREAD: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """One pass. The sums so far are rescaled whenever a tile raises the largest logit."""
    WIDE: tl.constexpr = statistics.dtype.element_ty
    sample, first, k = _own_lines(tl.program_id(0).to(T.INDEX), lines, T)
    i, exists = sample * lines + k, k < lines
    exponentials = tl.full((T.LINES,), 0, WIDE)
    drop, mass, base, top = exponentials, exponentials, exponentials, exponentials - float("inf")
    for step in loop(sample * 0, steps, num_stages=T.STAGES, loop_unroll_factor=T.UNROLL):
        place, c, inside = locate(sample, first, lines, step, lines, classes, T)
        values = tl.where(inside, read(x, place), -float("inf"))
        higher = tl.maximum(top, tl.max(values, 1))
        base = tl.where(higher == -float("inf"), 0, higher)
        below = values - base[:, None]
        exponentials = exponentials * tl.exp(top - base) + tl.sum(tl.exp(below), 1)
        if SPREAD:
            target = _target(chances, weights, place, c, inside, keep, spread, WIDE)
            drop += tl.where(top == -float("inf"), 0, mass * (base - top))
            drop -= tl.sum(tl.where(inside, target * below, 0), 1)
            mass += tl.sum(tl.where(inside, target, 0), 1)
        top = higher
    label, counts, weight = _positions(labels, weights, i, exists, ignored, classes, WIDE)
    if labels is not None:
        at = i * classes + label if T.ALONG else (sample * classes + label) * lines + k
        hit = weight * tl.full((), keep, WIDE)
        drop += hit * (top - load(x + at, counts))
        mass += hit
    tl.store(statistics + i, top, mask=exists)
    tl.store(statistics + count + i, mass / exponentials, mask=exists)
    _report(mass * tl.log(exponentials) + drop, counts, weight, i, exists, partial, loss, weighed, is_mean, EACH)


@kernel("out", "x", "chances")
def gradient(
    out: Value, x: Value, chances: Value, statistics: Value, labels: Value, weights: Value, g: Value, weighed: Value,
    ignored: tl.int64, keep: tl.float64, spread: tl.float64, lines: Value, classes: Value, steps: Value, share: Value,
    count: Value, is_mean: Value, EACH: tl.constexpr, SPREAD: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    """Of `softmax`, or of `pick` where x is None. A program takes `share` tiles."""
    WIDE: tl.constexpr = weighed.dtype.element_ty
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(T.INDEX)  # What forward read last may be in the cache.
    parts = (steps + share - 1) // share
    sample, first, k = _own_lines(program // parts, lines, T)
    i, exists = sample * lines + k, k < lines
    label, counts, weight = _positions(labels, weights, i, exists, ignored, classes, WIDE)
    label, hit = label.to(T.INDEX), weight * tl.full((), 0 if labels is None else keep, WIDE)
    if EACH:
        scale = load(g + i, counts).to(WIDE)
    else:
        divisor = tl.where(is_mean != 0, tl.load(weighed), 1)
        scale = tl.where(counts, tl.where(divisor == 0, 0, load(g, True).to(WIDE) / divisor), 0)
    if x is not None:
        top, ratio = load(statistics + i, exists), load(statistics + count + i, exists)
    start = program % parts * share
    for step in loop(start, tl.minimum(start + share, steps), num_stages=T.STAGES, loop_unroll_factor=T.UNROLL):
        place, c, inside = locate(sample, first, lines, step, lines, classes, T)
        if x is None:
            result = tl.where(c == label[:, None], tl.where(counts, -hit * scale, 0)[:, None], 0)
        else:
            target = tl.where(c == label[:, None], hit[:, None], 0)
            if SPREAD:
                target += _target(chances, weights, place, c, inside, keep, spread, WIDE)
            slope = _softmax_slope(tl.exp(read(x, place) - top[:, None]), ratio[:, None], target)
            result = tl.where(scale[:, None] == 0, 0, slope * scale[:, None])
        write(out, place, result, T)


@inline
def _own_lines(program: Value, lines: Value, T: tl.constexpr) -> Value:
    blocks = (lines - 1) // T.LINES + 1
    first = program % blocks * T.LINES
    return program // blocks, first, first + tl.arange(0, T.LINES)


@inline
def _positions(
    labels: Value, weights: Value, i: Value, exists: Value, ignored: Value, classes: Value, WIDE: tl.constexpr
) -> Value:
    """For each position: its class, whether it counts, and its weight. A class out of range is never followed."""
    label, counts = i * 0, exists
    if labels is not None:
        label = tl.load(labels + i, mask=exists, other=0)
        fits = (label >= 0) & (label < classes)
        tl.device_assert(fits | (label == ignored), "A target is out of bounds.")
        counts = exists & fits & (label != ignored)
    weight = counts.to(WIDE)
    if labels is not None and weights is not None:
        weight = load(weights + label, counts)
    return label, counts, weight


@inline
def _target(
    chances: Value, weights: Value, place: Value, c: Value, inside: Value, keep: Value, spread: Value,
    WIDE: tl.constexpr,
) -> Value:  # fmt: skip
    chance = tl.full((1, 1), 0, WIDE) if chances is None else read(chances, place).to(WIDE)
    weight = tl.full((1, 1), 1, WIDE) if weights is None else load(weights + tl.where(inside, c, 0), inside)
    return _spread_target(weight, chance, tl.full((), keep, WIDE), tl.full((), spread, WIDE))


@inline
def _report(
    losses: Value, counts: Value, weight: Value, i: Value, exists: Value, partial: Value, loss: Value, weighed: Value,
    is_mean: Value, EACH: tl.constexpr,
) -> None:  # fmt: skip
    losses = tl.where(counts, losses, 0)
    if EACH:
        store(loss + i, losses, exists)
        tl.store(weighed, 1, mask=tl.program_id(0) == 0)
    else:
        hand_in(partial, loss, weighed, tl.sum(losses), tl.sum(weight), is_mean)
