"""One call of `check`: its arguments, validated, and the work in this process."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradwright.case.case import Broken, Case, Refused
from gradwright.case.subject import name_of
from gradwright.case.survey import surveyed
from gradwright.checks import CHECKS
from gradwright.engine import Examination, examine
from gradwright.errors import UsageError, describe, misspelt
from gradwright.exam import Settings
from gradwright.report.model import CheckOutcome, Report

MAX_ORDER = 6  # each order doubles the number of operands


def chosen_checks(only: Iterable[str] | None, skip: Iterable[str] | None) -> list[str]:
    wanted, unwanted = (
        [names] if isinstance(names, str) else list(names) for names in (CHECKS if only is None else only, skip or ())
    )
    for name in (*wanted, *unwanted):
        if name not in CHECKS:
            raise UsageError(misspelt("check", str(name), CHECKS))
    names = [name for name in CHECKS if name in wanted and name not in unwanted]
    if not names:
        raise UsageError("`only` and `skip` leave no check to run. Name at least one.")
    return names


def usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=device).cpu().to(device).device
    except Exception as error:
        raise UsageError(
            f"The device {str(device)!r} cannot be used ({describe(error)}). Name another, or import its backend first."
        ) from None


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    settings: Settings
    names: Sequence[str]
    device: str | torch.device | None = None
    seed: int = 0
    imports: tuple[str, ...] = ()  # modules that a repro must import, such as a device's backend

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"A {type(self.function).__name__} cannot be called. Pass a function or a module.")
        if self.settings.reference is not None and not callable(self.settings.reference):
            raise UsageError("The reference cannot be called. Pass a function or a module with the same arguments.")
        if not isinstance(self.args, tuple | list) or not isinstance(self.kwargs, Mapping):
            raise UsageError("`args` must be a tuple, such as (x,), and `kwargs` a dict.")
        if not isinstance(self.settings.order, int) or not 1 <= self.settings.order <= MAX_ORDER:
            raise UsageError(f"order={self.settings.order!r} is out of range. Choose from 1 to {MAX_ORDER}.")
        if not isinstance(self.seed, int):
            raise UsageError(f"seed={self.seed!r} is no integer. Pass one.")

    def run(self, on_check: Callable[[str], None] = lambda name: None) -> Report:
        device = None if self.device is None else usable_device(self.device)
        name = name_of(self.function)
        # Our variations set off warnings that say nothing of the user's own call.
        with warnings.catch_warnings(action="ignore"):
            try:
                with surveyed(self.function, self.args, self.kwargs, self.seed, device) as case:
                    self._require_gradient(case)
                    report = examine(case, self.settings, self.names, on_check).report(name, self.imports)
            except Refused as refusal:
                message = f"The example does not run: {refusal}. Make {name}(*args, **kwargs) work first."
                raise UsageError(message) from refusal.__cause__
            except Broken as broken:
                report = Examination.of_crash(broken, self.names).report(name, self.imports)
        report.checks += [CheckOutcome(n, "skipped", note="not chosen") for n in CHECKS if n not in self.names]
        return report

    def _require_gradient(self, case: Case) -> None:
        if not case.variables:
            raise UsageError(
                "There is nothing to differentiate: no input or parameter requires a gradient. "
                "Call requires_grad_() on one."
            )
        if not case.subject.traits.has_graph:
            raise UsageError(
                "There is nothing to differentiate: no output requires a gradient. "
                "Look for detach(), no_grad or an integer result."
            )
        if self.settings.reference is not None:
            try:
                reference = case.but(subject=case.subject.standing_in(self.settings.reference, case.operands))
                ours, theirs = ([tuple(y.shape) for y in c.forward().outputs] for c in (case, reference))
                if ours != theirs:
                    raise Refused(f"its outputs have the shapes {theirs}, and the function's have {ours}")
                if not any(reference.evaluate().case.cotangents or ()):
                    raise Refused("none of its outputs requires a gradient")
            except (Refused, Broken) as error:
                raise UsageError(
                    f"The reference does not fit the example: {error}. Give it the same arguments and results."
                ) from error.__cause__
