"""`gradwright.audit`."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradwright import _torch
from gradwright.auditing.functions import Interceptor
from gradwright.auditing.ledger import Ledger
from gradwright.auditing.operators import Watcher
from gradwright.auditing.places import Places
from gradwright.errors import GradientError, UsageError
from gradwright.report.model import Report

_running = threading.Lock()


@contextmanager
def audit(model: nn.Module | None = None, *, ignore: Any = (), raise_exception: bool = True) -> Iterator[Report]:
    """Watch the training steps in a `with` block. The report is filled in when the block ends.

    Args:
        model: Gives the modules their names. Without it they are named within the outermost module that runs.
        ignore: Modules, their names or classes, and functions, whose gradient is a deliberate surrogate.
        raise_exception: Whether a verdict other than "pass" raises `GradientError`.
    """
    __tracebackhide__ = True
    if model is not None and not isinstance(model, nn.Module):
        raise UsageError(f"A {type(model).__name__} is no module. Pass the model, or nothing.")
    places = Places(model, ignore if isinstance(ignore, list | tuple | set | frozenset) else [ignore])
    if not _running.acquire(blocking=False):
        raise UsageError("An audit is already running in this process. End it before starting another.")
    subject = "the training step" if model is None else type(model).__name__
    report, ledger = Report(subject, "audit", torch_version=str(torch.__version__)), Ledger()
    watcher = Watcher(ledger, places)
    with ExitStack() as stack:
        stack.callback(_running.release)
        stack.callback(_fill, report, ledger, places)
        interceptor = Interceptor(watcher, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradwright-"))))
        stack.callback(interceptor.close)
        stack.callback(watcher.tracer.settle)
        stack.enter_context(_torch.custom_functions_intercepted(interceptor))
        stack.enter_context(watcher)
        yield report
    if raise_exception and report.verdict != "pass":
        raise GradientError(report)


def _fill(report: Report, ledger: Ledger, places: Places) -> None:
    report.notes += [f"Nothing named {name!r} ran, so it was not ignored." for name in sorted(places.unmatched)]
    report.findings = ledger.findings
    report.operators = sorted(ledger.operators.values(), key=lambda operator: operator.name)
    if ledger.compiled:
        report.notes.append(
            f"Compiled code ran in {', '.join(ledger.compiled)}. The audit cannot see its fused kernels, only the "
            "operators that it calls whole. Audit the model uncompiled too, or use check(..., compile=True)."
        )
    if report.findings:
        return
    if ledger.undecided:
        report.undecided = (
            f"{', '.join(dict.fromkeys(ledger.undecided))} could not be judged. Pass it to check(), or to ignore=."
        )
    elif not ledger.judged_backward:
        report.undecided = "no operator of a backward pass could be judged. Run forward and backward inside the audit."
