"""On the example as given, is backward the derivative of forward?"""

from collections.abc import Iterator

from gradwright.exam import Exam
from gradwright.fault import Fault


def check(exam: Exam) -> Iterator[Fault]:
    if fault := exam.attempt(lambda: exam.judgement.fault or exam.nonfinite(exam.result)):
        yield fault
