"""The same case in float64, where the function allows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.case.tensors import wide_dtype
from gradwright.case.widening import Widening
from gradwright.oracle.compare import relative_distance


@dataclass(frozen=True)
class Twin:
    wide: Literal["inputs", "throughout"]
    on_cpu: bool = False

    def of(self, case: Case) -> Case:
        return (case.mapped(Tensor.cpu) if self.on_cpu else case).but(wide=self.wide)

    def evaluate(self, narrow: Result) -> Result | None:
        """The twin of a result, or None where float64 does not run."""
        if self.is_same(narrow.case):
            return narrow.but(case=self.of(narrow.case))
        with _unless_it_raises():
            return self.of(narrow.case).evaluate()
        return None

    def is_same(self, case: Case) -> bool:
        is_wide = all(operand.value.dtype == wide_dtype(operand.value.dtype) for operand in case.operands)
        return is_wide and self.wide == "inputs" and not self.on_cpu


def find_twin(narrow: Result) -> tuple[Twin, Result] | None:
    """A way to run in float64 whose outputs are those of the user's dtype, and its result.

    A kernel that takes any memory for float32 returns nonsense and no error, which only the outputs give away.
    """
    case = narrow.case
    limit = 0.05 if case.epsilon < torch.finfo(torch.float16).eps else 0.5
    for on_cpu in (False, True) if case.devices else (False,):
        found = _attempt(narrow, on_cpu)
        if found and (found[1].outputs is narrow.outputs or case.levels):
            return found
        if found and relative_distance(narrow.outputs, found[1].outputs) <= limit:
            return found
    return None


def _attempt(narrow: Result, on_cpu: bool) -> tuple[Twin, Result] | None:
    plain, throughout = Twin("inputs", on_cpu), Twin("throughout", on_cpu)
    case = narrow.case
    if plain.is_same(case) and case.epsilon == torch.finfo(torch.float64).eps:
        return plain, narrow.but(case=plain.of(case))
    with _unless_it_raises():
        mode = Widening(case.subject.traits.draw_dtypes)
        run = throughout.of(case).forward(mode=mode)
        if mode.intervened:
            return throughout, run.backward()
        run.case = plain.of(case)  # The mode is slow, so it is used only where it is needed.
        with _unless_it_raises():
            return plain, run.backward()
        return throughout, throughout.of(case).evaluate()
    return None


@contextmanager
def _unless_it_raises() -> Iterator[None]:
    try:
        yield
    except Refused:
        pass
    except Broken as broken:
        if broken.symptom != "raises":
            raise
