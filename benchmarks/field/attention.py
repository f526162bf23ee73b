"""Sparse attention, activations and probability."""

import entmax
import sparsemax
import torch
from common import LEAVES_GRAPH, case, labels, randn, uniform
from monai.networks.blocks.activation import MemoryEfficientSwish
from pyro.ops.special import safe_log
from pytorch_tabnet import sparsemax as tabnet
from torch_struct import SparseMaxSemiring
from transformers.models.bloom.modeling_bloom import GeLUFunction
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import SqrtBoundDerivative
from transformers.models.sew_d.modeling_sew_d import XDropout, XSoftmax

case("entmax/sparsemax", lambda: (entmax.sparsemax, randn(4, 7)))
case(
    "entmax/entmax15",
    lambda: (entmax.entmax15, randn(4, 7)),
    second_order="bug: the second derivative is NaN wherever the output has a zero",
)
case(
    "entmax/entmax_bisect",
    lambda: (entmax.entmax_bisect, randn(4, 7), uniform(1.2, 1.8, 4, 1)),
    second_order="bug: the second derivative is NaN wherever the output has a zero",
)
case("entmax/normmax_bisect", lambda: (entmax.normmax_bisect, randn(4, 7)))
case(
    "entmax/budget_bisect",
    lambda: (entmax.budget_bisect, randn(4, 7)),
    second_order="bug: the second derivative is NaN in a row whose outputs are all 0 or 1",
)
case("entmax/entmax15_loss", lambda: (entmax.entmax15_loss, randn(4, 7), labels(7, 4)), second_order=LEAVES_GRAPH)
case("sparsemax/sparsemax", lambda: (sparsemax.Sparsemax(), randn(4, 7)))
case(
    "pytorch-tabnet/sparsemax",
    lambda: (tabnet.sparsemax, randn(4, 7)),
    mutation="bug: forward subtracts each row's maximum from its input without mark_dirty",
)
case("pytorch-tabnet/entmoid15", lambda: (tabnet.entmoid15, randn(4, 7)))
case(
    "torch-struct/sparsemax_sum",
    lambda: (SparseMaxSemiring.sum, randn(4, 7)),
    gradient="bug: forward subtracts |w|, and backward is the gradient for |w|^2 / 2",
)
case("transformers/bloom_gelu", lambda: (GeLUFunction.apply, randn(4, 7)))
case("transformers/masked_softmax", lambda: (XSoftmax.apply, randn(4, 7), torch.ones(4, 7).tril().bool(), -1))
case("transformers/dropout", lambda: (XDropout.apply, randn(4, 7), 0.3))
case("transformers/bounded_sqrt", lambda: (SqrtBoundDerivative.apply, uniform(0.1, 1, 4, 7)))
case("monai/swish", lambda: (MemoryEfficientSwish(), randn(4, 7)))
case("pyro-ppl/safe_log", lambda: (safe_log, uniform(0.1, 1, 4, 7)))
