"""The one way to run work in a child process, so that a crash or a hang costs only the step that caused it.

The child names each step before it runs. If it dies or stalls there, a new child starts the work again and is told
not to run that step, but to report it. Work is seeded, so the new child takes the same path.
"""

import io
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, Self, TypeVar

import cloudpickle

from gradwright.errors import DeviceLost, UsageError, describe

T = TypeVar("T")
Tell = Callable[[str], None]
Work = Callable[[Tell], T]

_TICK = 0.25  # Waiting is counted in ticks, so that a machine that was suspended does not look like a hang.
_PATIENCE = 30.0  # seconds, on top of a multiple of the slowest step so far
_FIRST_PATIENCE = 300.0  # for a step that may have to compile
_MOST_RESTARTS = 25


class Worker:
    """A child process that takes one piece of work after another, and is replaced when it dies."""

    def __init__(self, imports: Sequence[str] = (), threads: int | None = None, quiet: bool = False) -> None:
        self._setup = (list(imports), threads)
        self._quiet, self._is_stopped = quiet, False
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        if self._is_stopped:
            raise ChildProcessError("The worker was stopped.")
        if self._process is None:
            self._pipe, theirs = Pipe()
            program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
            silence = subprocess.DEVNULL if self._quiet else None
            command = [sys.executable, "-c", program]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=silence, stderr=silence, pass_fds=[theirs.fileno()]
            )
            theirs.close()
            self._pipe.send(self._setup)

    def close(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            process.wait()
            self._pipe.close()

    def stop(self) -> None:
        """From any thread: end the child, and start no other."""
        self._is_stopped = True
        if (process := self._process) is not None:
            process.kill()

    def run(self, work: Work[T], timeout: float | None = None, on_news: Tell = lambda news: None) -> T:
        """`work` takes a function through which it sends news, such as the check that it has reached."""
        self.start()
        try:
            payload = _pickled(work)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            raise UsageError(
                f"The example cannot be sent to a child process ({describe(error)}). "
                "Build that part inside the function, or do not isolate."
            ) from error
        fatal: dict[str, str] = {}
        while len(fatal) < _MOST_RESTARTS:
            self.start()
            try:
                return self._attempt(payload, fatal, timeout, on_news)
            except _Ended as ended:
                self.close()
                if ended.step is None or ended.step in fatal:
                    raise ChildProcessError(
                        f"The child process {ended.how} outside any forward or backward pass."
                    ) from None
                fatal[ended.step] = ended.how
        raise ChildProcessError(f"The child process ended {_MOST_RESTARTS} times: {', '.join(set(fatal.values()))}.")

    def _attempt(self, payload: bytes, fatal: dict[str, str], timeout: float | None, on_news: Tell) -> Any:
        assert self._process is not None
        step, slowest = None, 0.0
        phases: set[str] = set()
        try:
            self._pipe.send((payload, fatal))
            while True:
                limit = timeout or _PATIENCE + 20 * slowest
                if step is None or "compiled" in step or (timeout is None and len(phases) < 2):
                    limit = max(limit, _FIRST_PATIENCE)
                started, ticks = time.monotonic(), 0
                while not self._pipe.poll(_TICK):
                    if (ticks := ticks + 1) * _TICK >= limit:
                        raise _Ended(step, f"did not return within {timeout:g} s" if timeout else "did not return")
                kind, content = self._pipe.recv()
                if step is not None:
                    slowest = max(slowest, time.monotonic() - started)
                    phases.add(step.partition(",")[0])
                if kind == "step":
                    step = content
                elif kind == "news":
                    on_news(content)
                elif kind == "lost":
                    raise _Ended(step, content)
                elif kind == "error":
                    raise content
                else:
                    return content
        except (EOFError, ConnectionError):
            status = self._process.wait()
            how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise _Ended(step, how) from None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # `once_differentiable` refers to a module of PyTorch's that cannot be imported, only reached from `torch`.
        if isinstance(obj, ModuleType) and obj.__name__.startswith("torch._C."):
            return pkgutil.resolve_name, (obj.__name__.replace(".", ":", 1),)
        return super().reducer_override(obj)


def _pickled(work: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(work)
    return buffer.getvalue()


class _Ended(Exception):
    def __init__(self, step: str | None, how: str) -> None:
        self.step, self.how = step, how


def serve(descriptor: int) -> None:
    """The child's side."""
    pipe = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    imports, threads = pipe.recv()

    import torch

    from gradwright.case.watch import watched

    if threads is not None:
        torch.set_num_threads(threads)
    with suppress(EOFError):
        while True:
            payload, fatal = pipe.recv()

            def watcher(step: str, fatal: dict[str, str] = fatal) -> str | None:
                if step not in fatal:
                    pipe.send(("step", step))
                return fatal.get(step)

            try:
                import_all(imports)
                with watched(watcher):
                    reply = ("result", pickle.loads(payload)(lambda news: pipe.send(("news", news))))
            except DeviceLost as lost:
                reply = ("lost", lost.ending)
            except UsageError as error:
                reply = ("error", UsageError(str(error)))
            except Exception:
                reply = ("error", RuntimeError(f"The child process raised:\n{traceback.format_exc()}"))
            sys.stdout.flush()
            pipe.send(reply)


def import_all(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except Exception as error:
            raise UsageError(
                f"{module!r} cannot be imported ({describe(error)}). Install it, or run from its folder."
            ) from None


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
