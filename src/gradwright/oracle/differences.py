"""One finite difference along one direction, with its uncertainty.

A right backward satisfies <backward(u), v> = <u, Jv>. Central differences give Jv in a few forward passes, however
large the input is. Steps of h and 3h give two estimates of each output's slope, and two of its curvature; their
disagreement measures truncation, rounding and kinks together.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from gradwright.case.case import Case, Refused, Result
from gradwright.case.draws import Draws
from gradwright.case.tensors import all_finite, blocks, epsilon, from_reals, magnitude, norm, real_count, reals
from gradwright.case.widening import cast

Direction = dict[int, Tensor]  # a float32 row for each operand that moves
Moves = dict[int, tuple[Tensor, float]]  # the same, each with its scale
SIGMAS = 4
FINEST = 1e-6  # no relative mismatch below this is pursued: constants in right code have few more digits


@dataclass(frozen=True)
class Step:
    size: float
    unit: Literal["tensor", "element", "one"] = "tensor"  # what the size is relative to


@dataclass(frozen=True)
class Trial:
    step: Step
    claimed: float  # <backward(u), v>
    measured: float  # <u, Jv>
    threshold: float  # the largest mismatch that uncertainty explains
    size: float  # of either side, were its terms not to cancel
    shares: Mapping[int, float]  # of each operand in `size`
    kept: float = 1.0  # the fraction of outputs that were smooth enough to count
    scale: float = 1.0  # how far the first operand moved for each unit of the direction

    @property
    def mismatch(self) -> float:
        return abs(self.claimed - self.measured)

    @property
    def agrees(self) -> bool:
        return self.mismatch <= self.threshold

    @property
    def is_clean(self) -> bool:
        """Whether the mismatch dwarfs every doubt."""
        return self.kept == 1 and self.strength > 30

    @property
    def strength(self) -> float:
        return self.mismatch / self.threshold if self.threshold else math.inf if self.mismatch else 0.0


class Point:
    """A case with the gradients that its backward claims."""

    def __init__(self, claim: Result) -> None:
        self.claim, self.case = claim, claim.case
        self._cotangents = {i: c.value for i, c in enumerate(self.case.cotangents or ()) if c is not None}
        self._centre = _joined([claim.outputs[i] for i in self._cotangents])
        self._weights = _joined(list(self._cotangents.values()))
        self._scales: dict[int, float] = {}
        self.is_wide = bool(self.case.wide)
        visible = epsilon(torch.float64) if self.is_wide else self.case.epsilon
        self.epsilon = max(visible, self.case.subject.traits.hidden_epsilon)

    @cached_property
    def output_size(self) -> float:
        """The norm of the weighted outputs."""
        pairs = blocks(self._weights, self._centre)
        return math.hypot(*(norm((u * y).nan_to_num_(0, 0, 0)) for u, y in pairs))

    @property
    def movable_case(self) -> Case:
        """The case, with its variables held in the dtype in which it runs, so that a tiny change is not lost."""
        return self.case.mapped(cast, self.case.variables) if self.is_wide else self.case

    @cached_property
    def has_weight(self) -> bool:
        """False where there are outputs and none of them is finite."""
        return not len(self._weights) or bool(self._weights[0]) or bool(self._weights.any())

    def direction(self, operands: list[int], draw: object = 0) -> Direction:
        """Random, but still wherever the input or its claimed gradient is not finite."""
        draws = Draws(self.case.seed, "direction", draw)
        direction = {}
        for index in operands:
            value, gradient = self.case.operands[index].value, self.claim.gradients[index]
            row = direction[index] = draws.row(real_count(value))
            if not (all_finite(value) and all_finite(gradient)):
                row.masked_fill_(~(reals(value).isfinite() & reals(gradient).isfinite()), 0)
        return direction

    def along(self, operand: int, element: int) -> Direction:
        """The direction in which one element moves alone."""
        row = torch.zeros(real_count(self.case.operands[operand].value), device="cpu")
        row[element] = 1
        return {operand: row}

    def probe(self, direction: Direction, step: Step, plain: bool = False) -> Trial:
        """`plain` is for a function already seen to be smooth here. Raises `Refused` where a step leaves its domain."""
        h = step.size
        moves = {index: self.move(index, row, step) for index, row in direction.items()}
        scale = next(iter(moves.values()))[1]
        ahead, behind = self._outputs(moves, h), self._outputs(moves, -h)
        if self.epsilon == epsilon(
            torch.float64
        ):  # Where the plain central difference agrees, nothing needs explaining.
            claimed, shares = _claimed(self.claim, moves)
            size = math.hypot(*shares.values())
            measured = sum(torch.dot(u, a - b).item() for u, a, b in blocks(self._weights, ahead, behind)) / (2 * h)
            threshold = FINEST * size + SIGMAS * self._output_epsilon(ahead) * self.output_size / h
            if plain or abs(claimed - measured) <= threshold:
                return Trial(step, claimed, measured, threshold, size, shares, scale=scale)

        slope, doubt, bias, rounding, smooth = self._slopes(moves, h, ahead, behind)
        del ahead, behind
        counted = self._weights != 0
        weights, claim, kept = self._weights, self.claim, 1.0
        if (counted & ~smooth).any():
            weights = weights * smooth
            kept = (counted & smooth).sum().item() / counted.sum().item()
            claim = self._claim_under(weights)
        for row in (slope, doubt, bias, rounding):
            row.masked_fill_(~smooth, 0).mul_(weights)
        claimed, shares = _claimed(claim, moves)
        size = max(math.hypot(*shares.values()), norm(slope))
        if not size and claim is not self.claim and any(_claimed(self.claim, moves)[1].values()):
            kept = 0.0  # All of the gradient comes from the outputs that were left out.
        sigma = math.hypot(norm(doubt), norm(rounding), bias.sum().item(), size * self.epsilon / (2 * h))
        return Trial(step, claimed, slope.sum().item(), FINEST * size + SIGMAS * sigma, size, shares, kept, scale)

    def smooth_slope(self, direction: Direction, step: Step) -> float | None:
        """<u, Jv> if every output is smooth along the direction. It does not look at backward."""
        _, slope, doubt = self.output_slopes(direction, step)
        return torch.dot(slope, self._weights).item() if doubt.isfinite().all() else None

    def output_slopes(self, direction: Direction, step: Step) -> tuple[Moves, Tensor, Tensor]:
        """The moves that were made, each output's slope along them, and its doubt, which is infinite at a kink."""
        moves = {index: self.move(index, row, step) for index, row in direction.items()}
        ahead, behind = self._outputs(moves, step.size), self._outputs(moves, -step.size)
        slope, doubt, _, rounding, smooth = self._slopes(moves, step.size, ahead, behind)
        return moves, slope, doubt.add_(rounding).masked_fill_(~smooth, math.inf)

    def move(self, index: int, row: Tensor, step: Step) -> tuple[Tensor, float]:
        value = self.case.operands[index].value
        if index not in self._scales:
            self._scales[index] = magnitude(value)
        scale = 1.0 if step.unit == "one" else self._scales[index]
        if step.unit == "element":
            sizes = reals(value).abs().div_(scale).nan_to_num_(0, 0, 0)
            row = row * sizes.masked_fill_(sizes == 0, 1).float()
        if not self.is_wide:  # Use the step that rounding realises.
            start = reals(value)
            moved = start.add(row, alpha=step.size * scale).to(value.real.dtype)
            row = (moved - start).div_(step.size * scale).nan_to_num_(0, 0, 0).float()
        return row, scale

    def _outputs(self, moves: Moves, distance: float) -> Tensor:
        operands = self.case.operands
        shifts = {i: (from_reals(row, operands[i].value), scale * distance) for i, (row, scale) in moves.items()}
        outputs = self.case.forward(shifts).outputs
        if [output.shape for output in outputs] != [output.shape for output in self.claim.outputs]:
            raise Refused("the outputs changed their shape")
        return _joined([outputs[i].detach() for i in self._cotangents])

    def _output_epsilon(self, outputs: Tensor) -> float:
        """Outputs that fit float32 exactly came from a cast that we could not see."""
        if not self.is_wide:
            return self.epsilon
        head = outputs[:1024]
        head = head[head != self._centre[:1024]]  # An output that did not move may be a plain copy of a float32 input.
        hidden = torch.equal(head.float().double(), head) and not torch.equal(head.bfloat16().double(), head)
        return max(self.epsilon, epsilon(torch.float32) if hidden else 0)

    def _slopes(self, moves: Moves, h: float, ahead: Tensor, behind: Tensor) -> tuple[Tensor, ...]:
        """For each output: its slope, the doubt in that, the truncation taken out, rounding, and whether it is smooth.

        Outputs at a kink or a jump lose their weight, so that they neither accuse nor drown the others.
        """
        rounding = ahead.abs().mul_(self._output_epsilon(ahead) / h)
        near, bend = (ahead - behind).div_(2 * h), (ahead + behind).sub_(self._centre, alpha=2).div_(h)
        ahead, behind = self._outputs(moves, 3 * h), self._outputs(moves, -3 * h)
        bias = (behind - ahead).div_(6 * h).add_(near).div_(8)
        doubt = (ahead + behind).sub_(self._centre, alpha=2).div_(9 * h).sub_(bend).abs_().add_(bias.abs(), alpha=4)
        del ahead, behind
        slope = near.add_(bias)
        change = bend.abs_().add_(slope.abs())
        clean = doubt < 0.1 * change
        typical = change.where(clean, 0).sum().item() / max(1, int(clean.sum()))
        allowed = change.add_(typical).mul_(min(max(10 * h, 1e-4), 0.1)).add_(rounding, alpha=10)
        return slope, doubt, bias, rounding, (doubt <= allowed) & doubt.isfinite()

    def _claim_under(self, weights: Tensor) -> Result:
        cotangents = list(self.case.cotangents or ())
        rows = weights.split([real_count(value) for value in self._cotangents.values()])
        for (index, value), row in zip(self._cotangents.items(), rows):
            cotangents[index] = cotangents[index].but(value=from_reals(row.clone(), value).to(value.dtype), layout=None)  # type: ignore[union-attr]
        return self.case.but(cotangents=tuple(cotangents)).evaluate()


def _claimed(claim: Result, moves: Moves) -> tuple[float, dict[int, float]]:
    total, shares = 0.0, {}
    for index, (row, scale) in moves.items():
        gradient = claim.gradients[index]
        squares = 0.0
        for g, v in blocks(reals(gradient, gradient.real.dtype), row):
            terms = g.double() * v
            part = terms.sum().item()
            if not math.isfinite(part):
                part = terms.nan_to_num_(0, 0, 0).sum().item()
            total += part * scale
            squares = math.hypot(squares, norm(terms))
        shares[index] = squares * scale
    return total, shares


def _joined(tensors: list[Tensor]) -> Tensor:
    return (
        reals(tensors[0])
        if len(tensors) == 1
        else torch.cat([torch.zeros(0, dtype=torch.float64, device="cpu"), *map(reals, tensors)])
    )
