"""What the kernels share. A program works on a tile of [channels, positions] of one sample, through any strides.

Offsets are 64-bit. Loops are `while` loops, which Triton 3.6's interpreter also runs with a recent NumPy.
"""

import types
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn.geometry import is_channels_last

Value: TypeAlias = tl.tensor  # The compiler evaluates annotations, and allows only Triton's own names.
TILE = 4096  # elements
_IS_INTERPRETED = triton.knobs.runtime.interpret


def formula(function: Callable[..., Any]) -> Any:
    """One of `formulas` for use in a kernel. The interpreter wants to find `tl` among its globals."""
    return triton.jit(types.FunctionType(function.__code__, function.__globals__ | {"tl": tl, "Value": Value}))


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    device = next(arg.device for arg in args if isinstance(arg, Tensor))
    if _IS_INTERPRETED:
        with np.errstate(all="ignore"):
            kernel[(programs,)](*args, **constants)
    elif device.type == "cuda":
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **constants)
    else:
        raise RuntimeError(
            f"The triton backend needs CUDA, and the input is on {device}. Move it, or set TRITON_INTERPRET=1."
        )


def plain(x: Tensor) -> Tensor:
    """With the values in its memory, which a lazy negation or a lazy zero has not."""
    return x.clone() if x.is_neg() or not x.data_ptr() else x


def strided(x: Tensor | None, otherwise: Tensor) -> tuple[Any, ...]:
    """A tensor and its three strides. A missing one is never read, and any pointer can stand for it."""
    x = otherwise if x is None else plain(x)
    return x, *x.stride()


def tile_of(x: Tensor) -> dict[str, int]:
    """Long along whichever dimension is contiguous."""
    _, channels, positions = map(triton.next_power_of_2, x.shape)
    if positions > 1 and not is_channels_last(x):
        return {"CHANNELS": min(channels, max(1, TILE // positions)), "POSITIONS": min(positions, TILE)}
    return {"CHANNELS": min(channels, TILE), "POSITIONS": min(positions, max(1, TILE // channels))}


def count_tiles(x: Tensor, tile: dict[str, int]) -> int:
    return x.shape[0] * triton.cdiv(x.shape[1], tile["CHANNELS"]) * triton.cdiv(x.shape[2], tile["POSITIONS"])


def empty_in_format_of(x: Tensor) -> Tensor:
    samples, channels, positions = x.shape
    return x.new_empty(samples, positions, channels).mT if is_channels_last(x) else x.new_empty(x.shape)


@triton.jit
def own_tile(channels: Value, positions: Value, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr) -> Value:
    """This program's sample, its channels as a column, and its positions as a row."""
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(positions, POSITIONS), tl.cdiv(channels, CHANNELS)
    c = program // across % down * CHANNELS + tl.arange(0, CHANNELS)
    s = program % across * POSITIONS + tl.arange(0, POSITIONS)
    return program // across // down, c[:, None], s[None, :]


@triton.jit
def load(pointers: Value, mask: Value) -> Value:
    """In float32 or wider, and zero outside the mask."""
    values = tl.load(pointers, mask=mask, other=0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def store(pointers: Value, values: Value, mask: Value) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:  # The interpreter's cast truncates, so round by the bits.
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(pointers, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)
