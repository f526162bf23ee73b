"""Is it right with no elements?"""

import math
from collections.abc import Iterator

from gradwright.case.case import Case
from gradwright.case.undefined import FreshMemory
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.variations.sizes import empty_variations, free_sizes

_UNWRITTEN = "Backward returns memory that it never wrote. The sum of nothing is 0, so start from zeros."


def check(exam: Exam) -> Iterator[Fault]:
    if not free_sizes(exam.small):
        raise Skip("no argument has a dimension to empty")

    def test(case: Case) -> Fault | None:
        # Fresh memory is often zero, which is the right answer here by luck.
        result = case.but(exact=exam.settings.reference is None).forward().backward(mode=FreshMemory(math.nan))
        fault = exam.judge_result(result)
        if fault and fault.symptom == "nonfinite" and not exam.nonfinite(result.case.evaluate()):
            return fault.but(cause=_UNWRITTEN, recipe="unwritten")
        return fault

    yield from exam.each(empty_variations(exam.small), lambda ways: exam.resized(ways, test), cost=20)
