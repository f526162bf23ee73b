"""The arithmetic that every backend shares. It takes tensors, and Numba and Triton compile it for their own values."""

from typing import Any

Value = Any

# A normalisation has the unit u = (x - mean) * rstd over each group, and <k> is the mean of k over the group.
# The derivative of u is the symmetric map
#
#     P(k) = rstd * (k - <k> - u * <k u>),
#
# so backward is P(h) with h = weight * g. Every result is linear in u, g and v, with one coefficient per channel.
# Fixed statistics are the same with each <k> at zero.


def projection(rstd: Value, mean_k: Value, mean_ku: Value) -> tuple[Value, Value]:
    """P(k) = rstd * k + slope * u + offset. Returns the slope and the offset."""
    return -rstd * mean_ku, -rstd * mean_k


def curvature(
    rstd: Value, v: Value, vu: Value, h: Value, hu: Value, vh: Value, pg: Value, pgu: Value
) -> tuple[Value, Value, Value, Value]:
    """The gradient by x of sum(v * P(h)) + sum(p * g * u), given the group means that the arguments name.

    It is P(k) - rstd^2 * (<v h> - <v><h> - <v u><h u>) * u, with k = p g - rstd * (<h u> v + <v u> h).
    Returns what it adds to rstd * p * g: the coefficients of v, of h, of u, and the offset.
    """
    square = rstd * rstd
    slope = square * (3 * vu * hu + v * h - vh) - rstd * pgu
    offset = square * (hu * v + vu * h) - rstd * pg
    return -square * hu, -square * vu, slope, offset


# Cross entropy is the sum over classes of t * (logsumexp(x) - x). A class index puts `keep` times its weight on one
# class; probabilities and label smoothing spread t over all of them.


def spread_target(weight: Value, probability: Value, keep: Value, spread: Value) -> Value:
    return weight * (keep * probability + spread)


def softmax_slope(exponential: Value, mass_over_sum: Value, target: Value) -> Value:
    """The loss's derivative by one logit. The mass is the sum of t."""
    return exponential * mass_over_sum - target


def smooth_l1(difference: Value, slope: Value, half_beta: Value) -> Value:
    """The loss, given its slope, which is difference / beta clamped to [-1, 1]."""
    return slope * (difference - half_beta * slope)
