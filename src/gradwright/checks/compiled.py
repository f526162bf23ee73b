"""Does `torch.compile` match eager?"""

import types
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from gradwright.case.case import Case, Result
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast
from gradwright.variations import layouts
from gradwright.variations.layouts import Arrangement


def check(exam: Exam) -> Iterator[Fault]:
    if not exam.settings.compile:
        raise Skip("pass compile=True to run it")
    eager = exam.result
    subject = eager.case.subject

    def test(arrangement: Arrangement) -> Fault | None:
        compiled = subject.but(function=_compiled(subject.function))

        def trial(case: Case) -> Result:
            return arrangement.trial(case).varied("compiled").but(subject=compiled).evaluate()

        contrast = Contrast(trial, lambda case: arrangement.trial(case).evaluate(), "compiled", outputs=True)
        return exam.contrast(contrast, eager.case)

    # Each arrangement is compiled anew, which takes seconds.
    together = (
        a for a in layouts.arrangements(eager.case, layouts.MAIN_KINDS) if len(a.layouts) > 1 or not a.layouts[0][0][0]
    )
    for fault in exam.each([Arrangement("", ()), *islice(together, 2)], test):
        yield fault.but(recipe="compiled")
        return


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo falls back to eager, silently, once one code object has been compiled a few times.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(fresh, dynamic=False, options={"fallback_random": True})
