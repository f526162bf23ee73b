"""The operators, with the signatures of `torch.nn.functional`."""

from gradwright.nn.operators.bilinear import bilinear
from gradwright.nn.operators.classification import cross_entropy, nll_loss
from gradwright.nn.operators.indexing import index
from gradwright.nn.operators.normalization import batch_norm, group_norm, instance_norm
from gradwright.nn.operators.smooth_l1 import smooth_l1_loss

__all__ = [
    "batch_norm",
    "bilinear",
    "cross_entropy",
    "group_norm",
    "index",
    "instance_norm",
    "nll_loss",
    "smooth_l1_loss",
]
