"""Where tasks run: on this machine's cores or on a Dask cluster. Either way each runs in a process that may die."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gradwright.errors import UsageError, describe
from gradwright.isolation import Worker
from gradwright.report.files import cache_folder, write_atomically
from gradwright.report.model import OperatorOutcome, Report
from gradwright.sweep.plan import Catalogue, Plan, Task

_idle: dict[tuple[str, ...], list[Worker]] = {}  # by what they have imported
_every: list[Worker] = []
_lock = threading.Lock()


class Outcome(NamedTuple):
    task: Task
    report: Report
    files: dict[str, bytes]  # that its scripts load, by their path on the worker's machine


@contextmanager
def _worker(plan: Plan) -> Iterator[Worker]:
    if plan.folder not in sys.path:
        sys.path.insert(0, plan.folder)
    with _lock:
        idle = _idle.setdefault(plan.imports, [])
        if not idle:
            idle.append(Worker(plan.imports, threads=1, quiet=True))
            _every.append(idle[0])
        worker = idle.pop()
    yield worker
    idle.append(worker)


@atexit.register
def _close_all() -> None:
    for worker in _every:
        worker.stop()


def _list_in_child(plan: Plan, _: object) -> Catalogue:
    from gradwright.sweep.samples import catalogue

    return catalogue(plan)


def _run_in_child(plan: Plan, task: Task, _: object) -> Report:
    from gradwright.sweep.task import run_task

    return run_task(plan, task)


def list_tasks(plan: Plan) -> Catalogue:
    with _worker(plan) as worker:
        return worker.run(partial(_list_in_child, plan))


def run_one(plan: Plan, task: Task) -> Outcome:
    with _worker(plan) as worker:
        try:
            report = worker.run(partial(_run_in_child, plan, task), plan.timeout)
        except (ChildProcessError, RuntimeError) as error:
            report = _lost(task, str(error).strip().splitlines()[-1])
        if any(
            finding.cpu_too is False for finding in report.findings
        ):  # A wrong kernel may have spoilt the process's memory or its device.
            worker.close()
    paths = {finding.repro_data for finding in report.findings if finding.repro_data}
    return Outcome(task, report, {path: Path(path).read_bytes() for path in paths})


def _lost(task: Task, reason: str) -> Report:
    operators = [OperatorOutcome(task.op, "unjudged", dtypes=[task.dtype], note=reason)]
    return Report(task.op, "sweep", operators=operators, undecided=reason)


class Pool:
    """`submit` and `completed` are those of `concurrent.futures` or of Dask."""

    def __init__(self, submit: Callable[..., Any], completed: Callable[..., Any]) -> None:
        self._submit, self._completed = submit, completed

    def catalogue(self, plan: Plan) -> Catalogue:
        return self._submit(list_tasks, plan).result()

    def run(self, plan: Plan, tasks: Sequence[Task]) -> Iterator[tuple[Task, Report]]:
        for future in self._completed([self._submit(run_one, plan, task) for task in tasks]):
            task, report, files = future.result()
            for finding in report.findings:
                if (theirs := finding.repro_data) is not None:
                    ours = cache_folder() / "repros" / Path(theirs).name
                    if not ours.exists():
                        write_atomically(ours, files[theirs])
                    finding.repro, finding.repro_data = finding.repro.replace(repr(theirs), repr(str(ours))), str(ours)
            yield task, report


@contextmanager
def local_pool(workers: int | None) -> Iterator[Pool]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    executor = ThreadPoolExecutor(workers or cores)
    try:
        yield Pool(executor.submit, as_completed)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        _close_all()


@contextmanager
def cluster_pool(address: str) -> Iterator[Pool]:
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask. Install gradwright[cluster].") from None
    try:
        client = distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No scheduler answers at {address} ({describe(error)}). Start one with `dask scheduler`."
        ) from None
    with client:
        yield Pool(partial(client.submit, pure=False, retries=2), distributed.as_completed)
