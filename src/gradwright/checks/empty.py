"""Is it right with no elements?"""

import math
from collections.abc import Iterator
from typing import Any

from gradwright import _torch
from gradwright.case.case import Case
from gradwright.case.tensors import is_inexact
from gradwright.case.undefined import ALLOCATORS
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.variations.sizes import empty_variations, free_sizes

_UNWRITTEN = "Backward returns memory that it never wrote. The sum of nothing is 0, so start from zeros."


class _Poison(_torch.OperatorMode):
    """Fresh memory is often zero, which is the right answer here by luck. This makes it NaN."""

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        return result.fill_(math.nan) if _torch.operator_name(op) in ALLOCATORS and is_inexact(result) else result


def check(exam: Exam) -> Iterator[Fault]:
    if not free_sizes(exam.small):
        raise Skip("no argument has a dimension to empty")

    def test(case: Case) -> Fault | None:
        result = case.but(exact=exam.settings.reference is None).forward().backward(mode=_Poison())
        fault = exam.judge_result(result)
        if fault and fault.symptom == "nonfinite" and not exam.nonfinite(result.case.evaluate()):
            return fault.but(cause=_UNWRITTEN, recipe="unwritten")
        return fault

    yield from exam.each(empty_variations(exam.small), lambda ways: exam.resized(ways, test), cost=20)
