"""Is it right when integer inputs repeat?"""

from collections.abc import Iterator

from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.variations.values import index_variations


def check(exam: Exam) -> Iterator[Fault]:
    variations = list(index_variations(exam.small))
    if not variations:
        raise Skip("no argument holds indices")
    for fault in exam.each(variations, exam.judge, cost=20):
        cause = "Backward overwrites where an index repeats. Accumulate, as index_add_ or an atomic add does."
        yield fault.but(cause=cause) if fault.symptom == "wrong" else fault
