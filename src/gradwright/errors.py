"""The exceptions that users see."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwright.report.model import Report


class UsageError(ValueError):
    """The request cannot be carried out. The message gives the cause, then what to do."""


class GradientError(AssertionError):
    """A gradient is wrong, or could not be judged. `report` has the details."""

    def __init__(self, report: "Report") -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


class DeviceLost(RuntimeError):
    """A kernel has failed, and the device will run nothing more in this process."""

    def __init__(self, step: str, cause: str) -> None:
        self.ending = f"left the device unusable ({cause})"
        super().__init__(f"{step} {self.ending}. In a new process, pass isolate=True to get a finding and go on.")


def describe(error: BaseException) -> str:
    """An exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def misspelt(what: str, name: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(name, choices, 1)
    hint = (
        f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}." if len(choices) < 30 else ""
    )
    return f"There is no {what} named {name!r}. {hint}".strip()
