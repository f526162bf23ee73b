"""Triton kernel libraries, through Triton's interpreter.

The interpreter's own bfloat16 arithmetic is wrong, which is no fault of these kernels.
"""

import torch
import triton
from common import LEAVES_GRAPH, case, labels, leaf, randn
from fla.modules import activations
from fla.modules.norm.l2norm import l2norm
from fla.modules.token_shift import token_shift
from fla.ops.hgrn import fused_recurrent_hgrn
from liger_kernel import ops
from liger_kernel.ops import layer_norm, rms_norm
from liger_kernel.transformers import functional as liger

# The interpreter has no libdevice, and no device to time an autotuner's choices on.
layer_norm.rsqrt = rms_norm.rsqrt = lambda x: triton.language.rsqrt(x)
triton.runtime.Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
triton.runtime.Autotuner.check_disk_cache = lambda self, key, configs, choose: choose()
triton.runtime.Autotuner._bench = lambda self, *args, **kwargs: [0.0]


def log_probs():
    return torch.randn(4, 7).log_softmax(-1)


def rope():
    angle = torch.randn(1, 3, 2).repeat(1, 1, 2)
    q, k = (leaf(torch.randn(1, 3, 2, 4).transpose(1, 2)) for _ in range(2))
    return liger.liger_rope, q, k, angle.cos(), angle.sin()


case(
    "liger-kernel/cross_entropy",
    lambda: (liger.liger_cross_entropy, randn(4, 7), labels(7, 4)),
    layout="bug: returns the logits as their gradient when their last stride is not 1",
    mutation="bug: forward overwrites the logits with their gradient",
    second_order=LEAVES_GRAPH,
)
case(
    "liger-kernel/rms_norm",
    lambda: (liger.liger_rms_norm, randn(4, 8), randn(8), 1e-6),
    mutation="deliberate: with the default in_place=True, backward overwrites grad_output",
    second_order=LEAVES_GRAPH,
)
case(
    "liger-kernel/layer_norm",
    lambda: (liger.liger_layer_norm, randn(4, 8), randn(8), randn(8), 1e-5),
    second_order=LEAVES_GRAPH,
)
case("liger-kernel/softmax", lambda: (liger.liger_softmax, randn(4, 7)), second_order=LEAVES_GRAPH)
case("liger-kernel/sparsemax", lambda: (liger.liger_sparsemax, randn(4, 7), -1), second_order=LEAVES_GRAPH)
case("liger-kernel/kl_div", lambda: (liger.liger_kl_div, leaf(log_probs()), log_probs().exp()))
case("liger-kernel/jsd", lambda: (liger.liger_jsd, leaf(log_probs()), log_probs()), second_order=LEAVES_GRAPH)
case("liger-kernel/relu_squared", lambda: (ops.LigerReLUSquaredFunction.apply, randn(4, 8)), second_order=LEAVES_GRAPH)
case(
    "liger-kernel/rope",
    rope,
    mutation="bug: forward rotates q and k in place without mark_dirty",
    second_order=LEAVES_GRAPH,
)
case("fla-core/l2norm", lambda: (l2norm, randn(4, 8)), second_order=LEAVES_GRAPH)
case("fla-core/swiglu", lambda: (activations.swiglu, randn(4, 8), randn(4, 8)), second_order=LEAVES_GRAPH)
case("fla-core/token_shift", lambda: (token_shift, randn(2, 3, 4)), second_order=LEAVES_GRAPH)
case(
    "fla-core/hgrn",
    lambda: (fused_recurrent_hgrn, randn(1, 4, 3), leaf(-torch.rand(1, 4, 3))),
    second_order=LEAVES_GRAPH,
)
