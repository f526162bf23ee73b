"""`nll_loss` and `cross_entropy`: their arguments."""

import torch
from torch import Tensor

from gradwright.nn.backends import is_tiny, select
from gradwright.nn.geometry import accumulator
from gradwright.nn.operators.arguments import integer, is_autocast, reduction_of, require_tensors
from gradwright.nn.operators.class_losses import picked_loss, softmax_loss


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """See `torch.nn.functional.nll_loss`. A mean with no weight in it is NaN, and its gradient is 0."""
    require_tensors({"input": input, "target": target}, weight=weight)
    reduction, ignore_index = reduction_of(size_average, reduce, reduction), integer("ignore_index", ignore_index)
    if weight is None and input.ndim == 2 and is_tiny(input):  # PyTorch's faults need weights or more dimensions.
        return torch.nn.functional.nll_loss(input, target, ignore_index=ignore_index, reduction=reduction)
    backend = select(input, target, weight)
    x, classes = _with_classes(input, target)
    arguments = (x, classes, _class_weights(x, weight), ignore_index, reduction, _result_type(x, x.dtype))
    return _finished(picked_loss(*arguments, backend)[0], input)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """See `torch.nn.functional.cross_entropy`. A mean with no weight in it is NaN, and its gradient is 0."""
    require_tensors({"input": input, "target": target}, weight=weight)
    reduction, ignore_index = reduction_of(size_average, reduce, reduction), integer("ignore_index", ignore_index)
    backend = select(input, target, weight)
    if label_smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if input.ndim == 0:
        raise RuntimeError("The input has no dimension for the classes. Give it at least one.")
    options = (ignore_index, max(float(label_smoothing), 0.0), reduction)
    if target.shape != input.shape:
        x, target = _with_classes(input, target)
        arguments = (x, target, _class_weights(x, weight), *options, _result_type(x, x.dtype))
        return _finished(softmax_loss(*arguments, backend)[0], input)

    if not target.is_floating_point():
        raise RuntimeError(f"Expected floating point type for target with class probabilities, got {target.dtype}")
    if ignore_index >= 0:
        raise RuntimeError("ignore_index is not supported for floating point target")
    x, target = (input, target) if input.ndim > 1 else (input[None], target[None])
    # The result has the widest of the dtypes, as in PyTorch.
    dtype = torch.promote_types(torch.promote_types(x.dtype, target.dtype), x.dtype if weight is None else weight.dtype)
    if accumulator(dtype) is not accumulator(x.dtype):
        x = x.to(dtype)
    arguments = (x, target, _class_weights(x, weight, are_factors=True), *options, _result_type(x, dtype))
    if target.requires_grad or (weight is not None and weight.requires_grad):
        return _finished(softmax_loss.definition(*arguments, "portable")[0], input)
    return _finished(softmax_loss(*arguments, backend)[0], input)


def _with_classes(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The input with a batch dimension, and a class for each of its positions."""
    shape, wanted = input.shape, target.shape
    if len(shape) != 2 or len(wanted) != 1 or shape[0] != wanted[0]:
        if not shape:
            raise ValueError("Expected 1 or more dimensions (got 0)")
        if len(shape) == 1:
            if len(wanted) > 1:
                raise RuntimeError("0D or 1D target tensor expected, multi-target not supported")
            if target.numel() != 1:
                raise ValueError(f"For 1D input, 1D target must have size 1, but got target size: {wanted[0]}")
            input, target = input[None], target.reshape(1)
        elif shape[0] != (wanted[0] if wanted else 0):
            batch = wanted[0] if wanted else 0
            raise ValueError(f"Expected input batch_size ({shape[0]}) to match target batch_size ({batch}).")
        elif len(wanted) != len(shape) - 1 or wanted[1:] != shape[2:]:
            raise RuntimeError(f"Expected target size {[shape[0], *shape[2:]]}, got {list(wanted)}")
    if target.dtype is not torch.int64:
        if target.dtype is not torch.uint8:
            raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype}")
        target = target.long()
    return input, target


def _class_weights(x: Tensor, weight: Tensor | None, are_factors: bool = False) -> Tensor | None:
    """With probabilities for a target, PyTorch only multiplies by them, so they may be integers, or be learnt."""
    dtype = accumulator(x.dtype)
    if weight is None:
        return None
    if weight.shape != x.shape[1:2]:
        raise RuntimeError(
            f"weight tensor should be defined either for all {x.shape[1]} classes or no classes but got weight tensor "
            f"of shape: {list(weight.shape)}"
        )
    if weight.is_complex() or not (weight.is_floating_point() or are_factors):
        raise RuntimeError(f"The class weights are {weight.dtype}. Cast them to {x.dtype}.")
    if weight.requires_grad and not are_factors and torch.is_grad_enabled():
        raise RuntimeError("The class weights require a gradient, and have none. Detach them.")
    return weight if weight.dtype is dtype else weight.to(dtype)


def _result_type(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    return accumulator(x.dtype) if is_autocast(x) else dtype


def _finished(loss: Tensor, input: Tensor) -> Tensor:
    return loss.reshape(()) if input.ndim == 1 else loss
