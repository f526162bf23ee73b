"""What is particular to a GPU: it rounds to TF32, and a kernel that fails leaves it unusable for the whole process."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.tensors import epsilon
from gradwright.errors import DeviceLost, describe

# Where the CPU raises for an index or a probability out of range, these fail an assertion on the device.
_ASSERTING = """
    index index_put index_select index_add index_copy index_fill index_reduce gather scatter scatter_add scatter_reduce
    take put masked_scatter embedding _embedding_bag _embedding_bag_forward_only repeat_interleave segment_reduce
    max_unpool2d max_unpool3d nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward
    binary_cross_entropy bernoulli multinomial poisson _assert_async
"""
ASSERTING = frozenset(name + in_place for name in _ASSERTING.split() for in_place in ("", "_"))
_CUDNN = re.compile("convolution|_cudnn_rnn")
_CUBLAS = re.compile("mm(_|$)|linalg|linear|dist|conv|rnn|solve|inverse|affine_grid")


def rounding_of(op: _torch.Operator, tensor: Tensor) -> float:
    """The epsilon to which the operator computes this tensor. TF32 has the digits of float16."""
    if tensor.is_cuda and tensor.dtype in (torch.float32, torch.complex64):
        name = _torch.operator_name(op)
        if _CUDNN.search(name) or (_CUBLAS.search(name) and torch.backends.cuda.matmul.fp32_precision == "tf32"):
            return epsilon(torch.float16)
    return epsilon(tensor.dtype)


class Rehearsal(_torch.OperatorMode):
    """Tries such a call on the CPU first, so that a variation of ours is refused and the device survives."""

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _torch.operator_name(op) in ASSERTING:
            with _torch.ordinary_dispatch(), suppress(NotImplementedError), torch.random.fork_rng([]):
                cpu_args, cpu_kwargs = _torch.tree_map(_on_cpu, (args, kwargs))
                op(*cpu_args, **cpu_kwargs)
        return op(*args, **kwargs)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    return None if isinstance(value, torch.Generator) else value


def wait_for(devices: set[torch.device]) -> None:
    """Kernels run behind Python's back, and a failure must surface in the pass that caused it."""
    for device in devices:
        if device.type in ("cuda", "xpu", "mps"):
            torch.accelerator.synchronize(device)


def require_alive(devices: set[torch.device], step: str) -> None:
    for device in devices:
        try:
            torch.zeros(1, device=device).cpu()
        except RuntimeError as error:
            raise DeviceLost(step, describe(error)) from error
