"""Does it match the reference function that the user gave?"""

from collections.abc import Iterator

from gradwright.exam import Exam, Skip
from gradwright.fault import Fault


def check(exam: Exam) -> Iterator[Fault]:
    if exam.settings.reference is None:
        raise Skip("pass reference= to run it")
    if fault := exam.attempt(lambda: exam.judgement.fault or _outputs_fault(exam)):
        yield fault


def _outputs_fault(exam: Exam) -> Fault | None:
    """The reference of a surrogate gradient is the smooth function that it imitates, whose outputs may differ."""
    fault = exam.against_reference(exam.result, outputs=True)
    is_surrogate = fault is not None and exam.oracle.judge(exam.oracle.result).fault is not None
    return None if is_surrogate else fault
