"""From a mismatch along a random direction to one wrong element, or to an acquittal."""

import math
from collections.abc import Callable

import torch

from gradwright.case.case import Refused
from gradwright.case.tensors import epsilon, magnitude, norm, reals
from gradwright.fault import Fault, Sample, Sampler, as_matrix
from gradwright.oracle.contrast import relative_error
from gradwright.oracle.differences import FINEST, Direction, Point, Step, Trial
from gradwright.oracle.ladder import climb, steps_for
from gradwright.oracle.noise import nudged


def narrow_down(direction: Direction, strength: Callable[[Direction], float]) -> Direction:
    """Halve the support of a direction, and return the smallest part that clearly shows the mismatch."""
    whole, shown = strength(direction), direction
    while (halves := _halves(direction)) is not None:
        first = strength(halves[0])
        second = 0.0 if first > max(1, whole / 2) else strength(halves[1])
        direction, whole = (halves[0], first) if first >= second else (halves[1], second)
        if whole > 2:  # It may dip below and come back, as the elements that drown it drop out.
            shown = direction
    return shown


def _halves(direction: Direction) -> tuple[Direction, Direction] | None:
    if len(direction) > 1:
        items = list(direction.items())
        return dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
    ((index, row),) = direction.items()
    support = row.nonzero()
    if len(support) < 2:
        return None
    middle = int(support[len(support) // 2])
    first, second = row.clone(), row.clone()
    first[middle:] = 0
    second[:middle] = 0
    return {index: first}, {index: second}


def investigate(point: Point, direction: Direction, suspect: Trial) -> Fault | None:
    plain = suspect.is_clean and suspect.threshold < 4 * FINEST * suspect.size

    def strength(part: Direction) -> float:
        try:
            return point.probe(part, suspect.step, plain).strength
        except Refused:
            return 0.0

    direction = narrow_down(direction, strength)
    if len(direction) > 1:
        return None
    ((index, row),) = direction.items()
    single = int(row.count_nonzero()) == 1
    if single:
        row = direction[index] = (row != 0).float()
    steps = steps_for(point, suspect.step)
    trial = climb(point, direction, steps, 0).suspect
    if trial is None or trial.strength < 1.5:
        return None

    like = point.claim.gradients[index]
    fault = Fault("wrong", point.case, index, like=like, recipe="difference", step=trial.step.size * trial.scale)
    fault.sampler = _sampler(point, index, trial.step, plain and trial.step == suspect.step)
    fault.found, fault.expected = trial.claimed / trial.scale, trial.measured / trial.scale
    if single:
        fault.element = int(row.argmax())
        # The trial's step may be rounded or relative, and its grad_output masked. Speak of the whole element.
        moved, _ = point.move(index, row, trial.step)
        length = moved[fault.element].item()
        claimed = reals(like)[fault.element].item()
        fault.found, fault.expected = claimed, claimed + (fault.expected - fault.found) / length
        fault.step *= length
    else:
        fault.direction = row
    fault.error = relative_error(fault.found, fault.expected)
    return fault


def holds_nearby(point: Point, fault: Fault) -> bool:
    """Whether the mismatch is also at the points around, where no tie or kink can be the reason."""
    assert fault.operand is not None
    if fault.direction is None:
        assert fault.element is not None
        direction = point.along(fault.operand, fault.element)
    else:
        direction = {fault.operand: fault.direction}
    for attempt in range(2):
        try:
            near = Point(nudged(point.case, attempt, 1e-3 if point.is_wide else None).evaluate())
        except Refused:
            return False
        if climb(near, direction, steps_for(near), 1e-3).suspect is None:
            return False
    return True


def is_isolated(point: Point, fault: Fault) -> bool:
    """Whether backward is wrong at this very point, though the gradients all around agree on the right value.

    At a tie or a kink they do not agree, and any of them is right.
    """
    if fault.element is None or fault.operand is None or point.epsilon > torch.finfo(torch.float32).eps:
        return False
    assert fault.found is not None and fault.expected is not None
    alone = point.along(fault.operand, fault.element)
    try:  # If an output jumps at this very point, there is no derivative to get wrong.
        if all(point.smooth_slope(alone, step) is None for step in steps_for(point)[:3]):
            return False
    except Refused:
        return False
    allowed = 0.1 * abs(fault.found - fault.expected)
    start = point.movable_case
    first = None
    for attempt in range(6):
        try:
            near = nudged(start, attempt, 1e-6 if point.is_wide else 1e-4, both_ways=True)
            gradient = reals(near.evaluate().gradients[fault.operand])
        except Refused:
            return False
        first = gradient if first is None else first
        if (
            not max((gradient - first).abs().max().item(), abs(gradient[fault.element].item() - fault.expected))
            <= allowed
        ):
            return False
    return True


def is_negligible(fault: Fault, floor: float, absolute: float) -> bool:
    assert fault.found is not None and fault.expected is not None and fault.like is not None
    gradient = reals(fault.like).nan_to_num(0, 0, 0)
    typical = norm(gradient) / math.sqrt(len(gradient))
    allowed = absolute + floor * max(abs(fault.found), abs(fault.expected)) + FINEST * typical
    return abs(fault.found - fault.expected) <= allowed


def is_saturated(point: Point, fault: Fault) -> bool:
    """Whether the claimed slope is too small to move a sum such as 1 + erf(x), even at the largest step."""
    assert fault.found is not None and fault.operand is not None
    scale = magnitude(point.case.operands[fault.operand].value)
    weight = max(magnitude(cotangent.value) for cotangent in point.case.cotangents or () if cotangent is not None)
    # At values of ours, a float32 inside a kernel that we cannot see into may be what saturates.
    unit = max(point.epsilon, epsilon(torch.float32)) if point.case.changes else point.epsilon
    return abs(fault.found) * 0.01 * scale <= 8 * unit * max(1, scale) * weight and unit < 1e-6


def _sampler(point: Point, index: int, step: Step, plain: bool) -> Sampler:
    def sample(rows: slice, columns: slice) -> Sample:
        like = point.claim.gradients[index]
        whole = as_matrix(point.direction([index])[index], like)
        part = torch.zeros_like(whole)
        part[rows, columns] = whole[rows, columns]
        try:
            trial = point.probe({index: part.view(-1)}, step, plain)
        except Refused:
            return Sample(0, 0, False)
        return Sample(trial.claimed / trial.scale, trial.measured / trial.scale, not trial.agrees)

    return Sampler(sample, max(1, min(128, 20_000_000 // point.case.size)))
