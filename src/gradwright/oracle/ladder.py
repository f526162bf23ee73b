"""Differences at several step sizes, until one of them settles the question."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gradwright.case.case import Refused
from gradwright.oracle.differences import Direction, Point, Step, Trial

# In the order of how often each is the best. Small steps slip between kinks; large ones get past hidden casts.
_FLOAT64 = (Step(1e-7), Step(1e-5), Step(1e-9), Step(1e-3), Step(1e-7, "element"), Step(1e-5, "one"), Step(3e-2))
_FLOAT32 = (Step(3e-3), Step(3e-4), Step(3e-2), Step(2e-5), Step(3e-3, "element"), Step(3e-3, "one"))
_HALF = (Step(1 / 16), Step(1 / 64), Step(1 / 4), Step(1 / 16, "element"))
_TRULY_FLAT = 1e-5  # float32 would show a slope at this step, so what is still flat here is a staircase
_STAIRCASES = frozenset(("round", "round_", "floor", "floor_", "ceil", "ceil_", "trunc", "trunc_"))


def steps_for(point: Point, first: Step | None = None) -> Sequence[Step]:
    steps: Sequence[Step] = _HALF
    if point.epsilon <= torch.finfo(torch.float64).eps:
        steps = _FLOAT64
        if point.case.subject.traits.operators & _STAIRCASES:  # Flat is then the truth, and no artefact of rounding.
            steps = [step for step in steps if step.size <= 1e-3]
    elif point.epsilon <= torch.finfo(torch.float32).eps:
        steps = _FLOAT32
    return sorted(steps, key=lambda step: step != first)


@dataclass(frozen=True)
class Climb:
    best: Trial | None  # the sharpest trial that agrees
    suspect: Trial | None  # the clearest one that does not, unless a sharp enough trial agrees
    sharpness: float  # the relative mismatch that `best` would have shown


def sharpness(trial: Trial, point: Point) -> float:
    if trial.kept < 0.5 or not point.has_weight:
        return math.inf
    size = max(trial.size, abs(trial.claimed))
    if size <= max(4 * point.epsilon, 1e-11) * point.output_size:
        # A gradient of zero has no size of its own, so it is measured against the function.
        return trial.threshold / point.output_size if point.output_size else 0.0
    return trial.threshold / size


def climb(point: Point, direction: Direction, steps: Sequence[Step], enough: float) -> Climb:
    """Stops at the first step that agrees with a sharpness of `enough`."""
    agreeing: list[Trial] = []
    suspects: list[Trial] = []
    for step in steps:
        try:
            trial = point.probe(direction, step)
        except Refused:
            continue
        (agreeing if trial.agrees else suspects).append(trial)
        # A flat difference may be a step too small for a hidden cast, so it takes a larger one as well.
        is_telling = trial.size or step.size >= _TRULY_FLAT
        if trial.agrees and not suspects and is_telling and sharpness(trial, point) <= enough:
            break
    acquitted = [suspect for suspect in suspects if any(_acquits(trial, suspect) for trial in agreeing)]
    suspects = [suspect for suspect in suspects if suspect not in acquitted]
    best = min(agreeing, key=lambda trial: sharpness(trial, point), default=None)
    suspect = max(suspects, key=lambda trial: (trial.measured != 0, trial.strength), default=None)
    if best and best.size and not suspect and not point.case.variation and not point.case.levels:
        traits = point.case.subject.traits
        traits.hidden_epsilon = max(traits.hidden_epsilon, _hidden_epsilon(best, acquitted))
    return Climb(best, suspect, sharpness(best, point) if best else math.inf)


def _hidden_epsilon(best: Trial, acquitted: list[Trial]) -> float:
    """Only a cast that we cannot see makes a small step mislead, and a far larger one tell the truth.

    A step in another unit goes in another direction, where a real error may show that this one misses by chance.
    """
    misleading = [
        trial for trial in acquitted if trial.step.unit == best.step.unit and trial.step.size < best.step.size / 50
    ]
    if any(trial.step.size >= _TRULY_FLAT for trial in misleading):
        return torch.finfo(torch.float16).eps
    return torch.finfo(torch.float32).eps if any(not trial.measured for trial in misleading) else 0.0


def _acquits(trial: Trial, suspect: Trial) -> bool:
    """Whether a trial that agrees would have seen the suspect's mismatch, had it been real."""
    if not suspect.size or trial.kept < suspect.kept / 2:
        return False
    if not trial.size:
        return not suspect.claimed and _TRULY_FLAT <= trial.step.size < suspect.step.size
    return trial.threshold / trial.size < 0.5 * suspect.mismatch / suspect.size
