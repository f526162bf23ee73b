"""The passes, with the signatures that `portable` gives them."""

from gradwright.nn.gpu.class_losses import one_hot, softmax_gradient, softmax_sums
from gradwright.nn.gpu.normalize import combine, sums
from gradwright.nn.gpu.smooth_l1 import smooth_l1_slopes, smooth_l1_values
from gradwright.nn.gpu.take import add_rows

__all__ = [
    "add_rows",
    "combine",
    "one_hot",
    "smooth_l1_slopes",
    "smooth_l1_values",
    "softmax_gradient",
    "softmax_sums",
    "sums",
]
