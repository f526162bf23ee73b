"""PyTorch's modules with our operators inside. They add no state, so checkpoints load both ways."""

from typing import TypeVar

from torch import Tensor, nn

from gradwright.nn import functional

M = TypeVar("M", bound=nn.Module)


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        momentum = self.momentum or 0.0
        is_tracking = self.training and self.track_running_stats
        if is_tracking and (seen := self.num_batches_tracked) is not None:
            seen.add_(1)
            if self.momentum is None:  # a plain average of all batches
                momentum = 1 / float(seen)
        mean, variance = (self.running_mean, self.running_var) if is_tracking or not self.training else (None, None)
        measure = self.training or (mean is None and variance is None)
        return functional.batch_norm(input, mean, variance, self.weight, self.bias, measure, momentum, self.eps)


class _InstanceNorm(nn.modules.instancenorm._InstanceNorm):
    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        measure = self.training or not self.track_running_stats
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        return functional.instance_norm(input, *state, measure, self.momentum or 0.0, self.eps)


class BatchNorm1d(_BatchNorm, nn.BatchNorm1d):
    """See `torch.nn.BatchNorm1d`."""


class BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    """See `torch.nn.BatchNorm2d`."""


class BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    """See `torch.nn.BatchNorm3d`."""


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """See `torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """See `torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """See `torch.nn.InstanceNorm3d`."""


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class Bilinear(nn.Bilinear):
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return functional.bilinear(input1, input2, self.weight, self.bias)


class NLLLoss(nn.NLLLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            input, target, self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        )


class SmoothL1Loss(nn.SmoothL1Loss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


_NORMS = (BatchNorm1d, BatchNorm2d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, GroupNorm)
_OURS = {getattr(nn, ours.__name__): ours for ours in (*_NORMS, Bilinear, NLLLoss, CrossEntropyLoss, SmoothL1Loss)}


def convert(model: M) -> M:
    """Switch the model's modules to ours, in place, and return it.

    Each keeps its identity, and with it its parameters, hooks and `state_dict` keys. A subclass is left alone, since it
    may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"A {type(model).__name__} is no module. Pass the model itself.")
    for module in model.modules():
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
    return model
