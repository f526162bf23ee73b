"""Is it right when integer inputs repeat?"""

from collections.abc import Iterator

from gradwright.case.case import Broken, Case, Refused
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.variations.structure import is_permutation
from gradwright.variations.values import index_variations


def check(exam: Exam) -> Iterator[Fault]:
    variations = list(index_variations(exam.small))
    if not variations:
        raise Skip("no argument holds indices")
    if any(is_permutation(operand.value) for operand in exam.small.operands) and _inverts(exam, variations):
        raise Skip("backward inverts a permutation, so its indices cannot repeat")
    for fault in exam.each(variations, exam.judge, cost=20):
        cause = "Backward overwrites where an index repeats. Accumulate, as index_add_ or an atomic add does."
        yield fault.but(cause=cause) if fault.symptom == "wrong" else fault


def _inverts(exam: Exam, variations: list[Case]) -> bool:
    """A backward that scatters leaves zeros where no index points, whether or not it accumulates. One that gathers
    through the inverse leaves none, and was never meant for anything but a permutation."""
    try:
        results = [exam.small_result, variations[-1].evaluate()]
    except (Refused, Broken):
        return False
    before, after = (sum(int(g.count_nonzero()) for g in result.gradients.values()) for result in results)
    return after >= before and exam.attempt(lambda: exam.judge(variations[-1])) is not None
