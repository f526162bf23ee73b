"""Time several ways of doing one job side by side, so that drift in the machine touches all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

Job = Callable[[], object]


def seconds_per_call(job: Job, calls: int = 1) -> float:
    """The mean time of `calls` calls in a row, with any work that they queued on a GPU."""
    _wait_for_gpu()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    _wait_for_gpu()
    return (time.perf_counter() - start) / calls


def side_by_side(jobs: Mapping[str, Job], rounds: int = 7, turn_seconds: float = 0.02) -> dict[str, float]:
    """The median seconds per call of each job. After a warm-up the jobs take turns of about `turn_seconds`."""
    calls = {}
    for name, job in jobs.items():
        job()
        calls[name] = max(1, round(turn_seconds / seconds_per_call(job)))
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            samples[name].append(seconds_per_call(job, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_memory() -> int:
    """This process's peak resident bytes, on Linux. `getrusage` would count those of the process that started it."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def markdown_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def markdown_header(titles: Sequence[str]) -> str:
    return markdown_row(titles) + "\n" + markdown_row("---" for _ in titles)


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
