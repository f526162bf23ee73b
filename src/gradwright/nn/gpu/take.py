"""`index`: checking the indices, and its backward. Once they are sorted, each row adds up its own terms in order."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn import portable
from gradwright.nn.gpu import tiles
from gradwright.nn.gpu.launch import IS_INTERPRETED, Launch, Value, kernel, run
from gradwright.nn.gpu.tiles import dense, listed, load, store
from gradwright.nn.operators.take import require_indices

_BLOCK = 1024
_TERMS = 4  # that are on their way at once


def flat_positions(index: Tensor, outer: Tensor | None, size: int, dim: int, backend: str) -> Tensor:
    if IS_INTERPRETED:  # The interpreter skips a kernel's assertions.
        require_indices(index, size, dim)
    positions = index.new_empty(index.shape)
    if count := index.numel():
        run(_plan_flattening(count, size), (listed(index), outer, positions))
    return positions


def add_rows(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    if not rows.is_floating_point() or rows.element_size() < 2 or not rows.numel():
        return portable.add_rows(rows, positions, count)
    out = rows.new_zeros(rows.shape[0], count, rows.shape[2])
    ordered, order = (positions.int() if count < 2**31 else positions).sort(stable=True)  # Half the bits, and passes.
    run(_plan_adding(rows.shape, count), (dense(rows), out, ordered, order))
    return out


@lru_cache(tiles.PLANS)
def _plan_flattening(count: int, size: int) -> list[Launch]:
    return [Launch(_flatten, triton.cdiv(count, _BLOCK), count, size, _BLOCK, asserts=True)]


@lru_cache(tiles.PLANS)
def _plan_adding(shape: torch.Size, count: int) -> list[Launch]:
    outer, terms, inner = shape
    columns = min(triton.next_power_of_2(inner), _BLOCK)
    entries = min(_BLOCK // columns, 256) * (32 if IS_INTERPRETED else 1)  # which pays by the program
    programs = outer * triton.cdiv(terms, entries) * triton.cdiv(inner, columns)
    return [Launch(_add_rows, programs, terms, count, inner, tiles.vector_of(inner), entries, columns, _TERMS)]


@kernel()
def _flatten(index: Value, outer: Value, out: Value, count: Value, size: Value, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(index + i, mask=i < count, other=0)
    value = tl.where(value < 0, value + size, value)
    tl.device_assert((value >= 0) & (value < size), "An index is out of bounds.")
    if outer is not None:
        value += tl.load(outer + i, mask=i < count, other=0) * size
    tl.store(out + i, value, mask=i < count)


@kernel("rows", "out")
def _add_rows(
    rows: Value, out: Value, ordered: Value, order: Value, terms: Value, count: Value, inner: Value,
    VECTOR: tl.constexpr, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """The first entry of each run of equal positions adds up the run."""
    program, inner = tl.program_id(0).to(tl.int64), inner // VECTOR * VECTOR
    across, down = (inner - 1) // COLUMNS + 1, (terms - 1) // ENTRIES + 1
    outer, s = program // across // down, program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    i = program // across % down * ENTRIES + tl.arange(0, ENTRIES)
    position = tl.load(ordered + i, mask=i < terms, other=-1)
    is_first = (i < terms) & (position != tl.load(ordered + i - 1, mask=(i > 0) & (i < terms), other=-1))
    result = tl.full((ENTRIES, COLUMNS), 0, tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    done, unfinished = program * 0, tl.max(is_first.to(tl.int32))
    while unfinished > 0:
        for term in tl.static_range(TERMS):
            exists = is_first & (i + done + term < terms)
            source = outer * terms + tl.load(order + i + done + term, mask=exists, other=0)
            belongs = exists & (tl.load(ordered + i + done + term, mask=exists, other=-1) == position)
            result += load(rows + source[:, None] * inner + s, belongs[:, None] & (s < inner))
        done, unfinished = done + TERMS, tl.max(belongs.to(tl.int32))
    store(out + (outer * count + position)[:, None] * inner + s, result, is_first[:, None] & (s < inner))
