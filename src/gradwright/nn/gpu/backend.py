"""The primitives that this backend runs whole, and the pass that `put` asks for."""

from gradwright.nn.gpu.class_losses import picked_loss, picked_loss_backward, softmax_loss, softmax_loss_backward
from gradwright.nn.gpu.normalize import normalize, normalize_backward, normalize_double_backward, track
from gradwright.nn.gpu.smooth_l1 import smooth_l1, smooth_l1_backward
from gradwright.nn.gpu.take import add_rows, flat_positions

__all__ = [
    "add_rows",
    "flat_positions",
    "normalize",
    "normalize_backward",
    "normalize_double_backward",
    "picked_loss",
    "picked_loss_backward",
    "smooth_l1",
    "smooth_l1_backward",
    "softmax_loss",
    "softmax_loss_backward",
    "track",
]
