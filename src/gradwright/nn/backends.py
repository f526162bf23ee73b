"""Which backend runs an operator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from gradwright.nn import portable

_MODULES = {"portable": "portable", "numba": "cpu.backend", "triton": "gpu.backend"}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Choice(threading.local):  # A ContextVar would break torch.compile(fullgraph=True).
    name: str | None = None


_forced = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's operators, and later their backward, on "portable", "numba" or "triton"."""
    if name not in _MODULES:
        raise ValueError(f"There is no backend named {name!r}. Choose from: {', '.join(_MODULES)}.")
    if name == "triton" and find_spec("triton") is None:
        raise ImportError("Triton is not installed. Install gradwright[triton].")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def is_tiny(x: Tensor) -> bool:
    """Whether starting a kernel of ours would cost more than PyTorch's whole operator, and none was asked for."""
    if _forced.name is not None or torch.compiler.is_compiling():
        return False
    return x.is_cpu and x.numel() <= 2048 and x.dtype in (torch.float32, torch.float64)


def select(input: Tensor, *others: Tensor | None) -> str:
    """Kernels read raw memory, so they get only plain tensors that have elements and share one device."""
    is_plain = type(input) in PLAIN_TYPES and input.layout is torch.strided
    on_cpu = input.is_cpu
    for other in others:
        if other is not None:
            is_plain = is_plain and type(other) in PLAIN_TYPES
            if not (on_cpu and other.is_cpu) and other.device != input.device:
                raise RuntimeError(f"The tensors are on {input.device} and {other.device}. Move them to one device.")
    forced = _forced.name
    if forced == "numba" and not on_cpu:
        raise RuntimeError(f"The numba backend runs on the CPU, and the input is on {input.device}. Use portable.")
    if not is_plain or not input.numel():
        return "portable"
    return forced or ("numba" if on_cpu else "portable")


@cache
def _load(name: str) -> ModuleType:
    return import_module(f"gradwright.nn.{_MODULES[name]}")


def module_of(name: str) -> ModuleType:
    return portable if name == "portable" else _load(name)
