"""Quantisation and spiking networks."""

import torch
from brevitas.ops import autograd_ste_ops as brevitas
from brevitas_examples.bnn_pynq.models.losses import SqrHingeLoss
from common import SPIKE, STRAIGHT_THROUGH, case, randn
from norse.torch.functional.superspike import super_fn
from snntorch import surrogate as snntorch
from spikingjelly.activation_based import quantize
from spikingjelly.activation_based import surrogate as spikingjelly
from torchao.prototype.quantized_training.int8 import Int8QuantizedTrainingLinearWeight
from transformers.integrations.bitnet import ActQuant


def int8_linear():
    weight = Int8QuantizedTrainingLinearWeight.from_float(torch.randn(3, 8))
    return lambda x, bias: torch.nn.functional.linear(x, weight, bias), randn(4, 8), randn(3)


case("brevitas/round_ste", lambda: (brevitas.round_ste_impl, randn(4, 7)), gradient=STRAIGHT_THROUGH)
case("brevitas/clamp_ste", lambda: (brevitas.scalar_clamp_ste_impl, randn(4, 7), -1.0, 1.0), gradient=STRAIGHT_THROUGH)
case("brevitas/abs", lambda: (brevitas.abs_binary_sign_grad_impl, randn(4, 7)))
case(
    "brevitas/squared_hinge",
    lambda: (SqrHingeLoss(), randn(4, 7), torch.randn(4, 7).sign()),
    grad_output="bug: backward ignores grad_output",
    mutation="bug: backward resizes grad_output and overwrites it",
)
case("torchao/int8_linear", int8_linear)
case("transformers/bitnet_activation", lambda: (ActQuant.apply, randn(4, 7)), gradient=STRAIGHT_THROUGH)
case("spikingjelly/clamp", lambda: (quantize.clamp, randn(4, 7), -1.0, 1.0))
case("spikingjelly/sigmoid", lambda: (spikingjelly.Sigmoid(), randn(4, 7)), gradient=SPIKE)
case("snntorch/fast_sigmoid", lambda: (snntorch.fast_sigmoid(), randn(4, 7)), gradient=SPIKE)
case("snntorch/atan", lambda: (snntorch.atan(), randn(4, 7)), gradient=SPIKE)
case("norse/superspike", lambda: (super_fn, randn(4, 7)), gradient=SPIKE)
