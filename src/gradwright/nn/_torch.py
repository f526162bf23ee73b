"""Every use that the operators make of PyTorch's private API."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.nn import _reduction

_has_functorch = torch._C._are_functorch_transforms_active
_has_key = torch._C._dispatch_tls_is_dispatch_key_included
_LEGACY_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")
_is_jit_tracing = torch._C._is_tracing

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
legacy_reduction = _reduction.legacy_get_string
assert_async = torch._assert_async


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def current_cuda_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_transformed() -> bool:
    """Whether `torch.func`, forward mode, batched gradients or `jit.trace` is at work. They need plain operators."""
    if _has_functorch() or forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_dynamo_compiling() and (_has_key(_LEGACY_VMAP) or _is_jit_tracing())


def has_values(tensor: torch.Tensor) -> bool:
    """Whether Python can branch on the tensor."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_fake(tensor))
