"""Is it right with dimensions of 1, odd, unequal, and just past a block boundary?"""

from collections.abc import Iterator

from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.variations.sizes import free_sizes, size_variations


def check(exam: Exam) -> Iterator[Fault]:
    if not free_sizes(exam.small):
        raise Skip("no argument has a dimension to vary")
    if exam.small is not exam.example:
        yield from exam.each([exam.small], exam.judge)
    yield from exam.each(size_variations(exam.small), lambda ways: exam.resized(ways, exam.judge), cost=20)
