"""The backward of `index`. Sorting the indices lets each row of the result add up its own terms, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn import portable
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.tiles import Value, load, own_tile, store, strided


def add_rows(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    if not rows.is_floating_point() or not rows.numel():
        return portable.add_rows(rows, positions, count)
    ordered, order = positions.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, device=rows.device))
    out = rows.new_empty(rows.shape[0], count, rows.shape[2])
    tile = tiles.tile_of(out)
    tiles.launch(
        _add_rows, tiles.count_tiles(out, tile), *strided(rows, rows), order, starts, out, *out.shape[1:], **tile
    )
    return out


@triton.jit
def _add_rows(
    rows: Value, rn: Value, rk: Value, rs: Value, order: Value, starts: Value, out: Value, count: Value, inner: Value,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr,
) -> None:  # fmt: skip
    n, k, s = own_tile(count, inner, CHANNELS, POSITIONS)
    start = tl.load(starts + k, mask=k < count, other=0)
    length = tl.load(starts + k + 1, mask=k < count, other=0) - start
    total = tl.zeros((CHANNELS, POSITIONS), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    longest, step = tl.max(length), n * 0
    while step < longest:
        source = tl.load(order + start + step, mask=step < length, other=0)
        total += load(rows + n * rn + source * rk + s * rs, (step < length) & (s < inner))
        step += 1
    store(out + (n * count + k) * inner + s, total, (k < count) & (s < inner))
