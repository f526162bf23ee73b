"""Defining and starting kernels. On all but huge inputs, starting them takes longer than running them."""

import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gradwright.nn import _torch

Value: TypeAlias = tl.tensor  # The compiler evaluates annotations, and allows only Triton's own names.
IS_INTERPRETED = triton.knobs.runtime.interpret


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, for any sizes and addresses. The arguments named must come from `tiles.dense` or be fresh."""

    def define(function: Callable[..., None]) -> Any:
        free = [name for name in inspect.signature(function).parameters if name.islower() and name not in aligned]
        return triton.jit(function, do_not_specialize=free)

    return define


def inline(function: Callable[..., Any]) -> Any:
    """A function for kernels to call. The interpreter would set itself up again at each call, for a millisecond."""
    return triton.jit(function).rewrite() if IS_INTERPRETED else triton.jit(function)


def formula(function: Callable[..., Any]) -> Any:
    """One of `formulas` for use in a kernel."""
    return inline(types.FunctionType(function.__code__, function.__globals__ | {"tl": tl, "Value": Value}))


def _count(start: Any, stop: Any, step: int = 1, **hints: int) -> Iterator[Any]:
    """Triton 3.6's interpreter cannot make a range of its own numbers with a recent NumPy."""
    while start < stop:
        yield start
        start = start + step


loop = _count if IS_INTERPRETED else tl.range


class Launch:
    """A kernel with its grid and its last arguments, which are sizes and constants.

    Triton inspects every argument of every call to find the binary. Here only the device and the dtypes can differ.
    """

    def __init__(self, kernel: Any, programs: int, *constants: Any, warps: int = 4, asserts: bool = False) -> None:
        self.kernel, self.grid, self.constants = kernel, (programs, 1, 1), constants
        self.options = {"num_warps": warps, "debug": asserts, "sanitize_overflow": False, "enable_fp_fusion": True}
        self.binaries: dict[tuple[Any, ...], Callable[..., None]] = {}

    def through_triton(self, *arguments: Any) -> Any:
        return self.kernel[self.grid](*arguments, *self.constants, **self.options)


def run(launches: Sequence[Launch], tensors: Sequence[Any], *numbers: float) -> None:
    """Start each on the same tensors and numbers. Any tensor but the first may be None."""
    first: Tensor = tensors[0]
    if IS_INTERPRETED:
        with np.errstate(all="ignore"):
            for launch in launches:
                launch.through_triton(*tensors, *numbers)
        return
    if not first.is_cuda:
        raise RuntimeError(
            f"The triton backend needs CUDA, and the input is on {first.device}. Move it, or set TRITON_INTERPRET=1."
        )
    device = first.get_device()
    if device != _torch.current_cuda_device():
        with torch.cuda.device(device):
            return run(launches, tensors, *numbers)
    key = (device, *[None if tensor is None else tensor.dtype for tensor in tensors])
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    stream = _torch.current_cuda_stream(device)
    for launch in launches:
        if binary := launch.binaries.get(key):
            binary(*addresses, *numbers, *launch.constants, stream=stream)
        else:
            launch.binaries[key] = launch.through_triton(*tensors, *numbers)[launch.grid]
