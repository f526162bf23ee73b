"""A NaN or an infinite gradient is a fault where the function is finite and smooth."""

from contextlib import suppress

import torch

from gradwright.case.case import Refused, Result
from gradwright.case.draws import Draws
from gradwright.case.tensors import all_finite, is_inexact, norm, reals
from gradwright.fault import Fault
from gradwright.oracle.compare import Gap, relative_distance
from gradwright.oracle.contrast import FindTwin
from gradwright.oracle.differences import Point
from gradwright.oracle.ladder import steps_for


def nonfinite_fault(result: Result, find_twin: FindTwin) -> Fault | None:
    case = result.case
    suspects = [index for index, gradient in result.gradients.items() if not all_finite(gradient)]
    if not suspects or not all(map(all_finite, result.outputs)) or any(o.value.isnan().any() for o in case.operands):
        return None
    bad = {i: ~reals(result.gradients[i]).isfinite() & reals(case.operands[i].value).isfinite() for i in suspects}
    bad = {index: elements for index, elements in bad.items() if elements.any()}
    if not bad:
        return None
    if case.changes and not any(y.numel() for y in result.outputs):  # Nothing would show that we left its domain.
        return None
    # A scale of ours that leaves forward itself close to overflowing says nothing of backward.
    if case.variation and any(
        is_inexact(y) and norm(reals(y)) ** 2 > torch.finfo(y.dtype).max > 1e30 for y in result.outputs
    ):
        return None
    twin = find_twin(case)
    point = Point((twin and twin.evaluate(result)) or result)
    # Where forward has itself overflowed or underflowed on the way, float64 speaks of another function.
    if relative_distance(result.outputs, point.claim.outputs) > max(1e-3, 8 * case.epsilon):
        return None

    index = next(iter(bad))
    like, element = result.gradients[index], int(bad[index].byte().argmax())
    draws = Draws(case.seed, "nonfinite")
    # At a point of our own making, a singularity in any input is excuse enough.
    moving = {i: reals(case.operands[i].value).isfinite() for i in case.variables} if case.variation else bad
    together = {i: draws.row(len(elements)) * elements for i, elements in moving.items() if len(elements)}
    alone = point.along(index, element)
    for step in steps_for(point)[:3]:
        with suppress(Refused):
            if point.smooth_slope(together, step) is None or (slope := point.smooth_slope(alone, step)) is None:
                continue
            moved, scale = point.move(index, alone[index], step)
            scale *= moved[element].item()
            if not abs(slope) < scale * torch.finfo(like.dtype).max / 64:
                return None
            found = reals(like)
            fault = Fault("nonfinite", case, index, like=like, element=element, recipe="difference", control=point.case)
            sampler = Gap(found, torch.zeros_like(found), bad[index] * 2.0, False, 0).sampler(like)
            return fault.but(
                found=found[element].item(), expected=slope / scale, sampler=sampler, step=step.size * scale
            )
    return None
