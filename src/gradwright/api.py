"""`gradwright.check`."""

import faulthandler
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import PathFinder
from typing import Any

import torch

from gradwright import _torch
from gradwright.case.subject import autocast_state
from gradwright.errors import GradientError, UsageError
from gradwright.exam import Settings
from gradwright.report.model import Report
from gradwright.request import Request, chosen_checks


def check(
    fn_or_module: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    only: Iterable[str] | None = None,
    skip: Iterable[str] | None = None,
    order: int = 2,
    device: str | torch.device | None = None,
    compile: bool = False,
    isolate: bool = False,
    timeout: float | None = None,
    seed: int = 0,
    raise_exception: bool = True,
) -> Report:
    """Look for wrong gradients in `fn_or_module(*args, **kwargs)`, at this example and at variations of it.

    Args:
        fn_or_module: A function, or a module, whose parameters are then checked too.
        args: One ordinary example. The tensors in it that require a gradient are checked.
        kwargs: Its keyword arguments.
        reference: A function with the same arguments, to whose gradients these are held.
        only: The names of the checks to run.
        skip: The names of the checks to leave out.
        order: The highest derivative to check, where it is offered.
        device: Move the example there, and compare with the CPU.
        compile: Also compare `torch.compile` with eager.
        isolate: Run in a child process, so that a crash or a hang becomes a finding.
        timeout: With `isolate`, the seconds after which one pass counts as a hang.
        seed: The same seed gives the same report.
        raise_exception: Whether a verdict other than "pass" raises.

    Raises:
        GradientError: A gradient is wrong or could not be judged. It is an `AssertionError` and carries the report.
        UsageError: The example does not run, or an argument makes no sense.
    """
    __tracebackhide__ = True
    args = (args,) if isinstance(args, torch.Tensor) else args
    if isinstance(fn_or_module, type) and issubclass(fn_or_module, torch.autograd.Function):
        fn_or_module = fn_or_module.apply
    settings = Settings(order, reference, compile)
    request = Request(fn_or_module, args, kwargs or {}, settings, chosen_checks(only, skip), device, seed)
    if isolate:
        report = _isolated(request, timeout)
    else:
        if not faulthandler.is_enabled() and sys.__stderr__ is not None:  # A crash then shows the running check.
            faulthandler.enable(sys.__stderr__)
        report = request.run()
    if raise_exception and report.verdict != "pass":
        raise GradientError(report)
    return report


def _isolated(request: Request, timeout: float | None) -> Report:
    from gradwright.isolation import Worker

    if timeout is not None and not timeout > 0:
        raise UsageError(f"timeout={timeout!r} leaves no time. Give a positive number of seconds.")
    default_dtype, default_device = torch.get_default_dtype(), torch.get_default_device()
    autocast = autocast_state()

    def work(tell: Callable[[str], None]) -> Report:
        torch.set_default_dtype(default_dtype)
        torch.set_default_device(None if default_device.type == "cpu" else default_device)
        for kind, dtype in autocast:
            torch.autocast(kind, dtype).__enter__()
        return request.run(tell)

    with Worker(_backend_modules(), torch.get_num_threads()) as worker:
        return worker.run(work, timeout)


def _backend_modules() -> list[str]:
    """An out-of-tree device exists once some module has been imported, and PyTorch does not record which."""
    if not _torch.has_out_of_tree_device():
        return []
    modules = [(name, module) for name, module in sys.modules.copy().items() if name != "__main__"]
    return [
        name
        for name, module in modules
        if getattr(module, "__dict__", {}).get("torch") is torch
        and not name.startswith(("torch.", "gradwright", "test"))
        if name != "torch" and PathFinder.find_spec(name.partition(".")[0]) is not None
    ]
