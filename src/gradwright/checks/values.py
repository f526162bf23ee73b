"""Is it right at other values: parameters off their ones and zeros, other signs and scales, exact zeros?"""

from collections.abc import Iterator

from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.variations.values import value_variations


def check(exam: Exam) -> Iterator[Fault]:
    yield from exam.each(value_variations(exam.small), exam.judge, cost=20)
