"""Habits of published packages and of PyTorch's own operators, each in a few lines."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo.faults import function, leaf, rule

import gradwright


def findings(fn, *args, **options):
    report = gradwright.check(fn, args, raise_exception=False, **options)
    assert report.verdict != "inconclusive"
    return {finding.check: finding for finding in report.findings}


def definite(size):
    a = torch.randn(size, size)
    return (a @ a.T + torch.eye(size)).requires_grad_()


def cholesky_solver(scale):
    def solve(a, b):
        return torch.cholesky_solve(b, torch.linalg.cholesky_ex(a).L.tril())

    def vjp(g, a, b):
        left = torch.linalg.cholesky(a).cholesky_inverse() @ g
        outer = left @ solve(a, b).T
        return -scale * (outer + outer.T) / 2, left

    return rule(solve, vjp)


def test_a_solver_that_reads_one_triangle():
    assert not findings(cholesky_solver(1), definite(5), leaf(5, 2), order=1)
    assert list(findings(cholesky_solver(1.01), definite(5), leaf(5, 2), order=1)) == ["gradient"]


def test_a_forward_that_warns_that_it_did_not_converge_has_refused():
    def divide(a, b):
        if not a.all():
            warnings.warn("no convergence", stacklevel=1)
        return b / a.where(a != 0, 1)

    def vjp(g, a, b):
        assert a.all()
        return -g * b / a**2, g / a

    assert not findings(rule(divide, vjp), (torch.rand(6) + 1).requires_grad_(), leaf(6), order=1)


def test_a_hidden_float32_hides_no_second_order_and_raises_no_alarm():
    def softplus(x):
        return torch.tensor(np.logaddexp(0, x.detach().numpy().astype(np.float32)).astype(float).sum())

    assert list(findings(rule(softplus, lambda g, x: g * x.detach().sigmoid(), once=False), leaf(4, 7))) == [
        "second_order"
    ]


def test_a_compiled_quantiser_is_a_surrogate():
    @torch.compile(backend="eager")
    def quantise(x):
        scale = 127 / x.abs().max()
        return (x * scale).round() / scale

    found = findings(rule(quantise, lambda g, x: g), leaf(4, 1024), only=["gradient"])
    assert "surrogate" in found["gradient"].cause


def test_a_write_that_moves_only_the_version_is_undeclared():
    shifts = function(lambda ctx, x: x.sub_(1) * 2, lambda ctx, g: g * 2)
    assert list(findings(shifts, leaf(3, 4))) == ["mutation"]


def test_a_grad_output_that_is_resized_and_overwritten(python):
    script = """
import torch, gradwright
from zoo.faults import function, leaf
fn = function(lambda ctx, x: x.sum(0, keepdim=True), lambda ctx, g: g.resize_(4).copy_(g[0] + 1) - 1)
(finding,) = gradwright.check(fn, (leaf(4),), only=["mutation"], raise_exception=False).findings
exec(finding.repro.replace("yours_0 = ...", "yours_0 = fn"))
"""
    assert "the fault is there" in python("-c", script).stderr


def test_a_solver_with_an_absolute_tolerance_gets_one_plain_finding():
    def vjp(g, x):
        total, term = torch.zeros_like(g), g
        while term.norm() > 1e-5 * g.numel() ** 0.5 and term.norm() > 0.02 * g.norm():
            total, term = total + term, term * x
        return total / (1 - x)

    x = (torch.rand(6) * 0.1 + 0.6).requires_grad_()
    found = findings(rule(lambda x: 1 / (1 - x), vjp), x, only=["gradient", "grad_output"])
    assert list(found) == ["gradient"] and "solver" in found["gradient"].cause


def test_indices_that_the_function_makes_for_each_size_let_it_shrink():
    def mirrored(x):
        return x[:, np.arange(x.shape[1])[::-1].copy()]

    report = gradwright.check(mirrored, (leaf(1, 50_000),))
    assert "sizes" in report.ran


def test_an_audit_of_a_function_that_also_reaches_its_parameters_through_a_module():
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x, *parameters):
            ctx.module, ctx.x = module, x
            return module(x)

        @staticmethod
        def backward(ctx, g):
            with torch.enable_grad():
                return None, None, *torch.autograd.grad(ctx.module(ctx.x), list(ctx.module.parameters()), g)

    layer = nn.Linear(3, 2)
    with gradwright.audit(layer) as report:
        Adjoint.apply(layer, torch.randn(4, 3), *layer.parameters()).sum().backward()
    assert {operator.name: operator.status for operator in report.operators}["Adjoint"] == "pass"


def unpool(x, indices):
    return F.max_unpool1d(x, indices, 2)


RIGHT = {
    "zeros without memory": lambda: (torch.sgn, leaf(3, 4)),
    "complex32": lambda: (torch.Tensor.chalf, leaf(3, 4)),
    "a masked gradient": lambda: (lambda x: x.to_sparse().to_dense(), leaf(3, 4)),
    "places that must differ": lambda: (unpool, leaf(1, 1, 3), torch.tensor([[[1, 2, 5]]])),
    "no output to show a singularity": lambda: (lambda a, b: b[:0] * (1 / a).sum(), leaf(5), leaf(4)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_it_passes(name):
    assert not findings(*RIGHT[name](), only=["gradient", "second_order", "values", "indices", "mutation"])


@pytest.mark.parametrize("error", [0.0, 0.01])
def test_a_large_model_is_judged_in_every_layer_and_left_as_it_was(error):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(5)))
    off = rule(torch.clone, lambda g, w: g * (1 + error))
    model[3].forward = lambda x: F.linear(x, off(model[3].weight), model[3].bias)
    before = [parameter.clone() for parameter in model.parameters()]
    found = findings(model, torch.randn(2, 1024), only=["gradient", "layout", "mutation"])
    assert [finding.input for finding in found.values()] == ["3.weight"] * bool(error)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_backward_that_accumulates_the_gradients_of_parameters(factor):
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            ctx.save_for_backward(x)
            return layer(x)

        @staticmethod
        def backward(ctx, g):
            assert torch.autograd._is_checkpoint_valid()
            x = ctx.saved_tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                ctx.layer(x).backward(g * factor)
            return x.grad / factor, None

    layer, x = torch.nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    layer.weight.grad = torch.ones(3, 3)
    options = {"only": ["gradient", "reentrant"], "raise_exception": False}
    report = gradwright.check(lambda x, layer: Recompute.apply(x, layer).tanh(), (x, layer), **options)
    assert [finding.input for finding in report.findings] == ([] if factor == 1 else ["layer.weight"])
    assert gradwright.check(lambda x: Recompute.apply(x, layer), (x,), **options).verdict == "pass"
    assert torch.equal(layer.weight.grad, torch.ones(3, 3)) and layer.bias.grad is None


def test_a_forward_that_refuses_every_step_is_quoted():
    def entropy(p):
        assert abs(p.sum() - 1) < 1e-13, "p must sum to one"
        return (p * p.log()).sum()

    p = torch.tensor([0.25, 0.25, 0.5], dtype=torch.float64, requires_grad=True)
    assert "p must sum to one" in gradwright.check(entropy, (p,), only=["gradient"], raise_exception=False).undecided
