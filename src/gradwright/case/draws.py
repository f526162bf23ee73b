"""Random numbers of our own, and care for everyone else's."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwright.case.tensors import from_reals, real_count


class Draws:
    """A stream named by `key`. It is not PyTorch's, so it never repeats an example drawn with the same seed."""

    def __init__(self, *key: object) -> None:
        self._bits = np.random.SFC64(zlib.crc32(repr(key).encode()))

    def row(self, count: int) -> Tensor:
        """float32 values of random sign and a size in [0.5, 1), so that no element goes unweighted."""
        bits = self._bits.random_raw((count + 1) // 2)
        bits &= 0x807FFFFF807FFFFF
        bits |= 0x3F0000003F000000
        return torch.from_numpy(bits.view(np.float32)[:count])

    def like(self, tensor: Tensor) -> Tensor:
        return from_reals(self.row(real_count(tensor)), tensor).to(tensor.dtype)

    def fractions(self, tensor: Tensor) -> Tensor:
        """float32 values in (0, 1], one for each element."""
        return self.row(tensor.numel()).abs_().mul_(-2).add_(2).view(tensor.shape).to(tensor.device)


def host_random_state() -> tuple[Any, ...]:
    """The global generators of Python and NumPy, in a form that `==` compares."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), *state[2:]


def seed_generators(seed: int, devices: set[torch.device], host_too: bool) -> None:
    torch.default_generator.manual_seed(seed)
    for device in devices:
        torch.get_device_module(device).manual_seed_all(seed)
    if host_too:
        random.seed(seed)
        np.random.seed(seed)


@contextmanager
def random_state_kept(devices: set[torch.device]) -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Seeding reaches every device of a kind.
    modules = {torch.get_device_module(device) for device in devices}
    states = [(module, i, module.get_rng_state(i)) for module in modules for i in range(module.device_count())]
    try:
        yield
    finally:
        for module, index, state in states:
            module.set_rng_state(state, index)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
