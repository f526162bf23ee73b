"""The list of cases, and the tensors that they are built from."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    name: str
    build: Callable
    truth: dict[str, str]


CASES: list[Case] = []

LEAVES_GRAPH = "bug: backward leaves the graph, so the second derivative is silently wrong"
SPIKE = "deliberate: forward is a step, and backward is a smooth surrogate"
STRAIGHT_THROUGH = "deliberate: backward passes grad_output through where forward is flat"


def case(name, build, /, **truth):
    """Add the case "package/function". `build()` returns the function followed by its arguments.

    Each keyword is a check that has something real to find, with the reason: a bug, a deliberate surrogate, or a
    solver's tolerance. A case without keywords is right. `second_order` is listed only where the first order is right.
    """
    CASES.append(Case(name, build, truth))


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def uniform(low, high, *shape):
    return torch.empty(shape).uniform_(low, high).requires_grad_()


def leaf(tensor):
    return tensor.detach().requires_grad_()


def spd(n):
    a = torch.randn(n, n)
    return leaf(a @ a.T / n + torch.eye(n))


def labels(classes, *shape):
    return torch.randint(classes, shape)
