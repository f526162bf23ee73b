"""Batch, group and instance normalisation: arguments and running statistics."""

import math

import torch
from torch import Tensor

from gradwright.nn import _torch
from gradwright.nn.backends import module_of, select
from gradwright.nn.geometry import accumulator, widened
from gradwright.nn.operators.arguments import integer, is_autocast, require_tensors
from gradwright.nn.operators.normalize import BATCH, normalize


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """See `torch.nn.functional.batch_norm`."""
    require_tensors({"input": input}, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    shape = input.shape
    if training and shape[0] * math.prod(shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm eps must be {'positive' if training else 'non-negative'}, but got {eps}")
    return _tracked(input, running_mean, running_var, weight, bias, training, momentum, eps, over_batch=True)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """See `torch.nn.functional.instance_norm`. The output keeps the input's memory format."""
    require_tensors({"input": input}, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if use_input_stats and math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    return _tracked(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps, over_batch=False)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """See `torch.nn.functional.group_norm`."""
    require_tensors({"input": input}, weight=weight, bias=bias)
    shape, num_groups = input.shape, integer("num_groups", num_groups)
    if len(shape) < 2:
        raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {len(shape)}")
    if shape[0] * shape[1] // num_groups * math.prod(shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")
    if num_groups < 0 or shape[1] % num_groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, but got input of shape "
            f"{list(shape)} and num_groups={num_groups}"
        )
    for parameter in (weight, bias):
        if parameter is not None and parameter.ndim != 1:
            raise RuntimeError(f"Expected weight and bias to be vectors, but got the shape {list(parameter.shape)}")
    if input.is_cuda and input.element_size() == 2 and is_autocast(input):  # as PyTorch's does there
        input = input.float()
    backend = select(input, weight, bias)
    weight, bias = _per_channel(input, backend, weight=weight, bias=bias)
    return normalize(input, weight, bias, None, num_groups, eps, backend)[0]


def _tracked(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    measure: bool, momentum: float, eps: float, over_batch: bool,
) -> Tensor:  # fmt: skip
    if input.ndim == 1 and not len(input):  # PyTorch takes this as a batch of nothing.
        return input.clone()
    channels = input.size(1)
    backend = select(input, weight, bias, running_mean, running_var)
    weight, bias = _per_channel(input, backend, weight=weight, bias=bias)
    if running_mean is None or running_var is None:
        if not measure:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        if running_mean is not running_var:
            raise ValueError("running_mean and running_var must either both be None or neither be None")
        return normalize(input, weight, bias, None, BATCH if over_batch else channels, eps, backend)[0]

    mean, variance = _per_channel(input, backend, running_mean=running_mean, running_var=running_var)
    assert mean is not None and variance is not None
    if (mean.requires_grad or variance.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("The running statistics require a gradient, and have none. Detach them.")
    if not measure:
        return normalize(input, weight, bias, torch.stack((mean, variance)), BATCH, eps, backend)[0]
    output, statistics = normalize(input, weight, bias, None, BATCH if over_batch else channels, eps, backend)
    if input.numel():
        measured = statistics if over_batch else statistics.view(4, -1, channels).mean(1)
        is_tracing = torch.compiler.is_compiling() or _torch.is_transformed()
        is_direct = backend != "portable" and mean is running_mean and variance is running_var
        if (
            is_direct
            and not (is_tracing or _torch.count_dispatch_modes())
            and mean.is_contiguous()
            and variance.is_contiguous()
        ):
            module_of(backend).track(mean, variance, measured, momentum)
        else:
            for running, values, row in ((running_mean, mean, 0), (running_var, variance, 3)):
                # As in PyTorch, autograd is not told, or a checkpoint that holds the statistics would refuse to run.
                target = running if is_tracing else running.data
                target.copy_(widened(values).lerp(measured[row].detach(), momentum).view(running.shape))
    return output


def _per_channel(input: Tensor, backend: str, **pair: Tensor | None) -> list[Tensor | None]:
    """Both as vectors of one dtype: the accumulating one, or the input's where a cast would cost a GPU a launch."""
    dtype = accumulator(input.dtype)
    if backend == "triton" and all(values is None or values.dtype is input.dtype for values in pair.values()):
        dtype = input.dtype
    vectors = []
    for name, values in pair.items():
        if values is not None:
            if values.numel() != input.shape[1]:
                raise RuntimeError(f"{name} should contain {input.shape[1]} elements not {values.numel()}")
            if values.dtype is not dtype:
                if values.dtype is not input.dtype and not is_autocast(input):
                    raise RuntimeError(f"The input is {input.dtype} and {name} is {values.dtype}. Cast one of them.")
                values = values.to(dtype)
            values = values if values.ndim == 1 else values.flatten()
        vectors.append(values)
    return vectors
