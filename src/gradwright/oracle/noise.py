"""How far rounding alone moves a case's outputs and gradients, and points near a case."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.case.draws import Draws
from gradwright.case.tensors import epsilon, is_inexact, magnitude, norm, real_count, reals
from gradwright.case.widening import Widening, cast, jittered
from gradwright.oracle.twin import Twin

Key = tuple[str, int]  # ("output", position) or ("gradient", operand)
_SAMPLES = 3
# Backward may sum in float32, so the rounding of its sums is not owed to the user's dtype.
_SUMS = frozenset(("add", "add_", "sum", "index_add", "index_add_", "scatter_add", "scatter_add_", "index_put_"))


def entries(result: Result, outputs: bool = True) -> dict[Key, Tensor]:
    tensors = {("output", i): output for i, output in enumerate(result.outputs)} if outputs else {}
    return tensors | {("gradient", i): gradient for i, gradient in result.gradients.items()}


def nudged(case: Case, attempt: int, size: float | None = None, both_ways: bool = False) -> Case:
    """A point nearby, off any tie or kink. Values move toward zero, which keeps most of them in their domain."""
    size = size or max(1e-3, min(0.05, 30 * math.sqrt(case.epsilon)))
    draws = Draws(case.seed, "nudge", attempt)
    moving = case.variables or [i for i, operand in enumerate(case.operands) if is_inexact(operand.value)]
    changes = {}
    for index in moving:
        value = case.operands[index].value
        step = draws.fractions(value).mul_(size)
        if both_ways:
            step.sub_(size / 2)
        moved = torch.where(value == 0, step * magnitude(value), value - (value * step).nan_to_num(0, 0, 0))
        changes[index] = case.operands[index].but(value=moved.to(value.dtype))
    return case.varied("", changes).but(cotangents=case.cotangents)


def own_noise(case: Case) -> dict[Key, Tensor]:
    """How far each element moves when the inputs and grad_outputs move by a rounding error."""
    base = case.evaluate()
    return _spread(base, _in_own_dtype(base.case))


def rounding_noise(case: Case, twin: Twin | None, forward_error: float = 0.0) -> dict[Key, Tensor]:
    """The typical rounding error of each element of each output and gradient."""
    case = case.but(wide="")
    base = case.evaluate()
    observed = _spread(base, _in_own_dtype(base.case))
    if twin is None:
        return observed
    try:
        wide = twin.of(base.case).but(wide="throughout").mapped(cast, case.variables or None)
        owed = _spread(wide.evaluate(), _in_float64(wide, max(case.epsilon, min(forward_error, 0.01))))
    except (Refused, Broken):
        return observed
    # What is observed includes any sloppiness of backward, so it counts only up to what float32 can lose when large
    # terms cancel inside one kernel.
    pairs = zip(base.outputs, base.case.cotangents or ())
    terms = math.hypot(*(magnitude(y) * magnitude(u.value) * math.sqrt(y.numel()) for y, u in pairs if u is not None))
    noise = {}
    for key, spread in observed.items():
        if key in owed and (key[0] == "gradient" or not case.variables):
            limit = 1e-4 * terms / magnitude(case.operands[key[1]].value) if case.variables else 0.0
            if case.epsilon <= epsilon(torch.float32):  # Equal terms round alike, so their errors add up.
                limit = max(limit, 300 * norm(owed[key]))
            spread = spread * min(1, limit / (norm(spread) or 1))
        noise[key] = torch.hypot(spread, owed[key]) if key in owed and owed[key].shape == spread.shape else spread
    return noise


def _in_own_dtype(case: Case) -> Iterator[Result]:
    for sample in range(_SAMPLES):
        draws = Draws(case.seed, "noise", sample)

        def jitter(value: Tensor, draws: Draws = draws) -> Tensor:
            return jittered(value, 3 * epsilon(value.dtype), draws) if is_inexact(value) else value

        with suppress(Refused, Broken):
            yield _moved(case, jitter).evaluate()


def _in_float64(case: Case, dtype_epsilon: float) -> Iterator[Result]:
    for sample in range(_SAMPLES):
        draws = Draws(case.seed, "noise", sample)

        def jitter(value: Tensor, draws: Draws = draws) -> Tensor:
            return jittered(value, dtype_epsilon, draws) if is_inexact(value) else value

        with suppress(Refused, Broken):
            mode = Widening(case.subject.traits.draw_dtypes, (dtype_epsilon, draws))
            run = _moved(case, jitter).forward(mode=mode)
            mode.exact = _SUMS
            yield run.backward(mode=mode)


def _moved(case: Case, jitter: Callable[[Tensor], Tensor]) -> Case:
    """Masks and other constants keep their exact values, unless nothing else can move."""
    return case.mapped(jitter, case.variables or None)


def _spread(base: Result, samples: Iterator[Result]) -> dict[Key, Tensor]:
    centres = {key: tensor for key, tensor in entries(base).items() if is_inexact(tensor)}
    squares = {key: torch.zeros(real_count(x), dtype=torch.float64, device="cpu") for key, x in centres.items()}
    count = 0
    for sample in samples:
        count += 1
        for key, tensor in entries(sample).items():
            if key in centres and tensor.shape == centres[key].shape:
                squares[key] += (reals(tensor) - reals(centres[key])).nan_to_num_(0, 0, 0).square_()
    return {key: total.div_(count).sqrt_() for key, total in squares.items()} if count else {}
