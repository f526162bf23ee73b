"""The losses over classes. Cross entropy reads the logits once in forward and once in backward."""

import math

import torch
from torch import Tensor

from gradwright.nn.cpu import class_kernels as kernels
from gradwright.nn.cpu.memory import TOKENS, address, dense, dense_or_none, empty, empty_like, scalar
from gradwright.nn.geometry import accumulator, is_channels_last
from gradwright.nn.operators.class_losses import require_classes

Optional = Tensor | None


def picked_loss(
    x: Tensor, target: Tensor, weight: Optional, ignore_index: int, reduction: str, dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor]:
    wide, count, classes = accumulator(x.dtype), target.numel(), x.shape[1]
    if x.ndim != 2 or x.is_neg():
        x = x.resolve_neg().reshape(x.shape[0], classes, -1)
    target, weight = dense(target, torch.int64), dense_or_none(weight, wide)
    losses = empty(target.shape, wide) if reduction == "none" else None
    addresses = (x.data_ptr(), target.data_ptr(), address(weight), address(losses))
    strides = (*x.stride(), 0)[:3]
    sums = kernels.pick(
        count, 4 * count, TOKENS[x.dtype], *addresses, classes, count // x.shape[0], *strides, ignore_index
    )
    return _reduced(sums, losses, reduction, dtype, wide, target, classes, ignore_index)


def picked_loss_backward(
    g: Tensor, target: Tensor, weight: Optional, total: Tensor, count: int, dtype: torch.dtype, channels_last: bool,
    ignore_index: int, reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    shape, wide = target.shape, total.dtype
    gradient = empty((shape[0], count, *shape[1:]), dtype, channels_last)
    target, weight = dense(target, torch.int64), dense_or_none(weight, wide)
    each, scale = _scales(g, total, reduction)
    tasks, positions = _tasks(gradient, channels_last)
    addresses = (gradient.data_ptr(), target.data_ptr(), address(weight), address(each))
    kernels.unpick(tasks, gradient.numel(), TOKENS[dtype], *addresses, scale, count, positions, ignore_index)
    return gradient


def softmax_loss(
    x: Tensor, target: Tensor, weight: Optional, ignore_index: int, smoothing: float, reduction: str,
    dtype: torch.dtype, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    last, wide, (samples, classes, *rest) = is_channels_last(x), accumulator(x.dtype), x.shape
    x, target, weight, addresses = _operands(x, target, weight, last)
    losses = empty((samples, *rest), wide) if reduction == "none" else None
    statistics = empty((2, samples, math.prod(rest)), wide)
    tasks, positions = _tasks(x, last)
    sizes = (classes, positions, x.numel() // classes, ignore_index, float(smoothing))
    sums = kernels.softmax(
        tasks,
        2 * x.numel(),
        TOKENS[x.dtype],
        TOKENS.get(target.dtype, TOKENS[x.dtype]),
        *addresses,
        statistics.data_ptr(),
        address(losses),
        *sizes,
    )
    return *_reduced(sums, losses, reduction, dtype, wide, target, classes, ignore_index), statistics


def softmax_loss_backward(
    g: Tensor, x: Tensor, target: Tensor, weight: Optional, total: Tensor, statistics: Tensor, ignore_index: int,
    smoothing: float, reduction: str, backend: str,
) -> Tensor:  # fmt: skip
    last, classes, statistics = is_channels_last(x), x.shape[1], dense(statistics, total.dtype)
    x, target, weight, addresses = _operands(x, target, weight, last)
    each, scale = _scales(g, total, reduction)
    gradient = empty_like(x)
    tasks, positions = _tasks(x, last)
    tokens = (TOKENS[x.dtype], TOKENS.get(target.dtype, TOKENS[x.dtype]))
    sizes = (classes, positions, x.numel() // classes, ignore_index, float(smoothing))
    kernels.softmax_backward(
        tasks,
        2 * x.numel(),
        *tokens,
        *addresses,
        statistics.data_ptr(),
        address(each),
        scale,
        gradient.data_ptr(),
        *sizes,
    )
    return gradient


def _operands(
    x: Tensor, target: Tensor, weight: Optional, last: bool
) -> tuple[Tensor, Tensor, Optional, tuple[int, ...]]:
    """The dense tensors, which must outlive the kernel, and the addresses of x, classes, probabilities and weights."""
    x, weight = dense(x, x.dtype, last), dense_or_none(weight, accumulator(x.dtype))
    if target.dtype is torch.int64:
        target = dense(target, torch.int64)
        return x, target, weight, (x.data_ptr(), target.data_ptr(), 0, address(weight))
    target = dense(target, target.dtype, last)
    return x, target, weight, (x.data_ptr(), 0, target.data_ptr(), address(weight))


def _tasks(x: Tensor, last: bool) -> tuple[int, int]:
    """The number of tasks, and of the positions that lie between one class and the next."""
    positions = 1 if last or x.ndim == 2 else math.prod(x.shape[2:])
    return x.numel() // (x.shape[1] * positions) * -(-positions // kernels.TILE), positions


def _scales(g: Tensor, total: Tensor, reduction: str) -> tuple[Optional, float]:
    if reduction == "none":
        return dense(g, total.dtype), 1.0
    divisor = total.item() if reduction == "mean" else 1.0
    return None, g.item() / divisor if divisor else 0.0


def _reduced(
    sums: tuple[float, float, float], losses: Optional, reduction: str, dtype: torch.dtype, wide: torch.dtype,
    target: Tensor, classes: int, ignore_index: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    loss, total, outside = sums
    if outside:
        require_classes(target, ignore_index, classes)
    if losses is None:
        losses = scalar(loss if reduction == "sum" else loss / total if total else math.nan, wide)
    return losses if dtype is wide else losses.to(dtype), scalar(1 if reduction == "none" else total, wide)
