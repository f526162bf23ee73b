"""The one computation behind the three normalisations, with its first and second derivatives.

`groups` is the number of groups in each sample, or BATCH for one group per channel across the batch. Statistics are
[4, all groups]: the mean as rounded, what the rounding left of it, 1 / std, and the unbiased variance. Subtracting
the rounded mean first keeps the digits of an input whose mean dwarfs its spread. `formulas` has the derivation.
"""

from typing import Any

import torch
from torch import Tensor

from gradwright.nn import formulas, portable
from gradwright.nn.geometry import accumulator, as_3d, from_3d, is_channels_last, widened
from gradwright.nn.portable import Term
from gradwright.nn.primitive import primitive

BATCH = 0
Optional = Tensor | None


class _Groups:
    """An input with its statistics. Figures are [sets, groups, channels of a group or 1]; a set is a sample, or the
    whole batch."""

    def __init__(self, x: Tensor, groups: int, is_fixed: bool) -> None:
        self.shape, self.channels_last, self.x = x.shape, is_channels_last(x), as_3d(x)
        samples, channels, positions = self.x.shape
        self.over_batch = groups == BATCH
        self.sizes = (1, channels, 1) if self.over_batch else (samples, groups, channels // groups)
        self.count = self.sizes[2] * positions * (samples if self.over_batch else 1)
        self.share = 0.0 if is_fixed else 1 / max(self.count, 1)

    def measure(self, eps: float, shift: Optional = None) -> Tensor:
        if shift is None:
            self.shift = self.x.new_zeros((), dtype=accumulator(self.x.dtype))
            shift = self.mean(self._sums()[0]).detach()
        self.shift = shift
        self.residual, square = (self.mean(total) for total in self._sums())
        variance = square - self.residual * self.residual
        self.rstd = (variance + eps).rsqrt() if self.count else variance
        unbiased = variance * (self.count / max(self.count - 1, 1))
        return torch.stack((self.shift, self.residual, self.rstd, unbiased)).flatten(1)

    def recall(self, statistics: Tensor, eps: float) -> None:
        self.shift, self.residual, self.rstd, _ = statistics.reshape(4, *self.sizes[:2], 1).unbind()
        if self.share and torch.is_grad_enabled():  # Saved statistics would count as constants.
            self.measure(eps, self.shift)

    def vector(self, values: Optional, default: float) -> Tensor | float:
        return default if values is None else widened(values).reshape(self.sizes[1:])

    def mean(self, totals: Tensor) -> Tensor:
        return totals.sum(2, keepdim=True) * self.share

    def unit_sums(self, g: Tensor, v: Optional = None) -> list[Tensor]:
        """Each channel's sums of g and g u, then of v, v u and g v."""
        totals = self._sums(as_3d(g), None if v is None else as_3d(v))
        for plain in range(0, len(totals) - 1, 2):
            totals[plain + 1] = (totals[plain + 1] - self.residual * totals[plain]) * self.rstd
        return totals

    def combine(self, slope: Any, offset: Any, *terms: Term) -> Tensor:
        """slope * u + offset + the terms."""
        slope = slope * self.rstd
        shift, slope, offset = map(self._flat, (self.shift, slope, offset - slope * self.residual))
        result = portable.combine(self.x, shift, slope, offset, [(as_3d(t), self._flat(scale)) for t, scale in terms])
        return from_3d(result, self.shape, self.channels_last)

    def scaled(self, g: Tensor, factor: Tensor) -> Tensor:
        zeros = self._flat(torch.zeros_like(factor))
        return from_3d(portable.combine(as_3d(g), zeros, self._flat(factor), zeros, []), self.shape, self.channels_last)

    def _sums(self, g: Optional = None, v: Optional = None) -> list[Tensor]:
        totals = portable.sums(self.x, self._flat(self.shift), g, v, self.over_batch)
        return [total.reshape(self.sizes) for total in totals]

    def _flat(self, figures: Tensor) -> Tensor:
        return figures.expand(self.sizes).reshape(self.sizes[0], self.x.shape[1])


@primitive(
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? fixed, int groups, float eps, str backend) -> (Tensor, Tensor)"
)
def normalize(
    x: Tensor, weight: Optional, bias: Optional, fixed: Optional, groups: int, eps: float, backend: str
) -> tuple[Tensor, Tensor]:
    """The output and the statistics. `fixed` holds a mean and a variance for each channel, to use in their place."""
    grouped = _Groups(x, groups, fixed is not None)
    if fixed is None:
        statistics = grouped.measure(eps)
    else:
        fixed = widened(fixed)
        statistics = torch.stack((fixed[0], torch.zeros_like(fixed[0]), (fixed[1] + eps).rsqrt(), fixed[1]))
        grouped.recall(statistics, eps)
    return grouped.combine(grouped.vector(weight, 1.0), grouped.vector(bias, 0.0)), statistics


@primitive(
    "(Tensor g, Tensor x, Tensor? weight, Tensor statistics, bool wants_input, bool is_fixed, int groups, float eps, "
    "str backend) -> (Tensor, Tensor, Tensor)"
)
def normalize_backward(
    g: Tensor, x: Tensor, weight: Optional, statistics: Tensor, wants_input: bool, is_fixed: bool, groups: int,
    eps: float, backend: str,
) -> tuple[Optional, Tensor, Tensor]:  # fmt: skip
    """The gradients of the input, the weight and the bias."""
    grouped = _Groups(x, groups, is_fixed)
    grouped.recall(statistics, eps)
    w, rstd = grouped.vector(weight, 1.0), grouped.rstd
    sum_g, sum_gu = grouped.unit_sums(g)
    grad_x = None
    if wants_input and is_fixed:  # It does not depend on x, so an infinity there must not reach it.
        grad_x = grouped.scaled(g, rstd * w)
    elif wants_input:
        slope, offset = formulas.projection(rstd, grouped.mean(w * sum_g), grouped.mean(w * sum_gu))
        grad_x = grouped.combine(slope, offset, (g, rstd * w))
    return grad_x, _over_sets(sum_gu, weight), _over_sets(sum_g, weight)


@primitive(
    "(Tensor v, Tensor? p, Tensor? q, Tensor g, Tensor x, Tensor? weight, Tensor statistics, bool is_fixed, "
    "int groups, float eps, str backend) -> (Tensor, Tensor, Tensor)"
)
def normalize_double_backward(
    v: Tensor, p: Optional, q: Optional, g: Tensor, x: Tensor, weight: Optional, statistics: Tensor, is_fixed: bool,
    groups: int, eps: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of g, the input and the weight, given v, p and q for the three results of backward."""
    grouped = _Groups(x, groups, is_fixed)
    grouped.recall(statistics, eps)
    w, rstd, along = grouped.vector(weight, 1.0), grouped.rstd, grouped.vector(p, 0.0)
    sum_g, sum_gu, sum_v, sum_vu, sum_gv = grouped.unit_sums(g, v)
    totals = (sum_v, sum_vu, w * sum_g, w * sum_gu, w * sum_gv, along * sum_g, along * sum_gu)
    means = [grouped.mean(total) for total in totals]
    slope, offset = formulas.projection(rstd, means[0], means[1])
    grad_g = grouped.combine(w * slope + along, w * offset + grouped.vector(q, 0.0), (v, rstd * w))
    grad_weight = rstd * sum_gv + slope * sum_gu + offset * sum_g
    of_v, of_h, slope, offset = formulas.curvature(rstd, *means)
    grad_x = grouped.combine(slope, offset, (g, rstd * along + of_h * w), (v, of_v))
    return grad_g, grad_x, _over_sets(grad_weight, weight)


def _over_sets(figures: Tensor, weight: Optional) -> Tensor:
    return figures.sum(0).reshape(-1).to(figures.dtype if weight is None else weight.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, fixed, groups, eps, backend = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = (fixed is not None, groups, eps, backend)


def _derivative(ctx: Any, g: Optional, _: None) -> tuple[Optional, ...]:
    if g is None:
        return (None,) * 7
    x, weight, statistics = ctx.saved_tensors
    needs = ctx.needs_input_grad
    grad_x, grad_weight, grad_bias = normalize_backward(g, x, weight, statistics, needs[0], *ctx.options)
    return (
        grad_x if needs[0] else None,
        grad_weight if needs[1] else None,
        grad_bias if needs[2] else None,
        None,
        None,
        None,
        None,
    )


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.set_materialize_grads(False)
    ctx.wanted_input, *ctx.options = inputs[4:]


def _second_derivative(ctx: Any, v: Optional, p: Optional, q: Optional) -> tuple[Optional, ...]:
    g, x, weight, statistics = ctx.saved_tensors
    if v is None or not ctx.wanted_input:
        v = torch.zeros_like(x)
    grad_g, grad_x, grad_weight = normalize_double_backward(v, p, q, g, x, weight, statistics, *ctx.options)
    return grad_g, grad_x, None if weight is None else grad_weight, *[None] * 6


normalize.differentiate(_save, _derivative)
normalize_backward.differentiate(_save_backward, _second_derivative)
