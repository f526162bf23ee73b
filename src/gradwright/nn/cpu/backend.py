"""The primitives that this backend runs whole, in one or two passes."""

from gradwright.nn.cpu.class_losses import picked_loss, picked_loss_backward, softmax_loss, softmax_loss_backward
from gradwright.nn.cpu.normalize import normalize, normalize_backward, normalize_double_backward, track
from gradwright.nn.cpu.smooth_l1 import smooth_l1, smooth_l1_backward
from gradwright.nn.cpu.take import flat_positions, put, take

__all__ = [
    "flat_positions",
    "normalize",
    "normalize_backward",
    "normalize_double_backward",
    "picked_loss",
    "picked_loss_backward",
    "put",
    "smooth_l1",
    "smooth_l1_backward",
    "softmax_loss",
    "softmax_loss_backward",
    "take",
    "track",
]
