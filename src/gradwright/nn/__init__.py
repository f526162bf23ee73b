"""Drop-in operators, with their derivatives written out. Nothing here imports the checker."""

from gradwright.nn import functional
from gradwright.nn.backends import backend
from gradwright.nn.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Bilinear,
    CrossEntropyLoss,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    NLLLoss,
    SmoothL1Loss,
    convert,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Bilinear",
    "CrossEntropyLoss",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "NLLLoss",
    "SmoothL1Loss",
    "backend",
    "convert",
    "functional",
]
