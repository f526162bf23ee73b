"""A softplus with a hand-written backward: once with a planted mistake, and once without."""

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable


class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x).mean()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        return x.sigmoid() / max(x.numel(), 1)


class Fixed(Wrong):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        return grad_output * x.sigmoid() / max(x.numel(), 1)
