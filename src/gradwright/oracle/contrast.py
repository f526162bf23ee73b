"""Run one point in two ways that should agree, and confirm a disagreement before calling it a fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gradwright.case.case import Case, Refused, Result
from gradwright.case.tensors import is_inexact, magnitude
from gradwright.fault import Fault, Symptom
from gradwright.oracle.compare import Gap, compare, relative_distance, rounding_unit
from gradwright.oracle.noise import Key, entries, nudged, rounding_noise
from gradwright.oracle.twin import Twin

Way = Callable[[Case], Result]
FindTwin = Callable[[Case], Twin | None]


@dataclass(frozen=True)
class Contrast:
    trial: Way
    control: Way = Case.evaluate
    recipe: str = "pair"
    symptom: Symptom = "differs"
    outputs: bool = False  # whether the outputs must agree too
    indices: bool = True  # whether that goes for integer ones, which ties leave open
    nonfinite: str = "found"  # see `compare`
    forward_error: bool = False  # whether backward may be as far off as forward is
    slack: float = 1.0
    terms: Result | None = None  # gradients as large as the terms are, where those cancel in the ones compared
    factor: float = 1.0  # by which `control` has scaled its gradients

    def judge(
        self, point: Case, twin: FindTwin, expected: Result | None = None, found: Result | None = None
    ) -> Fault | None:
        """`point` has its grad_outputs. Results that are already known may be passed in."""
        expected = expected or self.control(point)
        found = found or self.trial(point)
        # A dtype is compared only where both ways were given the same ones.
        typed = found.case.wide == expected.case.wide and found.case.subject is expected.case.subject
        shapes = [
            [(tuple(y.shape), y.dtype) if typed else tuple(y.shape) for y in r.outputs] for r in (found, expected)
        ]
        if self.outputs and shapes[0] != shapes[1]:
            cause = f"The outputs are {shapes[0]}, and should be {shapes[1]}."
            return Fault(self.symptom, found.case, cause=cause, recipe=self.recipe, control=expected.case)
        gaps = self._gaps(found, expected, twin)
        lasting = {key: gap.wrong for key, gap in gaps.items()}
        broad = {key for key, gap in gaps.items() if gap.is_broad}
        # Rounding flips a ReLU or a tie in one place at this point, and in another at the next. A fault stays put.
        for attempt in range(3 if gaps else 0):
            try:
                near = nudged(point, attempt)
                near_expected = self.control(near)
                again = self._gaps(self.trial(near), near_expected, twin)
            except Refused:
                continue
            broad &= {key for key, gap in again.items() if gap.is_broad}
            lasting = {
                key: wrong if key in broad else wrong & again[key].wrong
                for key, wrong in lasting.items()
                if key in again
            }
            lasting = {key: wrong for key, wrong in lasting.items() if key in broad or wrong.any()}
            if not lasting:
                break
        if not lasting:
            return None
        key = next(iter(lasting))
        return self._fault(key, gaps[key], found, expected, int(gaps[key].excess.where(lasting[key], 0).argmax()))

    def _gaps(self, found: Result, expected: Result, twin: FindTwin) -> dict[Key, Gap]:
        ours, theirs = entries(found, self.outputs), entries(expected, self.outputs)
        unit = rounding_unit(found.case.epsilon) * self.slack
        keys = [key for key in ours if key in theirs and ours[key].shape == theirs[key].shape]

        keys = [key for key in keys if self.indices or is_inexact(ours[key])]

        def floor(key: Key) -> float:
            return unit * magnitude(self.terms.gradients[key[1]]) if self.terms else 0.0

        def suspects(keys: list[Key]) -> list[Key]:
            return [key for key in keys if compare(ours[key], theirs[key], unit, floor(key), self.nonfinite)]

        forward_error = 0.0
        # Each further allowance costs more to measure, and is measured only if it is needed.
        if (keys := suspects(keys)) and self.forward_error:
            forward_error = min(relative_distance(found.outputs, expected.outputs), 1)
            unit += forward_error * self.slack
            keys = suspects(keys)
        if not keys:
            return {}
        noise = rounding_noise(expected.case, twin(expected.case), forward_error)
        # Jitter is random, and real rounding repeats itself along a sum. Above the half types there is room for that.
        scale = self.slack * abs(self.factor) * (10 if found.case.epsilon < 1e-6 else 1)
        allowed = {key: floor(key) + (noise[key] * scale if key in noise else 0.0) for key in keys}
        gaps = {key: compare(ours[key], theirs[key], unit, allowed[key], self.nonfinite) for key in keys}
        return {key: gap for key, gap in gaps.items() if gap}

    def _fault(self, key: Key, gap: Gap, found: Result, expected: Result, element: int) -> Fault:
        kind, index = key
        like = entries(found)[key]
        a, b = gap.found[element].item(), gap.expected[element].item()
        return Fault(
            self.symptom,
            found.case,
            operand=index if kind == "gradient" else None,
            output=index if kind == "output" else None,
            like=like,
            element=element,
            found=a,
            expected=b,
            error=relative_error(a, b),
            sampler=gap.sampler(like),
            recipe=self.recipe,
            control=expected.case,
            factor=self.factor,
        )


def relative_error(found: float, expected: float) -> float:
    if not math.isfinite(found - expected):
        return math.inf
    return abs(found - expected) / (abs(expected) or abs(found) or 1)
