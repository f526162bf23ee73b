"""Is it right when two forwards run before either backward, and under randomness?"""

from collections.abc import Iterator

from gradwright.case.case import Case, Refused, Result, Run
from gradwright.case.draws import seed_generators
from gradwright.case.tensors import is_inexact
from gradwright.errors import describe
from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast
from gradwright.oracle.noise import nudged

_SHARED = "A later forward overwrites what this one left for its backward. Keep it on ctx, not in a shared place."
_REDRAWS = "Backward draws random numbers of its own. Save forward's mask or seed on ctx, and use that."
_STALE = "modified by an inplace operation"


def check(exam: Exam) -> Iterator[Fault]:
    expected = exam.small_result
    point = expected.case
    tests = (Contrast(_after_other_draws, recipe="redrawn"), Contrast(_after_another_forward, recipe="interleaved"))
    for contrast, cause in zip(tests, (_REDRAWS, _SHARED)):
        fault = exam.attempt(lambda contrast=contrast: exam.contrast(contrast, point, expected))  # type: ignore[misc]
        # A module that changes its own buffers is stopped by autograd, loudly.
        if fault and _STALE not in fault.message:
            yield fault.but(recipe=contrast.recipe, cause=cause)
            return


def _after_another_forward(case: Case) -> Result:
    case = case.varied("another forward before backward")
    run = case.forward()
    _call_again(run)
    return run.backward()


def _call_again(run: Run) -> None:
    """At other arguments, with the same module state, as the next micro-batch would."""
    case = run.case
    tensors = list(run.tensors)
    moves_all = not any(o.requires_grad and o.role == "argument" for o in case.operands)
    for index, operand in enumerate(case.operands):
        if operand.role == "argument" and index not in case.subject.pinned:
            if is_inexact(operand.value) and (operand.requires_grad or moves_all):
                operand = nudged(case.but(operands=(operand,)), 0, 0.5).operands[0]
            fresh = operand.fresh().requires_grad_(operand.requires_grad)
            tensors[index] = fresh.clone() if operand.written else fresh
    try:
        case.subject.call(tensors)
    except Exception as error:
        raise Refused(describe(error)) from error


def _after_other_draws(case: Case) -> Result:
    case = case.varied("random numbers drawn between forward and backward")
    run = case.forward()
    seed_generators(case.seed ^ 1, case.devices, case.subject.traits.draws_on_host)
    return run.backward()
