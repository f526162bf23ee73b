"""Does each gradient fit its input? Autograd sums and casts what broadcasts, which is legal, and raises otherwise."""

import re
from collections.abc import Iterator

from gradwright.case.case import Broken
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault

_MISFIT = re.compile(r"invalid gradient|incorrect number of gradients|was not a Variable|expected Variable or None")


def check(exam: Exam) -> Iterator[Fault]:
    try:
        _ = exam.result
    except Broken as broken:
        if not _MISFIT.search(str(broken)):
            raise Skip("backward does not run") from broken
        cause = "Backward must return one gradient for each argument of forward, in that argument's shape, or None."
        yield Fault.of(broken).but(cause=cause)
    exam.judged += 1
