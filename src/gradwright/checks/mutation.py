"""Do inputs and grad_output survive, unless forward declares an in-place change?"""

from collections.abc import Iterator

from torch import Tensor

from gradwright.case.case import Case
from gradwright.case.operand import Operand
from gradwright.case.tensors import reals, same_values
from gradwright.exam import Exam
from gradwright.fault import Fault

_CAUSES = {
    "forward": "Forward overwrites {name} and autograd is not told. Write to a new tensor, or call ctx.mark_dirty.",
    "backward": "Backward overwrites {name}, which other code may still read. Write to a new tensor.",
}


def check(exam: Exam) -> Iterator[Fault]:
    yield from exam.each([exam.small], _overwritten)


def _overwritten(case: Case) -> Fault | None:
    run = case.forward()
    case = case.but(cotangents=run.cotangents())
    watched = [(o, run.tensors[i]) for i, o in enumerate(case.operands) if o.role != "buffer" and not o.written]
    if fault := _first_change(case, watched, "forward"):
        return fault
    assert case.cotangents is not None
    grad_outputs = run.grad_outputs(case.cotangents)
    run.backward(grad_outputs)
    watched += [(c, grad_outputs[i]) for i, c in enumerate(case.cotangents) if c is not None]
    return _first_change(case, watched, "backward")


def _first_change(case: Case, watched: list[tuple[Operand, Tensor]], phase: str) -> Fault | None:
    for operand, tensor in watched:
        after, before = operand.elements(tensor.detach()), operand.value
        if after.numel() > before.numel():  # It was resized too.
            after = after.flatten()[: before.numel()].view(before.shape)
        if after.shape == before.shape and not same_values(after, before):
            found, expected = reals(after), reals(before)
            element = int((found - expected).abs().nan_to_num(1).argmax())
            fault = Fault("overwrites", case, like=after, element=element, recipe="overwrites", victim=operand)
            cause = _CAUSES[phase].format(name=operand.name)
            return fault.but(found=found[element].item(), expected=expected[element].item(), cause=cause)
    return None
