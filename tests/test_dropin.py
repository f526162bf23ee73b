import inspect

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError
from zoo.faults import FAULTS, rule

import gradwright


def wide(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def outcome(checker, *args, **options):
    try:
        return checker(*args, **options)
    except Exception as error:
        return type(error)


def planted(name, bug):
    fn, args = FAULTS[name][1](bug)
    return fn, tuple(x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_() for x in args)


def closure():
    layer = torch.nn.Linear(3, 2).double()
    x = torch.randn(4, 3).double()
    return lambda weight: layer(x), layer.weight


FORWARD = {"check_forward_ad": True, "check_batched_forward_grad": True, "check_batched_grad": True}
FORWARD_ONLY = {"check_forward_ad": True, "check_backward_ad": False}
OFF = rule(torch.sin, lambda g, x: g * x.cos() * 1.01)
CASES = {
    "right": (lambda: (torch.sin, wide(3)), {}, True),
    "wrong": (lambda: (OFF, wide(3)), {}, GradcheckError),
    "wrong, quietly": (lambda: (OFF, wide(3)), {"raise_exception": False}, False),
    "within a loose tolerance": (lambda: (OFF, wide(3)), {"rtol": 0.05}, True),
    "complex": (lambda: planted("complex_product_forgets_conjugate", False), {}, True),
    "complex, wrong": (lambda: planted("complex_product_forgets_conjugate", True), {}, GradcheckError),
    "not reentrant": (lambda: planted("backward_overwrites_its_stash", True), {}, GradcheckError),
    "forward and batched": (lambda: (torch.mul, [wide(3), wide(3, dtype=torch.cdouble)]), FORWARD, True),
    "wrong jvp": (lambda: planted("jvp_drops_the_second_tangent", True), FORWARD, GradcheckError),
    "jvp alone": (lambda: planted("jvp_drops_the_second_tangent", False), FORWARD_ONLY, True),
    "wrong jvp alone": (lambda: planted("jvp_drops_the_second_tangent", True), FORWARD_ONLY, GradcheckError),
    "no jvp": (lambda: (rule(torch.sin, lambda g, x: g * x.cos()), wide(3)), FORWARD, NotImplementedError),
    "cannot be batched": (
        lambda: (rule(torch.sum, lambda g, x: torch.full_like(x, g.item())), wide(3)),
        {"check_batched_grad": True},
        GradcheckError,
    ),
    "sparse": (
        lambda: (lambda x: x.to_dense(masked_grad=False), torch.eye(3).double().to_sparse().requires_grad_()),
        {},
        True,
    ),
    "sparse, masked": (
        lambda: (torch.sparse.sum, torch.eye(3).double().to_sparse().requires_grad_()),
        {"masked": True},
        True,
    ),
    "sparse, not masked": (
        lambda: (torch.sparse.sum, torch.eye(3).double().to_sparse().requires_grad_()),
        {},
        GradcheckError,
    ),
    "compressed": (
        lambda: (lambda x: x.to_dense(masked_grad=False), torch.eye(3).double().to_sparse_csr().requires_grad_()),
        {},
        True,
    ),
    "an input reached through a closure": (closure, {}, True),
    "no graph": (lambda: (lambda x: x.detach().sin(), wide(3)), {}, GradcheckError),
    "no graph, and constant": (lambda: (lambda x: torch.ones_like(x), wide(3)), {}, True),
    "no gradient asked for": (lambda: (torch.sin, torch.ones(3)), {}, ValueError),
    "forward raises": (lambda: (lambda x: x[5], wide(3)), {}, IndexError),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_gradcheck_answers_as_pytorch_does(name):
    build, options, expected = CASES[name]
    assert outcome(torch.autograd.gradcheck, *build(), **options) is expected
    assert outcome(gradwright.gradcheck, *build(), **options) is expected


def test_an_undefined_gradient_must_be_handled():
    example = planted("unused_output_crashes_backward", True)
    assert outcome(gradwright.gradcheck, *example) is GradcheckError
    assert gradwright.gradcheck(*example, check_undefined_grad=False)


@pytest.mark.parametrize("options", [{}, {"gen_non_contig_grad_outputs": True}, {"grad_outputs": wide(8, 5)}])
@pytest.mark.parametrize("bug", [False, True])
def test_gradgradcheck_answers_as_pytorch_does(options, bug):
    example = planted("batch_norm_statistics_saved_as_constants", bug)
    for checker in (torch.autograd.gradgradcheck, gradwright.gradgradcheck):
        assert checker(*example, raise_exception=False, **options) is not bug


def test_forward_over_reverse():
    assert gradwright.gradgradcheck(torch.tanh, wide(4), check_fwd_over_rev=True, check_batched_grad=True)


def test_float32_needs_no_tolerance():
    assert gradwright.gradcheck(lambda x: x.softmax(0), wide(50, dtype=torch.float32))


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck"])
def test_the_signature_is_pytorchs(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters.values() for module in (gradwright, torch.autograd)
    )
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
