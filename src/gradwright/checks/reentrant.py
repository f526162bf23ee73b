"""Does a second backward with `retain_graph=True` give the same?"""

from collections.abc import Iterator

from gradwright.case.case import Broken, Case, Result
from gradwright.exam import Exam, Skip, is_not_offered
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast

_CAUSE = "The first backward overwrites or frees something that forward saved. Work on a copy, and keep what was saved."


def check(exam: Exam) -> Iterator[Fault]:
    def twice(case: Case) -> Result:
        run = case.forward()
        try:
            run.backward(retain_graph=True)
        except Broken as broken:
            if is_not_offered(broken):
                raise Skip(f"it does not offer retain_graph ({broken})") from broken
            raise
        run.case = case.varied("a second backward")
        return run.backward()

    expected = exam.small_result
    if fault := exam.attempt(lambda: exam.contrast(Contrast(twice), expected.case, expected)):
        yield fault.but(recipe="twice", cause=_CAUSE)
