"""Are derivatives up to `order` right, where they are offered?"""

from collections.abc import Iterator
from itertools import chain, islice

from gradwright import _torch
from gradwright.case.case import Broken, Case, Refused
from gradwright.case.tensors import all_finite
from gradwright.checks.layout import layout_faults
from gradwright.exam import Exam, Skip, is_not_offered
from gradwright.fault import Fault
from gradwright.variations import layouts, sizes, values
from gradwright.variations.parameters import thinned

_LARGEST_PARAMETER = 1 << 20  # in a large model, since the gradients become outputs to difference
_CAUSE = (
    "Backward leaves the graph, so its own derivative is silently wrong. Write it in differentiable operators on the "
    "saved inputs, or decorate it with @torch.autograd.function.once_differentiable so that a second order raises."
)


def check(exam: Exam) -> Iterator[Fault]:
    if exam.settings.order < 2:
        raise Skip("order=1")
    small = thinned(exam.small, _LARGEST_PARAMETER)
    if not small.variables:
        raise Skip(f"it leaves out parameters of more than {_LARGEST_PARAMETER:,} elements")
    for order in range(2, exam.settings.order + 1):
        try:
            case = raised(small, order)
            _require_offered(case)
        except (Refused, Skip) as reason:
            exam.note = f"order {order} is not offered: {reason}"
            if order == 2:
                raise Skip(exam.note) from reason
            return
        faults = list(_faults(exam, small, case))
        for fault in faults:
            yield (
                fault.but(cause=_CAUSE)
                if exam.example.subject.traits.has_custom_function and fault.symptom == "wrong"
                else fault
            )
        if faults:  # Higher orders would inherit the fault.
            return


def raised(case: Case, order: int) -> Case:
    while case.order < order:
        case = case.next_order()
    return case


def _require_offered(case: Case) -> None:
    """Raises `Skip` where asking for this order fails loudly."""
    run = case.forward()
    # `autograd.grad` passes over the node that `once_differentiable` leaves, and says nothing.
    if any(node.name().endswith("::Error") for node in _torch.graph_nodes(run.outputs)):
        raise Skip("backward is marked once_differentiable")
    try:
        run.backward()
    except Broken as broken:
        if is_not_offered(broken) or (case.subject.traits.has_custom_function and broken.symptom == "raises"):
            raise Skip(str(broken)) from broken


def _faults(exam: Exam, small: Case, case: Case) -> Iterator[Fault]:
    if fault := exam.attempt(lambda: exam.judge(case)):
        yield fault
        return

    def judge(variation: Case) -> Fault | None:
        if not all(map(all_finite, variation.forward().outputs)):
            raise Refused("the function is not finite there")
        return exam.judge(raised(variation, case.order))

    at_values = exam.each(chain(values.off_constants(small), islice(values.with_zeros(small), 3)), judge, cost=30)
    yield from (fault for fault in at_values if fault.symptom != "raises")  # There it is not offered, and says so.
    yield from exam.each(islice(values.index_variations(small), 1), judge, cost=30)
    ways = islice(sizes.size_variations(small), min(3, len(sizes.free_sizes(small))))
    yield from exam.each(ways, lambda way: exam.resized(way, judge), cost=30)
    yield from layout_faults(exam, case, layouts.MAIN_KINDS, cost=30)
