"""Is it right when only some inputs need a gradient, or only some outputs are used?"""

from collections.abc import Iterator

import torch

from gradwright.case.case import Case, Result
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast

_MOST = 8
_NEEDS = (
    "Backward ties one gradient to another input's flag. Check each index into ctx.needs_input_grad, and pass every "
    "parameter to apply()."
)
_UNUSED = "Backward mishandles an unused output, whose grad_output is None under ctx.set_materialize_grads(False)."


def check(exam: Exam) -> Iterator[Fault]:
    expected = exam.small_result
    case = expected.case
    inputs = [index for index in case.variables if index not in case.subject.pinned]
    if len(inputs) < 2 and sum(cotangent is not None for cotangent in case.cotangents or ()) < 2:
        raise Skip("it has one input that takes a gradient, and one output")

    def without_inputs(frozen: frozenset[int]) -> Fault | None:
        wanted = [case.operands[index].name for index in case.variables if index not in frozen]
        label = f"a gradient for {wanted[0]} only"
        if len(wanted) > 1:
            label = f"no gradient for {case.operands[min(frozen)].name}"

        def trial(point: Case) -> Result:
            replaced = {index: point.operands[index].but(requires_grad=False) for index in frozen}
            return point.varied(label, replaced).but(cotangents=point.cotangents).evaluate()

        return exam.contrast(Contrast(trial), case, expected)

    yield from (fault.but(cause=_NEEDS) for fault in exam.each(_left_out(inputs), without_inputs, cost=10))
    yield from unused_output_faults(exam)


def unused_output_faults(exam: Exam) -> Iterator[Fault]:
    case = exam.small_result.case
    outputs = [index for index, cotangent in enumerate(case.cotangents or ()) if cotangent is not None]

    def without_outputs(unused: frozenset[int]) -> Fault | None:
        label = f"{'outputs' if len(unused) > 1 else 'output'} {', '.join(map(str, sorted(unused)))} unused"

        def trial(point: Case) -> Result:
            kept = tuple(None if i in unused else c for i, c in enumerate(point.cotangents or ()))
            return point.varied(label).but(cotangents=kept).evaluate()

        def control(point: Case) -> Result:
            pairs = enumerate(point.cotangents or ())
            zeroed = tuple(c.but(value=torch.zeros_like(c.value)) if c and i in unused else c for i, c in pairs)
            return point.but(cotangents=zeroed).evaluate()

        return exam.contrast(Contrast(trial, control), case)

    yield from (fault.but(cause=_UNUSED) for fault in exam.each(_left_out(outputs), without_outputs, cost=10))


def _left_out(indices: list[int]) -> list[frozenset[int]]:
    """Each alone, and all but each."""
    chosen = indices[:_MOST] if len(indices) > 1 else []
    return list(dict.fromkeys(s for i in chosen for s in (frozenset([i]), frozenset(indices) - {i})))
