"""Which directions to difference along at one point, and when a mismatch counts."""

import math
from dataclasses import replace

import torch

from gradwright.case.case import Case
from gradwright.case.tensors import reals
from gradwright.fault import Fault
from gradwright.oracle import locate
from gradwright.oracle.compare import ROUNDINGS
from gradwright.oracle.differences import FINEST, Direction, Point, Step
from gradwright.oracle.excuses import excuses
from gradwright.oracle.ladder import Climb, climb, steps_for
from gradwright.oracle.noise import own_noise

_NOISE = 1e-11  # what float64 leaves of a gradient that cancels to zero
SHARP = 1e-3  # a relative mismatch this small is worth no further steps
# A random direction sees an error only through its projection. Each is the factor that makes a miss rarer than
# 1 in 20 with that many directions.
_MARGIN_OF_ONE, _MARGIN_OF_THREE = 20.0, 2.7


class Wrong(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Search:
    """Differences at one point. A confirmed fault ends it with `Wrong`."""

    def __init__(
        self, point: Point, users: Case, memory: dict[int, tuple[Step, float]], tolerance: tuple[float, float]
    ) -> None:
        self._tolerance = tolerance
        self.point, self.users = point, users
        self.is_clouded = False  # whether a mismatch was excused
        self._memory = memory  # the best step for each order, and its sharpness

    def glance(self, group: list[int]) -> float:
        """One direction, from the step that has suited this function so far."""
        step, sharpness = self._memory.get(self.users.order, (None, 0.0))
        outcome = self._climb(self.point.direction(group), step, max(SHARP, 4 * sharpness), limit=3 if step else None)
        return outcome.sharpness * _MARGIN_OF_ONE

    def resolve(self, group: list[int]) -> float:
        """The resolution for the input that is hardest to see. Those that others drown get their own directions."""
        resolutions = dict.fromkeys(group, math.inf)
        overall = 0.0
        groups = [group]
        for group in groups:
            outcome = self._climb(self.point.direction(group), None, SHARP)
            if (best := outcome.best) is None or math.isinf(outcome.sharpness):
                groups += [[index] for index in group] if 1 < len(group) <= 4 else []
                continue
            overall = overall or best.size
            margin = _MARGIN_OF_ONE
            if outcome.sharpness > 10 * FINEST and best.size > best.threshold / 100:
                margin = _MARGIN_OF_THREE
                for draw in (1, 2):
                    self._climb(self.point.direction(group, draw), best.step, math.inf)
            coarse = []
            for index, share in best.shares.items():
                own = best.threshold / share if share else math.inf
                # What cannot be told from zero is measured against the whole gradient.
                seen = own if own < 1 else min(outcome.sharpness, best.threshold / (overall or math.inf) or math.inf)
                resolutions[index] = min(resolutions[index], seen * margin)
                if own > SHARP:
                    coarse.append(index)
            if 0 < len(coarse) < len(group) and len(groups) < 4:
                groups.append(coarse)
            elif 1 < len(coarse) <= 4:
                groups += [[index] for index in coarse]

        if faint := [index for index, resolution in resolutions.items() if resolution > 0.01]:
            for group in [[index] for index in faint] if len(faint) <= 4 else [faint]:
                aligned = self._climb(self._aligned(group), None, SHARP).sharpness * _MARGIN_OF_THREE
                resolutions.update({index: min(resolutions[index], aligned) for index in group})
        return max(resolutions.values())

    def _aligned(self, group: list[int]) -> Direction:
        """Along the gradient's own signs the terms add up, which lifts a loss above its rounding."""
        gradients = self.point.claim.gradients
        return {i: row.copysign_(reals(gradients[i], torch.float32)) for i, row in self.point.direction(group).items()}

    def _climb(self, direction: Direction, first: Step | None, enough: float, limit: int | None = None) -> Climb:
        steps = steps_for(self.point, first)
        outcome = climb(self.point, direction, steps[:limit], enough)
        if outcome.suspect and limit:
            outcome = climb(self.point, direction, steps, enough)
        if outcome.suspect:
            fault = locate.investigate(self.point, direction, outcome.suspect)
            if fault and self._is_real(fault):
                raise Wrong(fault)
            self.is_clouded = True
            suspect = outcome.suspect
            if outcome.best is None and not suspect.measured and self.point.is_wide and suspect.size < _NOISE:
                outcome = Climb(replace(suspect, threshold=suspect.size), None, FINEST)
            if (
                outcome.best is None
                and suspect.mismatch <= max(self._tolerance[1], error_floor(self.users)) * suspect.size
            ):
                outcome = Climb(
                    replace(suspect, threshold=suspect.mismatch),
                    None,
                    suspect.mismatch / suspect.size / _MARGIN_OF_THREE,
                )
        if outcome.best and outcome.best.size and outcome.sharpness < 0.1:
            self._memory.setdefault(self.users.order, (outcome.best.step, outcome.sharpness))
        return outcome

    def _is_real(self, fault: Fault) -> bool:
        assert fault.found is not None and fault.expected is not None and fault.operand is not None
        if (
            fault.element is None and self.users.variation
        ):  # The search picked this part, so chance alone may explain it.
            return False
        absolute, relative = self._tolerance
        if locate.is_negligible(fault, max(relative, error_floor(self.users)), absolute):
            return False
        if fault.expected == 0 and locate.is_saturated(self.point, fault):
            return False
        if not self._is_rounding(fault) and locate.holds_nearby(self.point, fault):
            return True
        is_ours = bool(self.users.variation) or self.users.order > 1
        return locate.is_isolated(self.point, fault) and not (is_ours and excuses(self.users) & {"kink", "branch"})

    def _is_rounding(self, fault: Fault) -> bool:
        """A gradient that is wrong at one point alone moves with a rounding error too, so this cannot acquit it."""
        assert fault.found is not None and fault.expected is not None and fault.operand is not None
        noise = None if fault.element is None else own_noise(self.point.movable_case).get(("gradient", fault.operand))
        return noise is not None and abs(fault.found - fault.expected) <= 2 * ROUNDINGS * noise[fault.element].item()


def error_floor(case: Case) -> float:
    """A relative error that the user's dtype could not show is no fault."""
    return max(case.epsilon / 2, 1e-5 if case.epsilon > torch.finfo(torch.float64).eps else FINEST)
