"""Running a kernel on one thread or on PyTorch's."""

import os
import threading
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

_GRAIN = 32_768  # elements that are worth a thread
_MOST_CHUNKS = 256
_driving = threading.Lock()
_is_forked = False


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


class Kernel:
    """`kernel(start, stop, *args)` does those tasks and returns three sums.

    The chunks depend on the sizes alone, so the sums repeat bit for bit on any number of threads.
    """

    def __init__(self, function: Any) -> None:
        self._serial = numba.njit(function, nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
        # Numba caches by name and source file, and cannot cache a closure. So each kernel gets its own copy.
        name = f"{function.__name__}_threaded"
        code = _threaded.__code__.replace(co_name=name, co_qualname=name, co_filename=function.__code__.co_filename)
        scope = {"__name__": function.__module__, "numba": numba, "kernel": self._serial}
        self._threaded = numba.njit(types.FunctionType(code, scope), nogil=True, cache=True, parallel=True)

    def __call__(self, tasks: int, elements: int, *args: Any) -> tuple[float, float, float]:
        if elements < 2 * _GRAIN or tasks == 1:
            return self._serial(0, tasks, *args)
        chunks = min(tasks, elements // _GRAIN, _MOST_CHUNKS)
        sums = np.empty((chunks, 3))
        threads = torch.get_num_threads()
        # OpenMP does not survive a fork, and Numba's fallback pool aborts if two threads enter it.
        if threads > 1 and not _is_forked and _driving.acquire(blocking=False):
            try:
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
                self._threaded(sums, tasks, args)
            finally:
                _driving.release()
                if torch.get_num_threads() != threads:  # Starting Numba's pool resets the count that they share.
                    torch.set_num_threads(threads)
        else:
            for chunk in range(chunks):
                sums[chunk] = self._serial(tasks * chunk // chunks, tasks * (chunk + 1) // chunks, *args)
        return tuple(sums.sum(0).tolist())


kernel: Callable[..., tuple[float, float, float]]


def _threaded(sums: Any, tasks: int, args: tuple[Any, ...]) -> None:
    chunks = len(sums)
    for chunk in numba.prange(chunks):
        place = numba.int64(chunk)
        a, b, c = kernel(tasks * place // chunks, tasks * (place + 1) // chunks, *args)  # noqa: F821
        sums[chunk, 0], sums[chunk, 1], sums[chunk, 2] = a, b, c
