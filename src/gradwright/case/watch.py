"""Tells whoever supervises this process what is about to run, so that a crash or a hang can be named."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# It takes the name of a step. If that step ended an earlier process, it says how, and the step does not run.
Watcher = Callable[[str], str | None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
current_watcher = _watcher.get


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
