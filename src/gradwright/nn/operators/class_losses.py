"""The losses over classes, and their derivatives.

The input is [batch, classes, ...]. Each loss comes in `dtype`, and then the total weight that a mean divides by.
`formulas` has the derivation.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradwright.nn import portable
from gradwright.nn.geometry import accumulator, as_3d, from_3d, is_channels_last
from gradwright.nn.operators.arguments import require_in_range
from gradwright.nn.primitive import primitive

Optional = Tensor | None


def require_classes(target: Tensor, ignore_index: int, count: int) -> None:
    is_outside = (target != ignore_index) & ((target < 0) | (target >= count))
    require_in_range(target, is_outside, "Target {} is out of bounds.")


class _Positions:
    """For each position: its class, whether it counts, and its weight."""

    def __init__(self, target: Tensor, weight: Optional, ignore_index: int, dtype: torch.dtype) -> None:
        if target.is_floating_point():
            self.shape = (target.shape[0], *target.shape[2:])
            target = target.new_zeros(self.shape, dtype=torch.int64)
            weight = None
        self.shape = tuple(target.shape)
        target = target.reshape(self.shape[0], math.prod(self.shape[1:]))
        self.counts = target != ignore_index
        self.classes = target.where(self.counts, 0)
        self._weight, self._dtype = weight, dtype

    def weights(self) -> Tensor:
        if self._weight is None or not len(self._weight):
            return self.counts.to(self._dtype)
        return self._weight[self.classes].where(self.counts, 0)

    def picked(self, x: Tensor) -> Tensor:
        return (x.gather(1, self.classes[:, None]) if x.shape[1] else x).sum(1, dtype=self._dtype)

    def reduced(self, losses: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
        losses = losses.where(self.counts, 0)
        if reduction == "none":
            return from_3d(losses, self.shape, False), losses.new_ones(())
        total = self.weights().sum()
        if reduction == "sum":
            return losses.sum(), total
        return (losses.sum() / total.where(total != 0, 1)).where(total != 0, math.nan), total

    def scales(self, g: Tensor, total: Tensor, reduction: str) -> Tensor:
        """What each position's loss is multiplied by."""
        g = g.to(self._dtype)
        if reduction == "mean":
            g = (g / total.where(total != 0, 1)).where(total != 0, 0)
        return (g.reshape(self.counts.shape) if reduction == "none" else g).where(self.counts, 0)


@primitive(
    "(Tensor x, Tensor target, Tensor? weight, int ignore_index, str reduction, ScalarType dtype, str backend) "
    "-> (Tensor, Tensor)"
)
def picked_loss(
    x: Tensor, target: Tensor, weight: Optional, ignore_index: int, reduction: str, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    require_classes(target, ignore_index, x.shape[1])
    positions = _Positions(target, weight, ignore_index, accumulator(x.dtype))
    loss, total = positions.reduced(-positions.picked(as_3d(x)) * positions.weights(), reduction)
    return loss.to(dtype), total


@primitive(
    "(Tensor g, Tensor target, Tensor? weight, Tensor total, SymInt count, ScalarType dtype, bool channels_last, "
    "int ignore_index, str reduction, str backend) -> Tensor"
)
def picked_loss_backward(
    g: Tensor, target: Tensor, weight: Optional, total: Tensor, count: int, dtype: torch.dtype, channels_last: bool,
    ignore_index: int, reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    positions = _Positions(target, weight, ignore_index, total.dtype)
    values = -positions.scales(g, total, reduction) * positions.weights()
    gradient = portable.one_hot(positions.classes, values, count, dtype)
    return from_3d(gradient, (target.shape[0], count, *target.shape[1:]), channels_last)


@primitive(
    "(Tensor x, Tensor target, Tensor? weight, int ignore_index, float smoothing, str reduction, ScalarType dtype, "
    "str backend) -> (Tensor, Tensor, Tensor)"
)
def softmax_loss(
    x: Tensor, target: Tensor, weight: Optional, ignore_index: int, smoothing: float, reduction: str,
    dtype: torch.dtype, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Also returns [2, batch, positions]: the largest logit, and the mass over the sum of exponentials."""
    if not target.is_floating_point():
        require_classes(target, ignore_index, x.shape[1])
    positions = _Positions(target, weight, ignore_index, accumulator(x.dtype))
    top, exponentials, drop, mass = portable.softmax_sums(as_3d(x), *_spreading(x, target, weight, smoothing))
    if not target.is_floating_point():
        hit = positions.weights() * (1 - smoothing)
        drop, mass = drop + hit * (top - positions.picked(as_3d(x))), mass + hit
    losses = mass * exponentials.log() + drop if x.shape[1] else drop
    loss, total = positions.reduced(losses, reduction)
    if not x.shape[1] and reduction == "mean":
        loss = loss + math.nan
    return loss.to(dtype), total, torch.stack((top, mass / exponentials))


@primitive(
    "(Tensor g, Tensor x, Tensor target, Tensor? weight, Tensor total, Tensor statistics, int ignore_index, "
    "float smoothing, str reduction, str backend) -> Tensor"
)
def softmax_loss_backward(
    g: Tensor, x: Tensor, target: Tensor, weight: Optional, total: Tensor, statistics: Tensor, ignore_index: int,
    smoothing: float, reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    if torch.is_grad_enabled():  # Saved statistics would count as constants.
        statistics = softmax_loss.definition(x, target, weight, ignore_index, smoothing, "sum", g.dtype, backend)[2]
    positions = _Positions(target, weight, ignore_index, total.dtype)
    hit = positions.weights() * (0 if target.is_floating_point() else 1 - smoothing)
    figures = (*statistics.unbind(), positions.classes, hit, positions.scales(g, total, reduction))
    gradient = portable.softmax_gradient(as_3d(x), *_spreading(x, target, weight, smoothing), *figures)
    return from_3d(gradient, x.shape, is_channels_last(x))


def _spreading(
    x: Tensor, target: Tensor, weight: Optional, smoothing: float
) -> tuple[Optional, Optional, float, float]:
    probabilities = as_3d(target) if target.is_floating_point() else None
    return probabilities, weight, 1 - smoothing, smoothing / max(x.shape[1], 1)


def _save_picked(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, target, weight, ignore_index, reduction, _, backend = inputs
    ctx.save_for_backward(target, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = (x.shape[1], x.dtype, is_channels_last(x), ignore_index, reduction, backend)


def _picked_derivative(ctx: Any, g: Optional, _: None) -> tuple[Optional, ...]:
    return None if g is None else picked_loss_backward(g, *ctx.saved_tensors, *ctx.options), *[None] * 6


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = (*inputs[3:6], inputs[7])


def _softmax_derivative(ctx: Any, g: Optional, *_: None) -> tuple[Optional, ...]:
    return None if g is None else softmax_loss_backward(g, *ctx.saved_tensors, *ctx.options), *[None] * 7


picked_loss.differentiate(_save_picked, _picked_derivative)
softmax_loss.differentiate(_save_softmax, _softmax_derivative)
