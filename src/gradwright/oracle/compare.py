"""The one way to compare two tensors that should be equal but for rounding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwright.case.tensors import blocks, epsilon, identical, is_inexact, norm, real_count, reals
from gradwright.fault import Sample, Sampler, as_matrix

ROUNDINGS = 8  # how many typical rounding errors a whole tensor may be off by; one element may be off by twice that
_FLOOR = 1e-5  # sums in another order and fast approximations move float32 this far, and nothing trains worse for it


def rounding_unit(dtype_epsilon: float) -> float:
    """The typical relative error of one rounding."""
    return max(dtype_epsilon / 4, _FLOOR)


@dataclass(eq=False)
class Gap:
    found: Tensor
    expected: Tensor
    excess: Tensor  # each element's error over its allowance
    is_broad: bool  # whether the tensor as a whole is too far off
    error: float

    @property
    def wrong(self) -> Tensor:
        return self.excess > 1

    def sampler(self, like: Tensor) -> Sampler:
        found, expected, excess = (as_matrix(row, like) for row in (self.found, self.expected, self.excess))
        bar = 0.5 if self.is_broad else 1.0

        def sample(rows: slice, columns: slice) -> Sample:
            worst = excess[rows, columns].argmax()
            a, b, c = (matrix[rows, columns].flatten()[worst].item() for matrix in (found, expected, excess))
            return Sample(a, b, c > bar)

        return Sampler(sample, 2048)


def compare(
    found: Tensor, expected: Tensor, unit: float, noise: Tensor | float = 0.0, nonfinite: str = "found"
) -> Gap | None:
    """How `found` departs from `expected` by more than `unit` and each element's `noise` explain, if it does.

    `nonfinite` says which NaN or infinity is an error unless the other tensor has it too: one in "found", in "either"
    or in "neither".
    """
    if not expected.numel():
        return None
    if not is_inexact(expected):
        wrong = (found.cpu() != expected.cpu()).reshape(-1)
        return Gap(reals(found), reals(expected), wrong * 2.0, False, 1.0) if wrong.any() else None
    if found.dtype == expected.dtype and identical(found.cpu(), expected.cpu()):
        return None
    # Below its smallest normal number a dtype loses digits, and some devices flush to zero.
    underflow = torch.finfo(found.dtype).tiny * (epsilon(found.dtype) if found.dtype == torch.float16 else 1)
    if _is_plainly_close(found, expected, unit, noise if isinstance(noise, float) else 0.0):
        return None

    a, b = reals(found), reals(expected)
    size = norm(b)
    error = (a - b).abs_()
    mismatched = None
    if not math.isfinite(norm(error)):
        usable = error.isfinite()
        same = (a == b) | (a.isnan() & b.isnan())
        overflowed = b.abs() > torch.finfo(found.dtype).max / 4
        mismatched = ~(usable | same | (overflowed & a.isinf()))
        if nonfinite != "either":
            mismatched &= b.isfinite() & (nonfinite == "found")
        error.masked_fill_(~usable, 0)
        allowance = b.abs().masked_fill_(~usable, 0).mul_(unit)
        size = norm(allowance) / unit
    else:
        allowance = b.abs().mul_(unit)
    if isinstance(noise, float) or noise.shape == allowance.shape:
        allowance += noise
    whole = norm(allowance) + underflow * math.sqrt(len(b))
    distance = norm(error)
    excess = error.div_(allowance.add_(whole / math.sqrt(len(b))).mul_(2 * ROUNDINGS))
    if mismatched is not None:
        excess.masked_fill_(mismatched, math.inf)
    is_broad = distance > ROUNDINGS * whole
    if not is_broad and not excess.max() > 1:
        return None
    return Gap(a, b, excess.mul_(4) if is_broad else excess, is_broad, distance / size if size else math.inf)


def _is_plainly_close(found: Tensor, expected: Tensor, unit: float, noise: float) -> bool:
    """The usual answer, found a block at a time with no large temporary."""
    distance = size = worst = 0.0
    for a, b in blocks(reals(found, found.real.dtype), reals(expected, expected.real.dtype)):
        error = a.to(torch.float64, copy=True).sub_(b := b.double())
        part, extent = norm(error), norm(b)
        distance, size = math.hypot(distance, part), math.hypot(size, extent)
        if not math.isfinite(distance + size):
            return False
        if part > ROUNDINGS * unit * extent / math.sqrt(len(b)):
            part = error.abs_().sub_(b.abs(), alpha=2 * ROUNDINGS * unit).max().item()
        worst = max(worst, part)
    typical = unit * size / math.sqrt(count := real_count(expected)) + noise
    return distance <= ROUNDINGS * typical * math.sqrt(count) and worst <= 2 * ROUNDINGS * typical


def relative_distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The relative error of all the floating tensors together, over the elements that are finite in both."""
    if [a.shape for a in found] != [b.shape for b in expected]:
        return math.inf
    distance = size = 0.0
    for a, b in zip(found, expected):
        if is_inexact(a) and is_inexact(b):
            a, b = reals(a), reals(b)
            if not math.isfinite(part := torch.dist(a, b).item()):
                usable = (a - b).isfinite()
                if 2 * usable.sum() < max(a.isfinite().sum(), b.isfinite().sum()):
                    return math.inf
                a, b = a[usable], b[usable]
                part = torch.dist(a, b).item()
            distance, size = math.hypot(distance, part), math.hypot(size, norm(b))
    return distance / max(size, distance / 2) if distance else 0.0
