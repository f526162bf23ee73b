"""Small models for `gradwright.audit`. Each case returns a model and its input; the truth is by custom function."""

import brevitas.nn
import entmax
import pytorch_wavelets
import snntorch
import torch
from common import SPIKE, STRAIGHT_THROUGH, case
from liger_kernel.transformers import LigerRMSNorm, LigerSoftmax
from solvers import ODE
from torch import nn


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.neuron, self.last = nn.Linear(8, 6), snntorch.Leaky(beta=0.9), nn.Linear(6, 3)

    def forward(self, x):
        potential, spikes = self.neuron.reset_mem(), 0
        for step in x:
            spike, potential = self.neuron(self.first(step), potential)
            spikes = spikes + spike
        return self.last(spikes)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.weights = nn.Linear(8, 12), entmax.Entmax15()

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.weights(q @ k.mT) @ v


class Wavelet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.dwt = nn.Conv2d(1, 2, 3), pytorch_wavelets.DWTForward(wave="db2", mode="symmetric")

    def forward(self, x):
        low, (high,) = self.dwt(self.conv(x))
        return low + high.sum(2)


def quantised():
    layers = brevitas.nn.QuantLinear(8, 6, weight_bit_width=4), brevitas.nn.QuantReLU(bit_width=4), nn.Linear(6, 3)
    return nn.Sequential(*layers), torch.randn(4, 8)


def liger():
    return nn.Sequential(nn.Linear(8, 8), LigerRMSNorm(8), nn.Linear(8, 5), LigerSoftmax()), torch.randn(4, 8)


case("audit/spiking", lambda: (Spiking(), torch.randn(5, 4, 8)), ATan=SPIKE)
case("audit/quantised", quantised, RoundSteFn=STRAIGHT_THROUGH)
case("audit/neural_ode", lambda: (nn.Sequential(nn.Linear(8, 3), ODE(), nn.Linear(3, 3)), torch.randn(4, 8)))
case("audit/entmax_attention", lambda: (Attention(), torch.randn(2, 5, 8)))
case("audit/liger", liger)
case(
    "audit/wavelet",
    lambda: (Wavelet(), torch.randn(2, 1, 12, 12)),
    AFB2D="bug: backward is not the adjoint of the symmetric padding",
)
