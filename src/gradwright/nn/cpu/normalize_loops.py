"""The loops over the elements of a normalisation, for each memory format.

`order` is 0 in forward, 1 in backward and 2 in double backward. The sums are those of `portable.sums`, in float64.
"""

from typing import Any

from gradwright.nn.cpu.elements import Pointer, advance, inline, load, looping, minus, store, summing

Array = Any


@inline
def _centred(x: Pointer, i: int, shift: float) -> float:
    return minus(load(x, i) * 1.0, shift)


@summing
def row_sums(order: int, x: Pointer, g: Pointer, v: Pointer, count: int, shift: float) -> tuple[float, ...]:
    a = b = c = d = e = 0.0
    if order == 0:
        for i in range(count):
            centred = _centred(x, i, shift)
            a += centred
            b += centred * centred
    elif order == 1:
        for i in range(count):
            a += load(g, i)
            b += load(g, i) * _centred(x, i, shift)
    else:
        for i in range(count):
            centred, gi, vi = _centred(x, i, shift), load(g, i) * 1.0, load(v, i) * 1.0
            a += gi
            b += gi * centred
            c += vi
            d += vi * centred
            e += gi * vi
    return a, b, c, d, e


@looping
def row_combine(terms: int, x: Pointer, g: Pointer, v: Pointer, out: Pointer, count: int, coefficients: Any) -> None:
    shift, slope, offset, of_g, of_v = coefficients
    if terms == 0:
        for i in range(count):
            store(out, i, (load(x, i) - shift) * slope + offset)
    elif terms == 1:
        for i in range(count):
            store(out, i, load(g, i) * of_g + ((load(x, i) - shift) * slope + offset))
    else:
        for i in range(count):
            store(out, i, load(v, i) * of_v + (load(g, i) * of_g + ((load(x, i) - shift) * slope + offset)))


@looping
def lane_sums(
    order: int, x: Pointer, g: Pointer, v: Pointer, count: int, lanes: int, shifts: Array, sums: Array
) -> None:
    """Element i goes to lane i % lanes. Where it can, one update of a lane takes four elements."""
    a, b, c, d, e = sums[0], sums[1], sums[2], sums[3], sums[4]
    start = 0
    while start < count:
        xs, gs, vs = advance(x, start), advance(g, start), advance(v, start)
        is_four = start + 4 * lanes <= count
        if order == 0 and is_four:
            for i in range(lanes):
                first = second = 0.0
                for k in range(4):
                    centred = load(xs, i + k * lanes) - shifts[i]
                    first += centred
                    second += centred * centred
                a[i] += first
                b[i] += second
        elif order == 0:
            for i in range(min(lanes, count - start)):
                centred = load(xs, i) - shifts[i]
                a[i] += centred
                b[i] += centred * centred
        else:
            _weighted(xs, gs, min(lanes, count - start), is_four, shifts, a, b)
            if order == 2:
                _weighted(xs, vs, min(lanes, count - start), is_four, shifts, c, d)
                for k in range(4 if is_four else 1):
                    for i in range(min(lanes, count - start)):
                        e[i] += load(gs, i + k * lanes) * 1.0 * load(vs, i + k * lanes)
        start += 4 * lanes if is_four else lanes


@inline
def _weighted(x: Pointer, g: Pointer, lanes: int, is_four: bool, shifts: Array, plain: Array, weighted: Array) -> None:
    if is_four:
        for i in range(lanes):
            first = second = 0.0
            for k in range(4):
                first += load(g, i + k * lanes)
                second += load(g, i + k * lanes) * (load(x, i + k * lanes) - shifts[i])
            plain[i] += first
            weighted[i] += second
    else:
        for i in range(lanes):
            plain[i] += load(g, i)
            weighted[i] += load(g, i) * (load(x, i) - shifts[i])


@looping
def lane_combine(terms: int, x: Pointer, g: Pointer, v: Pointer, out: Pointer, count: int, coefficients: Array) -> None:
    shift, slope, offset = coefficients[0], coefficients[1], coefficients[2]
    of_g, of_v = coefficients[3], coefficients[4]
    for start in range(0, count, len(shift)):
        xs, gs, vs, outs = advance(x, start), advance(g, start), advance(v, start), advance(out, start)
        lanes = min(len(shift), count - start)
        if terms == 0:
            for i in range(lanes):
                store(outs, i, (load(xs, i) - shift[i]) * slope[i] + offset[i])
        elif terms == 1:
            for i in range(lanes):
                store(outs, i, load(gs, i) * of_g[i] + ((load(xs, i) - shift[i]) * slope[i] + offset[i]))
        else:
            for i in range(lanes):
                linear = load(gs, i) * of_g[i] + ((load(xs, i) - shift[i]) * slope[i] + offset[i])
                store(outs, i, load(vs, i) * of_v[i] + linear)
