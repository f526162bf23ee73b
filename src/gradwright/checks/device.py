"""Do outputs, gradients and NaNs match the CPU's?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.case.undefined import FreshMemory
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast
from gradwright.variations import sizes, values


def on_cpu(case: Case) -> Result:
    try:
        return case.mapped(Tensor.cpu).evaluate()
    except Broken as broken:  # That is the CPU's fault, and leaves nothing to compare with.
        raise Refused(str(broken)) from broken


def _on_plain_cpu(case: Case) -> Result:
    """Under a mode, some derivatives also take the form that they have on a device written in Python."""
    with FreshMemory(0), sdpa_kernel(SDPBackend.MATH):
        return on_cpu(case)


def _on_dirty_cpu(case: Case) -> Result:
    with FreshMemory(1):
        return on_cpu(case)


def check(exam: Exam) -> Iterator[Fault]:
    example = exam.example
    if not example.devices:
        raise Skip("the example is on the CPU")
    if example.subject.traits.draw_dtypes:
        raise Skip("each device draws other random numbers")
    try:
        on_cpu(example)
    except Refused as refusal:
        raise Skip(f"it does not run on the CPU ({refusal})") from refusal

    def test(case: Case) -> Fault | None:
        found = case.evaluate()
        contrast = Contrast(Case.evaluate, on_cpu, outputs=True, nonfinite="either")
        fault = exam.contrast(contrast, found.case, found=found)
        others = (replace(contrast, trial=way, control=_on_plain_cpu) for way in (on_cpu, _on_dirty_cpu))
        if fault and any(exam.contrast(other, found.case) for other in others):
            raise Refused("the CPU's own result depends on fresh memory, or on which of its kernels runs")
        return fault

    def forward_only(case: Case) -> Fault | None:
        """No convention says what the gradient of a NaN is."""
        constants = {index: case.operands[index].but(requires_grad=False) for index in case.variables}
        return test(case.varied("", constants))

    yield from exam.each([example], test)
    if not exam.settings.vary:
        return
    small = exam.small
    edges = chain(values.constants_zeroed(small), values.value_variations(small), values.index_variations(small))
    yield from exam.each(edges, test, cost=10)
    yield from exam.each(values.extremes(small), forward_only, cost=10)
    resized = chain(sizes.empty_variations(small), sizes.size_variations(small))
    yield from exam.each(resized, lambda ways: exam.resized(ways, test), cost=10)
