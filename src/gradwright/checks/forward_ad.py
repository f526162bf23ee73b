"""Do the `jvp` and `vmap` rules, where offered, agree with backward?"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradwright import _torch
from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.case.tensors import from_reals, norm, reals
from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.oracle.compare import ROUNDINGS, rounding_unit
from gradwright.oracle.contrast import Contrast, relative_error
from gradwright.oracle.differences import Direction, Point
from gradwright.oracle.locate import narrow_down
from gradwright.oracle.noise import nudged, own_noise

_JVP = "The jvp rule and backward disagree. The rule must add up the terms of all its tangents."
_VMAP = "The vmap rule gives another result than a loop. Check how it moves and broadcasts the batch dimension."


def check(exam: Exam) -> Iterator[Fault]:
    if fault := exam.attempt(lambda: jvp_fault(exam, exam.small)):
        yield fault
    reason = exam.refusal
    yield from vmap_faults(exam)
    if reason:
        exam.note = exam.refusal = f"jvp is not offered: {reason}"


def jvp_fault(exam: Exam, case: Case) -> Fault | None:
    narrow = case.but(exact=True).evaluate()
    if not any(c and c.value.numel() for c in narrow.case.cotangents or ()):
        raise Refused("no output takes a gradient")
    twin = exam.oracle.twin(case)
    claim = (twin and twin.evaluate(narrow)) or narrow
    point = Point(claim)
    direction = point.direction([index for index in case.variables if index not in case.subject.pinned])
    if not direction:
        raise Refused("the function reaches its inputs through a closure")
    if _Duel(claim).strength(direction) <= 1:
        return None
    # At a kink the two modes may take different slopes, and both be right.
    claim = nudged(claim.case, 0).evaluate()
    duel = _Duel(claim)
    if duel.strength(direction) <= 1:
        return None
    index, row = next(iter(narrow_down(direction, duel.strength).items()))
    element = int(row.abs().argmax())
    found, expected, allowed = duel.sides(point.along(index, element))
    noise = own_noise(claim.case).get(("gradient", index))
    if abs(found - expected) <= allowed + (2 * ROUNDINGS * noise[element].item() if noise is not None else 0):
        return None
    fault = Fault("differs", claim.case.varied("in forward mode"), index, like=claim.gradients[index], element=element)
    return fault.but(found=found, expected=expected, error=relative_error(found, expected), cause=_JVP, recipe="jvp")


class _Duel:
    """<u, jvp(v)> against <backward(u), v>."""

    def __init__(self, claim: Result) -> None:
        self.claim, self.case = claim, claim.case.varied("in forward mode")
        self._point = Point(claim)

    def strength(self, direction: Direction) -> float:
        forward, backward, allowed = self.sides(direction)
        return abs(forward - backward) / allowed if allowed and math.isfinite(forward - backward) else 0.0

    def sides(self, direction: Direction) -> tuple[float, float, float]:
        found = tangents(self.case, direction)
        cotangents = self.case.cotangents or ()
        ahead = torch.cat([reals(c.value) * reals(found[i]) for i, c in enumerate(cotangents) if c is not None])
        back = torch.cat([reals(self.claim.gradients[i]).where(row != 0, 0) * row for i, row in direction.items()])
        unit = rounding_unit(0 if self.case.wide else self.case.epsilon)
        # Where the derivative is truly zero, both sides are rounding errors of terms as large as the outputs.
        floor = self._point.epsilon * self._point.output_size
        return ahead.sum().item(), back.sum().item(), 2 * ROUNDINGS * (unit * (norm(ahead) + norm(back)) + floor)


def tangents(case: Case, direction: Direction) -> list[Tensor]:
    subject = case.subject

    def call(tensors: list[Tensor]) -> list[Tensor]:
        for index, row in direction.items():
            tangent = from_reals(row, tensors[index]).to(tensors[index].dtype, copy=True)
            tensors[index] = _torch.make_dual(tensors[index], tangent, level)
        return subject.call(tensors)

    with forward_ad.dual_level() as level:
        outputs = case.forward(call=call).outputs
        found = [forward_ad.unpack_dual(output).tangent for output in outputs]
    if all(tangent is None for tangent in found):
        if subject.traits.has_custom_operator:
            raise Refused("a custom operator drops its tangents")
        return [torch.zeros_like(output) for output in outputs]
    return [torch.zeros_like(y) if tangent is None else tangent.detach() for y, tangent in zip(outputs, found)]


def vmap_faults(exam: Exam) -> Iterator[Fault]:
    expected = exam.small_result
    point = expected.case
    functions = _torch.custom_functions(point.forward().outputs)
    # Without a rule of its own, a custom function would be handed a batched tensor that its kernel cannot read.
    has_rules = all(f.generate_vmap_rule or f.vmap is not torch.autograd.Function.vmap for f in functions)
    batched = [i for i in point.variables if point.operands[i].role == "argument" and point.operands[i].is_free]
    if not has_rules or not batched or point.subject.pinned or point.subject.traits.is_random:
        return
    plans = [dict.fromkeys(batched, 0)]
    if functions or point.subject.traits.has_custom_operator:
        plans += [{index: -1} for index in batched[:3]]

    def test(dims: dict[int, int]) -> Fault | None:
        try:
            fault = exam.contrast(Contrast(lambda case: _batched(case, dims), outputs=True), point, expected)
        except Broken as broken:
            if broken.symptom == "raises":
                raise Refused(str(broken)) from broken
            raise
        return fault and fault.but(recipe="vmap", cause=_VMAP, batch_dims=dims)

    yield from exam.each(plans, test, cost=30)


def _batched(case: Case, dims: dict[int, int]) -> Result:
    """The case as the second of two in a batch. The first holds its values halved."""

    def call(tensors: list[Tensor]) -> list[Tensor]:
        stacked = [torch.stack([t.detach() / 2, t], dims[i]) if i in dims else t for i, t in enumerate(tensors)]
        in_dims = tuple(dims.get(index) for index in range(len(tensors)))
        return [output[1] for output in torch.vmap(lambda *lanes: case.subject.call(lanes), in_dims)(*stacked)]

    return case.varied("under vmap").forward(call=call).backward()
