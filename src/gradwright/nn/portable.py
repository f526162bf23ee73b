"""The passes over large tensors, in PyTorch operators. They need no float64, and autograd can differentiate them.

Large tensors are [batch, channels, positions]. Coefficients are [batch or 1, channels], and figures for a position
are [batch, positions]. Both are in the accumulating dtype.
"""

import torch
from torch import Tensor

from gradwright.nn import formulas
from gradwright.nn.geometry import widened

Term = tuple[Tensor, Tensor]  # a large tensor and its coefficients


def sums(x: Tensor, shift: Tensor, g: Tensor | None, v: Tensor | None, over_batch: bool) -> list[Tensor]:
    """With d = x - shift, each channel's sums of: d, d d without g; g, g d with it; then v, v d, g v with v."""
    d = x - shift[..., None]
    first = d if g is None else widened(g)
    dims = (0, 2) if over_batch else (2,)
    pairs = [(first, None), (first, d)] + ([] if v is None else [(widened(v), None), (v, d), (v, first)])
    return [(a if b is None else a * b).sum(dims, keepdim=True)[..., 0] for a, b in pairs]


def combine(x: Tensor, shift: Tensor, slope: Tensor, offset: Tensor, terms: list[Term]) -> Tensor:
    """slope * (x - shift) + offset + the terms, in the dtype of x."""
    result = torch.addcmul(offset[..., None], x - shift[..., None], slope[..., None])
    for tensor, coefficients in terms:
        result = torch.addcmul(result, widened(tensor), coefficients[..., None])
    return result.to(x.dtype)


def softmax_sums(
    x: Tensor, probabilities: Tensor | None, weight: Tensor | None, keep: float, spread: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each position, the largest logit `top` and the sums of exp(x - top), of t (top - x), and of t."""
    x = widened(x)
    top = x.detach().amax(1) if x.shape[1] else x.detach().sum(1)
    below = x - top[:, None]
    total = below.exp().sum(1)
    if probabilities is None and not spread:
        return top, total, torch.zeros_like(top), torch.zeros_like(top)
    target = _spread_target(x, probabilities, weight, keep, spread)
    return top, total, -(target * below).sum(1), target.expand_as(x).sum(1)


def softmax_gradient(
    x: Tensor,
    probabilities: Tensor | None,
    weight: Tensor | None,
    keep: float,
    spread: float,
    top: Tensor,
    mass_over_sum: Tensor,
    classes: Tensor,
    hit: Tensor,
    scale: Tensor,
) -> Tensor:
    """`scale` times the loss's slope, in the dtype of x. `hit` is what each position's class adds to its t."""
    wide = widened(x)
    is_class = torch.arange(x.shape[1], device=x.device)[:, None] == classes[:, None]
    target = torch.where(is_class, hit[:, None], 0)
    if probabilities is not None or spread:
        target = target + _spread_target(wide, probabilities, weight, keep, spread)
    slope = formulas.softmax_slope((wide - top[:, None]).exp(), mass_over_sum[:, None], target)
    return (slope * scale[:, None]).to(x.dtype)


def _spread_target(
    x: Tensor, probabilities: Tensor | None, weight: Tensor | None, keep: float, spread: float
) -> Tensor:
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    return formulas.spread_target(
        weight[:, None], 0 if probabilities is None else probabilities.to(x.dtype), keep, spread
    )


def one_hot(classes: Tensor, values: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Zeros, with each position's value at its class."""
    zeros = values.new_zeros((classes.shape[0], count, classes.shape[1]), dtype=dtype)
    if not count:
        return zeros
    scatter = zeros.scatter if torch.is_grad_enabled() else zeros.scatter_
    return scatter(1, classes[:, None], values[:, None].to(dtype))


def smooth_l1_values(x: Tensor, y: Tensor, beta: float, summed: bool) -> Tensor:
    """The losses in the dtype of x, or their sum in the accumulating one."""
    difference = widened(x) - y
    losses = formulas.smooth_l1(difference, _smooth_l1_slope(difference, beta), beta / 2)
    return losses.sum() if summed else losses.to(x.dtype)


def smooth_l1_slopes(x: Tensor, y: Tensor, beta: float, scale: Tensor) -> Tensor:
    return (_smooth_l1_slope(widened(x) - y, beta) * scale).to(x.dtype)


def _smooth_l1_slope(difference: Tensor, beta: float) -> Tensor:
    return (difference / beta).clamp(-1, 1) if beta else difference.sign()


def add_rows(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    """[outer, len(positions), inner] summed into [outer, count, inner], in an order that repeats."""
    is_half = rows.dtype in (torch.float16, torch.bfloat16)
    values = rows.float() if is_half else rows
    zeros = values.new_zeros((rows.shape[0], count, rows.shape[2]))
    if rows.is_cuda:  # There `index_add` uses atomics, and this sorts. On the CPU it is the other way round.
        zeros.transpose(0, 1).index_put_((positions,), values.transpose(0, 1), accumulate=True)
        return zeros.to(rows.dtype)
    return (zeros.index_add if torch.is_grad_enabled() else zeros.index_add_)(1, positions, values).to(rows.dtype)
