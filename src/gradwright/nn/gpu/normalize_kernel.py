"""One kernel for every normalisation, at orders 0 (forward) to 2. `formulas` has the derivation.

A line is a channel of one set, and a set is a sample or the whole batch. A launch runs some of four phases:

SUMS        adds up one part of each line, into scratch[figure, set, channel, part].
MEANS       joins the parts of a group: into the statistics at order 0, and into scratch[mean, group] after it.
PARAMETERS  joins the parts of a channel, into the gradients of the weight and the bias.
COMBINE     writes one part of each line of the result.
"""

import triton.language as tl

from gradwright.nn import formulas
from gradwright.nn.gpu.launch import Value, formula, inline, kernel, loop
from gradwright.nn.gpu.tiles import covered, load, locate, read, store, write

SUMS, MEANS, PARAMETERS, COMBINE = 1, 2, 4, 8
FIGURES = (4, 2, 5)  # that SUMS writes, by order
_SUMS, _MEANS, _PARAMETERS, _COMBINE = map(tl.constexpr, (SUMS, MEANS, PARAMETERS, COMBINE))
_projection, _curvature = formula(formulas.projection), formula(formulas.curvature)


@kernel("x", "g", "v", "out", "grad_g")
def normalize(
    x: Value, g: Value, v: Value, out: Value, grad_g: Value, weight: Value, bias: Value, p: Value, fixed: Value,
    statistics: Value, scratch: Value, grad_weight: Value, grad_bias: Value, eps: tl.float64,
    sets: Value, samples: Value, channels: Value, positions: Value, width: Value, across: Value, parts: Value,
    share: Value, span: Value, ORDER: tl.constexpr, FIXED: tl.constexpr, PHASES: tl.constexpr, T: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes `span` channels and `share` tiles of each. At order 2, `bias` is q."""
    program = tl.program_id(0).to(T.INDEX)
    if _COMBINE == PHASES:  # What SUMS read last is still in the cache.
        program = tl.num_programs(0) - 1 - program
    sets, channels, parts = sets.to(T.INDEX), channels.to(T.INDEX), parts.to(T.INDEX)
    spans = (channels + span - 1) // span
    first = program % spans * span
    stop = tl.minimum(first + span, channels)
    own, part, all_steps = program // spans, program * 0, samples.to(T.INDEX) * across
    if (_SUMS | _COMBINE) & PHASES:
        pieces = (all_steps - 1) // share + 1
        own, part = own // pieces, own % pieces
    plane, groups = sets * channels * parts, sets * (channels // width)
    means = scratch + (5 if ORDER == 2 else 2) * plane
    lines = (own * samples, stop, channels, positions, across)
    steps = (part * share, tl.minimum((part + 1) * share, all_steps))

    if _SUMS & PHASES:
        for start in loop(first, stop, T.LINES):
            c = start + tl.arange(0, T.LINES)
            if ORDER == 0:
                figures = _moments(x, start, lines, steps, T)
            else:
                shift = load(statistics + (own * channels + c) // width, c < stop)
                figures = _products(x, g, v, shift[:, None], start, lines, steps, T)
            for i in tl.static_range(len(figures)):
                tl.store(scratch + i * plane + (own * channels + c) * parts + part, figures[i], mask=c < stop)
        tl.debug_barrier()

    if _MEANS & PHASES:
        c = first + tl.arange(0, ROWS) * width
        group, exists = (own * channels + c) // width, c < stop
        run = (scratch + (group * width * parts)[:, None], plane, width * parts, exists[:, None])
        count = samples.to(statistics.dtype.element_ty) * positions * width
        if ORDER > 0:
            residual, rstd = load(statistics + groups + group, exists), load(statistics + 2 * groups + group, exists)
            found = _means(run, residual[:, None], rstd[:, None], weight, p, c[:, None], parts, ORDER, ROWS, COLUMNS)
            for i in tl.static_range(len(found)):
                tl.store(means + i * groups + group, found[i] * (0 if FIXED else 1 / count), mask=exists)
        else:
            if FIXED:  # Every part of a channel writes the same.
                mean, variance = load(fixed + c, exists), load(fixed + channels + c, exists)
                residual, unbiased = tl.full(mean.shape, 0, mean.dtype), variance
            else:
                mean, residual, variance = _statistics(run, count, ROWS, COLUMNS)
                unbiased = variance * (count / tl.maximum(count - 1, 1))
            rstd = 1 / tl.sqrt(variance.to(tl.float64) + tl.full((), eps, tl.float64))  # float32's are approximate
            found = (mean, residual, rstd.to(mean.dtype), unbiased)
            for i in tl.static_range(4):
                tl.store(statistics + i * groups + group, found[i], mask=exists)
        tl.debug_barrier()

    if _PARAMETERS & PHASES:
        c = first + tl.arange(0, ROWS)
        sizes = (sets, channels, width, parts, plane, groups)
        _parameters(scratch, statistics, means, grad_weight, grad_bias, c, c < stop, sizes, ORDER, ROWS, COLUMNS)

    if _COMBINE & PHASES:
        for start in loop(first, stop, T.LINES):
            small = (statistics, means, own, width, groups)
            _combine(x, g, v, out, grad_g, weight, bias, p, small, start, lines, steps, ORDER, FIXED, T)


@inline
def _tile(start: Value, step: Value, lines: Value, T: tl.constexpr) -> Value:
    sample, stop, channels, positions, across = lines
    if T.ALONG:
        sample, step = sample + step // across, step % across
    return locate(sample, start, stop, step, channels, positions, T)


@inline
def _covered(start: Value, step: Value, lines: Value, T: tl.constexpr) -> Value:
    sample, _, channels, positions, across = lines
    done, c = step // across, start + tl.arange(0, T.LINES)
    return done * positions + covered(sample + done, c, step % across, channels, positions, T)


@inline
def _vector(values: Value, c: Value, exists: Value, DEFAULT: tl.constexpr) -> Value:
    return tl.full(c.shape, DEFAULT, tl.float32) if values is None else load(values + c, exists)


@inline
def _moments(x: Value, start: Value, lines: Value, steps: Value, T: tl.constexpr) -> Value:
    """A shift, and the sums of 1, d and d d with d = x - shift. The first tile's mean is close enough a shift."""
    place, _, inside = _tile(start, steps[0], lines, T)
    values = read(x, place)
    before = _covered(start, steps[0], lines, T)
    shift = tl.sum(tl.where(inside, values, 0), 1) / tl.maximum(_covered(start, steps[0] + 1, lines, T) - before, 1)
    plain = tl.where(inside, values - shift[:, None], 0)
    square = plain * plain
    for step in loop(steps[0] + 1, steps[1], num_stages=T.STAGES, loop_unroll_factor=T.UNROLL):
        place, _, inside = _tile(start, step, lines, T)
        d = tl.where(inside, read(x, place) - shift[:, None], 0)
        plain += d
        square += d * d
    return shift, (_covered(start, steps[1], lines, T) - before).to(shift.dtype), tl.sum(plain, 1), tl.sum(square, 1)


@inline
def _products(
    x: Value, g: Value, v: Value, shift: Value, start: Value, lines: Value, steps: Value, T: tl.constexpr
) -> Value:
    """With d = x - shift, the sums of g and g d, then of v, v d and g v."""
    sum_g = tl.full((T.LINES, T.LENGTH), 0, shift.dtype)
    sum_gd, sum_v, sum_vd, sum_gv = sum_g, sum_g, sum_g, sum_g
    for step in loop(steps[0], steps[1], num_stages=T.STAGES, loop_unroll_factor=T.UNROLL):
        place, _, inside = _tile(start, step, lines, T)
        d, a = tl.where(inside, read(x, place) - shift, 0), tl.where(inside, read(g, place), 0)
        sum_g += a
        sum_gd += a * d
        if v is not None:
            b = tl.where(inside, read(v, place), 0)
            sum_v += b
            sum_vd += b * d
            sum_gv += b * a
    if v is None:
        found: Value = (tl.sum(sum_g, 1), tl.sum(sum_gd, 1))
    else:
        found = (tl.sum(sum_g, 1), tl.sum(sum_gd, 1), tl.sum(sum_v, 1), tl.sum(sum_vd, 1), tl.sum(sum_gv, 1))
    return found


@inline
def _statistics(run: Value, count: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """The mean as rounded, what the rounding left, and the variance, from parts that each have their own shift."""
    figures, plane, entries, exists = run
    rough = tl.full((ROWS, COLUMNS), 0, count.dtype)
    plain, square = rough, rough
    for done in loop(0, entries, COLUMNS):
        e = done + tl.arange(0, COLUMNS)[None, :]
        at, inside = figures + e, exists & (e < entries)
        rough += load(at, inside) * load(at + plane, inside) + load(at + 2 * plane, inside)
    mean = tl.sum(rough, 1) / count
    for done in loop(0, entries, COLUMNS):
        e = done + tl.arange(0, COLUMNS)[None, :]
        at, inside = figures + e, exists & (e < entries)
        gap, sum_d = load(at, inside) - mean[:, None], load(at + 2 * plane, inside)
        moved = sum_d + load(at + plane, inside) * gap
        plain += moved
        square += load(at + 3 * plane, inside) + gap * (sum_d + moved)
    residual = tl.sum(plain, 1) / count
    variance = tl.sum(square, 1) / count - residual * residual
    return mean, residual, tl.where(variance < 0, 0, variance)


@inline
def _unit_sums(at: Value, plane: Value, inside: Value, residual: Value, rstd: Value) -> Value:
    """From the sums of k and k d to those of k and k u."""
    plain = load(at, inside)
    return plain, tl.where(inside, (load(at + plane, inside) - residual * plain) * rstd, 0)


@inline
def _means(
    run: Value, residual: Value, rstd: Value, weight: Value, p: Value, first: Value, parts: Value,
    ORDER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> Value:  # fmt: skip
    """Each group's sums for the arguments of `projection` at order 1, and of `curvature` at order 2."""
    figures, plane, entries, exists = run
    h = tl.full((ROWS, COLUMNS), 0, rstd.dtype)
    hu, v, vu, vh, pg, pgu = h, h, h, h, h, h
    for done in loop(0, entries, COLUMNS):
        e = done + tl.arange(0, COLUMNS)[None, :]
        at, inside, c = figures + e, exists & (e < entries), first + e // parts
        w = _vector(weight, c, inside, 1)
        sum_g, sum_gu = _unit_sums(at, plane, inside, residual, rstd)
        h += w * sum_g
        hu += w * sum_gu
        if ORDER == 2:
            along = _vector(p, c, inside, 0)
            sum_v, sum_vu = _unit_sums(at + 2 * plane, plane, inside, residual, rstd)
            v += sum_v
            vu += sum_vu
            vh += w * load(at + 4 * plane, inside)
            pg += along * sum_g
            pgu += along * sum_gu
    if ORDER == 1:
        found: Value = (tl.sum(h, 1), tl.sum(hu, 1))
    else:
        found = (tl.sum(v, 1), tl.sum(vu, 1), tl.sum(h, 1), tl.sum(hu, 1), tl.sum(vh, 1), tl.sum(pg, 1), tl.sum(pgu, 1))
    return found


@inline
def _parameters(
    scratch: Value, statistics: Value, means: Value, grad_weight: Value, grad_bias: Value, c: Value, exists: Value,
    sizes: Value, ORDER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sets, channels, width, parts, plane, groups = sizes
    of_weight = tl.full((ROWS, COLUMNS), 0, scratch.dtype.element_ty)
    of_bias = of_weight
    for done in loop(0, sets * parts, COLUMNS):
        e = done + tl.arange(0, COLUMNS)[None, :]
        line, inside = e // parts * channels + c[:, None], exists[:, None] & (e < sets * parts)
        at, group = scratch + line * parts + e % parts, line // width
        residual, rstd = load(statistics + groups + group, inside), load(statistics + 2 * groups + group, inside)
        sum_g, sum_gu = _unit_sums(at, plane, inside, residual, rstd)
        if ORDER == 1:
            of_weight += sum_gu
            of_bias += sum_g
        else:
            slope, offset = _projection(rstd, load(means + group, inside), load(means + groups + group, inside))
            of_weight += rstd * load(at + 4 * plane, inside) + slope * sum_gu + offset * sum_g
    store(grad_weight + c, tl.sum(of_weight, 1), exists)
    if ORDER == 1:
        store(grad_bias + c, tl.sum(of_bias, 1), exists)


@inline
def _combine(
    x: Value, g: Value, v: Value, out: Value, grad_g: Value, weight: Value, bias: Value, p: Value, small: Value,
    start: Value, lines: Value, steps: Value, ORDER: tl.constexpr, FIXED: tl.constexpr, T: tl.constexpr,
) -> None:  # fmt: skip
    statistics, means, own, width, groups = small
    c = start + tl.arange(0, T.LINES)
    group, exists = (own * lines[2] + c) // width, c < lines[1]
    shift = load(statistics + group, exists)
    residual, rstd = load(statistics + groups + group, exists), load(statistics + 2 * groups + group, exists)
    w, b = _vector(weight, c, exists, 1), _vector(bias, c, exists, 0)
    slope, offset = w, b
    if ORDER > 0:
        mean_k, mean_ku = load(means + group, exists), load(means + groups + group, exists)
        slope, offset = _projection(rstd, mean_k, mean_ku)
        of_g = rstd * w
    if ORDER == 2:
        along, at = _vector(p, c, exists, 0), means + group
        g_slope = (w * slope + along) * rstd
        g_offset, g_of_v = w * offset + b - g_slope * residual, of_g
        h, hu = load(at + 2 * groups, exists), load(at + 3 * groups, exists)
        vh, pg, pgu = (load(at + 4 * groups, exists), load(at + 5 * groups, exists), load(at + 6 * groups, exists))
        of_v, of_h, slope, offset = _curvature(rstd, mean_k, mean_ku, h, hu, vh, pg, pgu)
        of_g = rstd * along + of_h * w
    slope = slope * rstd
    offset = offset - slope * residual
    for step in loop(steps[0], steps[1], num_stages=T.STAGES, loop_unroll_factor=T.UNROLL):
        place = _tile(start, step, lines, T)[0]
        if ORDER == 1 and FIXED:  # It does not depend on x, so an infinity there must not reach it.
            result = read(g, place) * of_g[:, None]
        else:
            d = read(x, place) - shift[:, None]
            result = d * slope[:, None] + offset[:, None]
            if ORDER > 0:
                result += read(g, place) * of_g[:, None]
            if ORDER == 2:
                direction = read(v, place)
                result += direction * of_v[:, None]
                write(grad_g, place, d * g_slope[:, None] + g_offset[:, None] + direction * g_of_v[:, None], T)
        write(out, place, result, T)


@kernel()
def blend(
    mean: Value, variance: Value, statistics: Value, momentum: tl.float64, channels: Value, BLOCK: tl.constexpr
) -> None:
    c = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    share, exists = tl.full((), momentum, statistics.dtype.element_ty), c < channels
    store(mean + c, load(mean + c, exists) * (1 - share) + load(statistics + c, exists) * share, exists)
    measured = load(statistics + 3 * channels.to(tl.int64) + c, exists)
    store(variance + c, load(variance + c, exists) * (1 - share) + measured * share, exists)
