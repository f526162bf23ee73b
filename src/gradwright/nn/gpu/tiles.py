"""How kernels see a dense tensor: as lines, each of which is summed, and a tile of them at a time.

The tensor is [samples, lines, length] where lines lie along the memory, and [samples, length, lines] otherwise.
Figures of a line are loaded in one dimension. As a column, each thread would load them once for every element.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn.geometry import empty_in_format, is_in_order
from gradwright.nn.gpu.launch import IS_INTERPRETED, Value, inline

PLANS = 4096  # shapes whose launches each operator remembers
PROGRAMS = 1024  # enough to fill a large GPU. It is the same on all, so that sums are added in the same order.
SMALL = 2048  # elements, up to which all shapes share one binary
_VECTOR = 8  # elements that a thread moves at once
_ROUNDS_BY_BITS = tl.constexpr(IS_INTERPRETED)


@dataclass(frozen=True)
class Tile:
    LINES: int
    LENGTH: int
    ALONG: bool
    VECTOR: int  # Every run of contiguous elements starts and ends at a multiple of it, unless RAGGED.
    RAGGED: bool  # The tile starts at the multiple before each line, since only aligned vectors reach full speed.
    INDEX: Any
    STAGES: int = 1
    UNROLL: int = 1

    def steps(self, length: int) -> int:
        """The number of tiles that cover a line."""
        return triton.cdiv(length + self.RAGGED * (self.VECTOR - 1), self.LENGTH)

    def warps(self, per_thread: int) -> int:
        return min(max(self.LINES * self.LENGTH // (32 * per_thread), 1), 16)


def tile_for(
    samples: int, lines: int, length: int, along: bool, dtype: torch.dtype, size: int, across: int = 64
) -> Tile:
    """A tile of at most `size` elements, long in the direction of the memory: up to `across` lines, where that is."""
    elements = samples * lines * length
    if elements <= SMALL:
        return Tile(16, 32, along, 1, False, index_type(elements))
    most_lines, index = triton.next_power_of_2(lines), index_type(elements)
    if not along:
        piece = min(triton.next_power_of_2(length), size // min(most_lines, across))
        return Tile(min(most_lines, size // piece), piece, False, vector_of(lines), False, index)
    vector = vector_of(length)
    is_ragged = vector * dtype.itemsize < 16 and length > 2 * _VECTOR
    length += is_ragged * (_VECTOR - 1)
    piece = min(triton.next_power_of_2(length), size)
    while piece > 256 and -length % piece > length // 4:  # Too much of the last tile would be idle.
        piece //= 2
    return Tile(min(most_lines, size // piece), piece, True, _VECTOR if is_ragged else vector, is_ragged, index)


def line_tile(length: int, size: int) -> Tile:
    """For a tensor that is one line."""
    return Tile(1, size, True, _VECTOR, True, index_type(length))


def vector_of(length: int) -> int:
    return math.gcd(length, _VECTOR)


def index_type(elements: int) -> Any:
    """The narrow one is faster, except in the interpreter, which checks it for overflow."""
    return tl.int32 if elements < 2**31 - 2**20 and not IS_INTERPRETED else tl.int64


def dense(tensor: Tensor, channels_last: bool = False) -> Tensor:
    """The tensor itself where its memory holds its values in that order, from the start of a vector."""
    if is_in_order(tensor, channels_last) and is_aligned(tensor):
        return tensor
    return empty_in_format(tensor.shape, tensor.dtype, tensor.device, channels_last).copy_(tensor)


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.data_ptr() % (_VECTOR * tensor.element_size())


def listed(tensor: Tensor | None) -> Tensor | None:
    """A small tensor, contiguous at any address."""
    return tensor if tensor is None or is_in_order(tensor, False) else dense(tensor)


@inline
def locate(
    sample: Value, first: Value, stop: Value, step: Value, lines: Value, length: Value, T: tl.constexpr
) -> Value:
    """A tile of the lines from `first` to `stop`: its place for `read` and `write`, the position of each element in its
    line, and whether there is one."""
    j = step * T.LENGTH + tl.arange(0, T.LENGTH)[None, :]
    # Dividing and multiplying changes no value. It tells the compiler what is a multiple of what.
    V: tl.constexpr = T.VECTOR
    if T.RAGGED:
        k = first + tl.arange(0, T.LINES)[:, None]
        start = (sample * lines + k) * length
        lead = start % V
        end = tl.where(k < stop, lead + length, 0)
        inside = (j >= lead) & (j < end)
        whole = (j >= (lead + V - 1) // V * V) & (j < end // V * V)
        is_edge = (step == 0) | ((step + 1) * T.LENGTH > length)
        place: Value = (start // V * V + j, j < (end + V - 1) // V * V, whole, inside & ~whole, is_edge)
        j -= lead
    elif T.ALONG:
        k = first + tl.arange(0, T.LINES)[:, None]
        inside = (k < stop) & (j < length // V * V)
        place = ((sample * lines + k) * (length // V * V) + j, inside, inside)
    else:
        k = first // V * V + tl.arange(0, T.LINES)[:, None]
        inside = (k < stop // V * V) & (j < length)
        place = ((sample * length + j) * (lines // V * V) + k, inside, inside)
    return place, j, inside


@inline
def covered(sample: Value, k: Value, step: Value, lines: Value, length: Value, T: tl.constexpr) -> Value:
    """How many elements of each line k lie in the tiles before `step`."""
    lead = (sample * lines + k) * length % T.VECTOR if T.RAGGED else k * 0
    return tl.minimum(tl.maximum(step * T.LENGTH - lead, 0), length)


@inline
def read(tensor: Value, place: Value) -> Value:
    """Whole vectors, so beside the ends of a ragged line it holds other values than zero."""
    return load(tensor + place[0], place[1])


@inline
def write(tensor: Value, place: Value, values: Value, T: tl.constexpr) -> None:
    store(tensor + place[0], values, place[2])
    if T.RAGGED:  # noqa: SIM102, since only this condition is known to the compiler
        if place[4]:
            store(tensor + place[0], values, place[3])


@inline
def load(pointers: Value, mask: Value) -> Value:
    """In float32 or wider, and zero outside the mask."""
    values = tl.load(pointers, mask=mask, other=0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@inline
def store(pointers: Value, values: Value, mask: Value) -> None:
    if _ROUNDS_BY_BITS and pointers.dtype.element_ty == tl.bfloat16:  # The interpreter's cast truncates.
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(pointers, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
