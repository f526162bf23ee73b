"""The two passes of every normalisation, at every order."""

import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.tiles import Value, load, own_tile, store, strided
from gradwright.nn.portable import Term

_TILES_PER_SUM = 8  # that one program adds up. Its sums then join the others' in a fixed order, with no atomics.


def sums(x: Tensor, shift: Tensor, g: Tensor | None, v: Tensor | None, over_batch: bool) -> list[Tensor]:
    if over_batch and x.shape[2] == 1:
        x, g, v = (None if t is None else t.transpose(0, 2) for t in (x, g, v))  # type: ignore[assignment]
    samples, channels, positions = x.shape
    tile = tiles.tile_of(x)
    spans = triton.cdiv(positions, tile["POSITIONS"] * _TILES_PER_SUM)
    partial = shift.new_empty(2 if v is None else 5, samples, spans, channels)
    programs = samples * spans * triton.cdiv(channels, tile["CHANNELS"])
    tensors = (
        *strided(x, x),
        *strided(g, x),
        *strided(v, x),
        *_per_channel(samples, shift),
        partial,
        partial.stride(0),
    )
    order = (g is not None) + (v is not None)
    tiles.launch(_sums, programs, *tensors, channels, positions, spans, ORDER=order, TILES=_TILES_PER_SUM, **tile)
    return list((partial.sum((1, 2))[:, None] if over_batch else partial.sum(2)).unbind())


def combine(x: Tensor, shift: Tensor, slope: Tensor, offset: Tensor, terms: list[Term]) -> Tensor:
    result = out = tiles.empty_in_format_of(x)
    if x.shape[2] == 1 and len(shift) == 1:
        x, out, terms = x.transpose(0, 2), out.transpose(0, 2), [(t.transpose(0, 2), scale) for t, scale in terms]
    samples, channels, positions = x.shape
    (g, of_g), (v, of_v) = (*terms, (x, shift), (x, shift))[:2]
    tensors = [argument for t in (x, g, v, out) for argument in strided(t, x)]
    figures = [argument for t in (shift, slope, offset, of_g, of_v) for argument in _per_channel(samples, t)]
    tile = tiles.tile_of(x)
    tiles.launch(
        _combine, tiles.count_tiles(x, tile), *tensors, *figures, channels, positions, TERMS=len(terms), **tile
    )
    return result


def _per_channel(samples: int, figures: Tensor) -> tuple[Tensor | int, ...]:
    figures = tiles.plain(figures).expand(samples, -1)
    return figures, *figures.stride()


@triton.jit
def _sums(
    x: Value, xn: Value, xc: Value, xs: Value, g: Value, gn: Value, gc: Value, gs: Value,
    v: Value, vn: Value, vc: Value, vs: Value, shift: Value, shift_n: Value, shift_c: Value, out: Value, plane: Value,
    channels: Value, positions: Value, spans: Value,
    ORDER: tl.constexpr, TILES: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, c, span = own_tile(channels, spans, CHANNELS, 1)
    centre = load(shift + n * shift_n + c * shift_c, c < channels)
    first = tl.zeros((CHANNELS, POSITIONS), centre.dtype)
    second, third, fourth, fifth = first, first, first, first
    start = tl.program_id(0).to(tl.int64) % spans * (TILES * POSITIONS)
    stop = tl.minimum(start + TILES * POSITIONS, positions)
    while start < stop:
        s = start + tl.arange(0, POSITIONS)[None, :]
        inside = (c < channels) & (s < positions)
        d = tl.where(inside, load(x + n * xn + c * xc + s * xs, inside) - centre, 0)
        a = d
        if ORDER > 0:
            a = load(g + n * gn + c * gc + s * gs, inside)
        first += a
        second += a * d
        if ORDER > 1:
            b = load(v + n * vn + c * vc + s * vs, inside)
            third += b
            fourth += b * d
            fifth += b * a
        start += POSITIONS
    place, step = out + (n * spans + span) * channels + c, tl.full((), 0, tl.int64) + plane
    tl.store(place, tl.sum(first, 1)[:, None], mask=c < channels)
    tl.store(place + step, tl.sum(second, 1)[:, None], mask=c < channels)
    if ORDER > 1:
        tl.store(place + 2 * step, tl.sum(third, 1)[:, None], mask=c < channels)
        tl.store(place + 3 * step, tl.sum(fourth, 1)[:, None], mask=c < channels)
        tl.store(place + 4 * step, tl.sum(fifth, 1)[:, None], mask=c < channels)


@triton.jit
def _combine(
    x: Value, xn: Value, xc: Value, xs: Value, g: Value, gn: Value, gc: Value, gs: Value,
    v: Value, vn: Value, vc: Value, vs: Value, out: Value, on: Value, oc: Value, os: Value,
    shift: Value, shift_n: Value, shift_c: Value, slope: Value, slope_n: Value, slope_c: Value,
    offset: Value, offset_n: Value, offset_c: Value, of_g: Value, of_g_n: Value, of_g_c: Value,
    of_v: Value, of_v_n: Value, of_v_c: Value, channels: Value, positions: Value,
    TERMS: tl.constexpr, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, c, s = own_tile(channels, positions, CHANNELS, POSITIONS)
    exists = c < channels
    inside = exists & (s < positions)
    result = load(x + n * xn + c * xc + s * xs, inside) - load(shift + n * shift_n + c * shift_c, exists)
    result = result * load(slope + n * slope_n + c * slope_c, exists) + load(
        offset + n * offset_n + c * offset_c, exists
    )
    if TERMS > 0:
        result += load(g + n * gn + c * gc + s * gs, inside) * load(of_g + n * of_g_n + c * of_g_c, exists)
    if TERMS > 1:
        result += load(v + n * vn + c * vc + s * vs, inside) * load(of_v + n * of_v_n + c * of_v_c, exists)
    store(out + n * on + c * oc + s * os, result, inside)
