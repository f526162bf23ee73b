"""`smooth_l1_loss` and its derivative."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gradwright.nn import portable
from gradwright.nn.backends import select
from gradwright.nn.geometry import accumulator, widened
from gradwright.nn.operators.arguments import is_autocast, reduction_of, require_tensors
from gradwright.nn.primitive import primitive


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """See `torch.nn.functional.smooth_l1_loss`."""
    require_tensors({"input": input, "target": target})
    reduction = reduction_of(size_average, reduce, reduction)
    if not beta >= 0:
        raise RuntimeError("smooth_l1_loss does not support negative values for beta.")
    dtype = torch.promote_types(input.dtype, target.dtype)
    wide = accumulator(dtype)
    result = wide if dtype is not wide and is_autocast(input) else dtype
    if input.dtype is not target.dtype or (result is not dtype and reduction == "none"):
        input, target = input.to(result), target.to(result)
    if target.shape != input.shape:
        message = f"The target's size {target.shape} differs from the input's {input.shape}, so they are broadcast."
        if not torch.compiler.is_compiling():
            warnings.warn(message, stacklevel=2)
        input, target = torch.broadcast_tensors(input, target)
    if wide is torch.float32 or beta > 1e300:  # Rounded to 0 or to infinity, beta would make a NaN.
        beta = min(beta, 1e38) if beta > 1e-38 else 0.0
    return smooth_l1(input, target, float(beta), reduction, result, select(input, target))


@primitive("(Tensor x, Tensor y, float beta, str reduction, ScalarType dtype, str backend) -> Tensor")
def smooth_l1(x: Tensor, y: Tensor, beta: float, reduction: str, dtype: torch.dtype, backend: str) -> Tensor:
    """A sum or a mean comes in `dtype`."""
    values = portable.smooth_l1_values(x, y, beta, reduction != "none")
    return (
        _like(x, values) if reduction == "none" else (values / x.numel() if reduction == "mean" else values).to(dtype)
    )


@primitive("(Tensor g, Tensor x, Tensor y, float beta, str reduction, str backend) -> Tensor")
def smooth_l1_backward(g: Tensor, x: Tensor, y: Tensor, beta: float, reduction: str, backend: str) -> Tensor:
    scale = widened(g) / max(x.numel(), 1) if reduction == "mean" else g
    return _like(x, portable.smooth_l1_slopes(x, y, beta, scale))


def _like(x: Tensor, values: Tensor) -> Tensor:
    """Every backend gives the strides that `empty_like` does, since a compiled graph relies on them."""
    if torch.is_grad_enabled() or values.stride() == torch.empty_like(x, device="meta").stride():
        return values
    return torch.empty_like(x).copy_(values)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.options = (inputs[2], inputs[3], inputs[5])


def _derivative(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    gradient = smooth_l1_backward(g, *ctx.saved_tensors, *ctx.options)
    return gradient, -gradient if ctx.needs_input_grad[1] else None, None, None, None, None


smooth_l1.differentiate(_save, _derivative)
