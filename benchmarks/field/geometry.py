"""Rotations, Lie groups and vision."""

import kornia
import pypose
import roma
from common import LEAVES_GRAPH, case, labels, randn
from e3nn.math import soft_unit_step
from kornia.geometry.epipolar.essential import _NullSpaceBasis


def null_space_projector(x):
    basis = _NullSpaceBasis.apply(x)[0]
    return basis @ basis.mT


def focal(logits, target):
    return kornia.losses.focal_loss(logits, target, alpha=0.5, reduction="mean")


case("roma/special_procrustes", lambda: (roma.special_procrustes, randn(2, 3, 3)))
case(
    "roma/procrustes_regularized",
    lambda: (lambda m: roma.procrustes(m, regularization=0.1), randn(2, 3, 3)),
    grad_output="deliberate: backward adds regularization * (M - R), whatever grad_output is",
)
case("pypose/so3_exp_log", lambda: (lambda a: pypose.so3(a).Exp().Log().tensor(), randn(2, 3)))
case(
    "pypose/se3_act",
    lambda: (lambda a, p: pypose.se3(a).Exp().Act(p), randn(2, 6), randn(2, 3)),
    second_order=LEAVES_GRAPH,
)
case(
    "pypose/sim3_act",
    lambda: (lambda a, p: pypose.sim3(a).Exp().Act(p), randn(2, 7), randn(2, 3)),
    gradient="bug: the Jacobian of Exp is a series cut at six terms, about 1% off on unit normal inputs",
)
case(
    "pypose/so3_mul",
    lambda: (lambda a, b: (pypose.so3(a).Exp() * pypose.so3(b).Exp()).matrix(), randn(2, 3), randn(2, 3)),
    second_order=LEAVES_GRAPH,
)
case("e3nn/soft_unit_step", lambda: (soft_unit_step, randn(12)))
case(
    "kornia/null_space",
    lambda: (null_space_projector, randn(1, 5, 9)),
    sizes="deliberate: documented to be NaN with fewer than five rows, though forward is smooth",
    second_order=LEAVES_GRAPH,
)
case("kornia/focal_loss", lambda: (focal, randn(2, 3, 4, 4), labels(3, 2, 4, 4)))
