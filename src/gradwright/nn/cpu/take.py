"""Gathering rows, and adding them back in the order of their indices."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwright.nn.cpu.elements import Pointer, advance, load, looping, pointer, store, wide
from gradwright.nn.cpu.launch import Kernel
from gradwright.nn.cpu.memory import TOKENS, address, dense, empty, empty_like
from gradwright.nn.operators import take as defined

_CACHED = 1 << 17  # elements of the result that stay in a core's cache while rows are added to them
_SCRATCH = 1 << 20  # the most float32 sums that a thread holds for a half type


def flat_positions(index: Tensor, outer: Tensor | None, size: int, dim: int, backend: str) -> Tensor:
    index = dense(index, torch.int64)
    positions, count = empty_like(index), index.numel()
    if _flatten(count, count, index.data_ptr(), address(outer), positions.data_ptr(), size)[0]:
        return defined.flat_positions.definition(index, outer, size, dim, "portable")  # which names the culprit
    return positions


def take(x: Tensor, positions: Tensor, start: int, stop: int, backend: str) -> Tensor:
    if x.dtype not in TOKENS or not x.is_contiguous() or not positions.numel():
        return defined.take.definition(x, positions, start, stop, "portable")
    x, positions, shape = dense(x, x.dtype), dense(positions, torch.int64), x.shape
    rows = empty((*shape[:start], *positions.shape, *shape[stop:]), x.dtype)
    size, inner, count = math.prod(shape[start:stop]), math.prod(shape[stop:]), positions.numel()
    addresses = (x.data_ptr(), positions.data_ptr(), rows.data_ptr())
    _gather(rows.numel() // inner, rows.numel(), TOKENS[x.dtype], *addresses, size, inner, count)
    return rows


def put(g: Tensor, positions: Tensor, start: int, stop: int, shape: list[int], backend: str) -> Tensor:
    if g.dtype not in TOKENS or not positions.numel():
        return defined.put.definition(g, positions, start, stop, shape, "portable")
    g, positions, result = dense(g, g.dtype), dense(positions, torch.int64), empty(shape, g.dtype)
    outer, size, inner = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
    # Each tile of the result scans all the indices for its own. That pays while rows are long.
    tiles = max(min(size * inner // _CACHED, inner // 4), 1)
    if g.numel() > _CACHED:
        tiles = max(tiles, torch.get_num_threads() // outer)
    if is_half := g.element_size() == 2:
        tiles = max(tiles, size * inner // _SCRATCH)
    tiles = min(tiles, size)
    addresses = (g.data_ptr(), positions.data_ptr(), result.data_ptr())
    sizes = (size, inner, positions.numel(), tiles)
    _scatter(outer * tiles, g.numel() + result.numel(), TOKENS[g.dtype], *addresses, *sizes, is_half)
    return result


@Kernel
def _flatten(start: int, stop: int, index: int, outer: int, out: int, size: int) -> tuple[float, ...]:
    indices, outers, outs = pointer(index, size), pointer(outer, size), pointer(out, size)
    outside = 0
    for i in range(start, stop):
        value = indices[i] + size if indices[i] < 0 else indices[i]
        outside += (value < 0) | (value >= size)
        outs[i] = outers[i] * size + value if outer else value
    return float(outside), 0.0, 0.0


@Kernel
def _gather(
    start: int, stop: int, token: Any, x: int, index: int, out: int, size: int, inner: int, count: int
) -> tuple[float, ...]:
    positions = pointer(index, size)
    for outer in range(start // count, (stop - 1) // count + 1):
        table, rows = (
            advance(pointer(x, token), outer * size * inner),
            advance(pointer(out, token), outer * count * inner),
        )
        first, last = max(start - outer * count, 0), min(stop - outer * count, count)
        if inner == 1:
            for i in range(first, last):
                rows[i] = table[positions[i]]
        else:
            for i in range(first, last):
                source, row = advance(table, positions[i] * inner), advance(rows, i * inner)
                for j in range(inner):
                    row[j] = source[j]
    return 0.0, 0.0, 0.0


@looping
def _add_own(
    rows: Pointer, positions: Pointer, count: int, sums: Pointer, first: int, size: int, inner: int, own: Any
) -> None:
    for j in range(size * inner):
        sums[j] = 0
    for begin in range(0, count, len(own)):
        # Collecting first, with no branch, spares a misprediction for every other index.
        found = 0
        for i in range(begin, min(begin + len(own), count)):
            own[np.uint64(found)] = i
            found += int(np.uint64(positions[i] - first) < np.uint64(size))
        if inner == 1:
            for k in range(found):
                sums[positions[own[k]] - first] += load(rows, own[k])
        else:
            for k in range(found):
                row, total = advance(rows, own[k] * inner), advance(sums, (positions[own[k]] - first) * inner)
                for j in range(inner):
                    total[j] += load(row, j)


@Kernel
def _scatter(
    start: int, stop: int, token: Any, g: int, index: int, out: int, size: int, inner: int, count: int, tiles: int,
    is_half: bool,
) -> tuple[float, ...]:  # fmt: skip
    zero = wide(0, token)
    scratch = np.full((size // tiles + 1) * inner if is_half else 0, zero)
    own = np.empty(min(count, 1024), np.int64)
    for task in range(start, stop):
        outer, tile = divmod(task, tiles)
        first, last = size * tile // tiles, size * (tile + 1) // tiles
        offset = (outer * size + first) * inner
        sums = pointer(np.int64(scratch.ctypes.data), zero) if is_half else advance(pointer(out, zero), offset)
        _add_own(
            advance(pointer(g, token), outer * count * inner),
            pointer(index, size),
            count,
            sums,
            first,
            last - first,
            inner,
            own,
        )
        if is_half:
            for j in range((last - first) * inner):
                store(pointer(out, token), offset + j, scratch[j])
    return float(len(scratch)), 0.0, 0.0
