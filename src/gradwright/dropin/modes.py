"""The tests that PyTorch's `gradcheck` offers by flag, and that `check` has no use for."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradwright import _torch
from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.case.draws import Draws
from gradwright.case.operand import Operand
from gradwright.case.tensors import is_inexact, reals
from gradwright.checks.forward_ad import tangents
from gradwright.errors import describe
from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.oracle.compare import compare, rounding_unit
from gradwright.oracle.contrast import Contrast
from gradwright.oracle.differences import Point
from gradwright.oracle.ladder import steps_for
from gradwright.oracle.noise import nudged


def undefined_fault(case: Case) -> Fault | None:
    """An undefined grad_output means zero, for all outputs at once and for each alone."""
    zeros = tuple(c and c.but(value=torch.zeros_like(c.value)) for c in case.cotangents or ())
    case = case.varied("an undefined grad_output").but(cotangents=zeros)
    used = [index for index, cotangent in enumerate(zeros) if cotangent is not None]
    for chosen in [used] + [[index] for index in used] * (len(used) > 1):
        run = case.forward()
        run.outputs = [
            _torch.undefined_grad(y) if i in chosen and y.requires_grad else y for i, y in enumerate(run.outputs)
        ]
        try:
            gradients = run.backward().gradients
        except Broken as broken:
            return Fault.of(broken).but(cause="Backward must take None for the grad_output of an unused output.")
        for index, gradient in gradients.items():
            if gradient.count_nonzero():
                element = int(reals(gradient).abs().nan_to_num(1).argmax())
                fault = Fault("differs", case, index, like=gradient, element=element, expected=0.0)
                cause = "Backward returns a gradient though grad_output is undefined or zero. Multiply by it."
                return fault.but(found=reals(gradient)[element].item(), cause=cause)
    return None


def batched_fault(exam: Exam) -> Fault | None:
    """`is_grads_batched=True` against a plain backward."""

    def batched(case: Case) -> Result:
        case = case.varied("a batch of grad_outputs")
        run = case.forward()
        grads = {i: g for i, g in run.grad_outputs(run.cotangents()).items() if run.outputs[i].requires_grad}
        if not grads:
            return run.backward()
        inputs = [run.leaves[index] for index in case.variables]
        stacked = [torch.stack([-grad / 2, grad]) for grad in grads.values()]
        try:
            found = torch.autograd.grad(
                [run.outputs[i] for i in grads], inputs, stacked, allow_unused=True, is_grads_batched=True
            )
        except RuntimeError as error:
            raise Broken(case, "raises", describe(error)) from error
        return Result(case, run.outputs, {i: g[1] for i, g in zip(case.variables, found) if g is not None})

    cause = "Backward does not work under vmap. Avoid data-dependent control flow and in-place writes in it."
    fault = exam.attempt(lambda: exam.contrast(Contrast(batched), exam.result.case, exam.result))
    return fault and fault.but(cause=cause)


def tangent_fault(case: Case) -> Fault | None:
    """Forward mode against differences, for a function that need have no backward."""
    for point_case in (case, nudged(case, 0)):
        outputs = [output.detach() for output in point_case.forward().outputs]
        weights = tuple(Operand("", torch.ones_like(y), role="grad_output") if is_inexact(y) else None for y in outputs)
        if not any(weight and weight.value.numel() for weight in weights):
            return None
        zeros = {index: torch.zeros_like(case.operands[index].value) for index in case.variables}
        point = Point(Result(point_case.but(cotangents=weights), outputs, zeros))
        direction = point.direction(case.variables)
        for step in steps_for(point)[:4]:
            try:
                moves, slope, doubt = point.output_slopes(direction, step)
            except Refused:
                continue
            found = tangents(point_case, {index: row.double() * scale for index, (row, scale) in moves.items()})
            row = torch.cat([reals(tangent) for tangent in found if is_inexact(tangent)])
            sharp = doubt < 1e-2 * (slope.abs() + slope.nan_to_num(0, 0, 0).abs().mean()) + 1e-12
            if 2 * sharp.sum() >= len(sharp) and not compare(row[sharp], slope[sharp], 1e-5, doubt[sharp]):
                return None
    return Fault("wrong", case.varied("in forward mode"), cause="The jvp rule is not the derivative of forward.")


def batched_tangent_fault(case: Case) -> Fault | None:
    """Forward mode under vmap against a loop."""
    case = case.varied("a batch of tangents")
    draws = Draws(case.seed, "tangents")
    for index in case.variables:

        def jvp(tangent: Tensor, index: int = index) -> tuple[Tensor, ...]:
            with forward_ad.dual_level():
                tensors = [operand.fresh() for operand in case.operands]
                tensors[index] = forward_ad.make_dual(tensors[index], tangent)
                pairs = map(forward_ad.unpack_dual, case.subject.call(tensors))
                return tuple(torch.zeros_like(y) if dy is None else dy for y, dy in pairs)

        batch = torch.stack([draws.like(case.operands[index].value) for _ in range(2)])
        try:
            found = _torch.legacy_vmap(jvp)(batch)
        except RuntimeError as error:
            return Fault("raises", case, message=describe(error), cause="The jvp rule does not work under vmap.")
        if any(compare(a[1], b, rounding_unit(case.epsilon)) for a, b in zip(found, jvp(batch[1]))):
            return Fault("wrong", case, cause="The jvp rule gives another result under vmap than in a loop.")
    return None
