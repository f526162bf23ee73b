import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from zoo.faults import FAULTS, leaf, rule

import gradwright
from gradwright import GradientError, UsageError, check
from gradwright.checks import CHECKS

shapes = st.lists(st.integers(2, 9), min_size=1, max_size=3)
dtypes = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64])


def scaled_backward(factor):
    return rule(torch.sin, lambda g, x: g * x.cos().conj() * factor)


@given(shapes, dtypes, st.integers(0, 2**40))
def test_an_error_of_twice_the_stated_resolution_is_caught(shape, dtype, seed):
    torch.manual_seed(seed)
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    resolution = check(scaled_backward(1), (x,), only=["gradient"], seed=seed).resolution
    assert resolution < 0.02
    wrong = scaled_backward(1 + 2 * resolution)
    reports = [check(wrong, (x,), only=["gradient"], seed=seed + n, raise_exception=False) for n in range(5)]
    assert sum(report.verdict == "fail" for report in reports) >= 4


@given(st.integers(0, 29), st.integers(0, 16), st.integers(0, 100))
def test_the_wrong_element_is_named_with_its_right_value(row, column, seed):
    def vjp(g, x):
        grad = g * 3
        grad[row, column] = 0
        return grad

    report = check(rule(lambda x: 3 * x, vjp), (leaf(30, 17),), only=["gradient"], seed=seed, raise_exception=False)
    (finding,) = report.findings
    assert (finding.index, finding.found) == ([row, column], 0)
    assert 1.49 <= abs(finding.expected) <= 3
    assert sum(error > 0 for errors in finding.heatmap.errors for error in errors) == 1


def test_a_failure_is_an_assertion_error_that_carries_the_report():
    with pytest.raises(AssertionError, match=r"1\.5 times the derivative") as caught:
        check(scaled_backward(1.5), (leaf(4, 5),))
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


def test_the_report_accounts_for_all_twenty_checks():
    report = check(torch.sin, (leaf(4, 5),), skip=["empty"])
    assert sorted([*report.ran, *report.skipped]) == sorted(CHECKS) and len(CHECKS) == 20
    assert report.skipped["empty"] == "not chosen"
    assert "once_differentiable" in check(scaled_backward(1), (leaf(4, 5),)).skipped["second_order"]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x * torch.tensor(np.random.default_rng().random()), "another result each time"),
        (
            lambda x: x.sin() + torch.from_numpy(np.random.default_rng().normal(size=x.shape)),
            "another result each time",
        ),
        (lambda x: (-x.abs() - 1).log(), "no output has a finite element"),
        (lambda x: torch.special.zeta(x.abs() + 2, torch.tensor(2.0)), "not offered"),
    ],
)
def test_what_cannot_be_judged_is_no_pass(fn, reason):
    with pytest.raises(GradientError, match=reason) as caught:
        check(fn, (leaf(4, 5),))
    assert caught.value.report.verdict == "inconclusive"


def test_the_same_seed_gives_the_same_report():
    fn, args = FAULTS["detached_scale_in_a_module"][1](True)
    first, second, other = (check(fn, args, seed=seed, raise_exception=False) for seed in (3, 3, 4))
    assert first == second != other


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.forward, lambda model: lambda x: model(x)])
def test_nothing_of_the_users_changes(wrap):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(6, 5)
    model(x.clone()).sum().backward()
    parameters = list(model.parameters())

    def everything():
        return [x, torch.get_rng_state(), *model.state_dict().values(), *(p.grad for p in parameters)]

    before, host = copy.deepcopy(everything()), (random.getstate(), np.random.get_state()[1].tolist())
    with torch.no_grad():
        check(wrap(model), (x,))
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(parameters, model.parameters()))
    assert host == (random.getstate(), np.random.get_state()[1].tolist())


def test_parameters_in_a_closure_are_checked():
    weight = nn.Parameter(torch.randn(5))
    wrong = scaled_backward(2)
    (finding,) = check(lambda x: x * wrong(weight), (torch.randn(3, 5),), raise_exception=False).findings
    assert finding.input == "captured[0]"


def test_a_surrogate_gradient_is_held_to_its_reference():
    spike = rule(lambda x: (x > 0).to(x), lambda g, x: g * x.sigmoid() * (1 - x.sigmoid()))
    with pytest.raises(GradientError, match="surrogate"):
        check(spike, (leaf(4, 5),))
    assert "reference" in check(spike, (leaf(4, 5),), reference=torch.sigmoid).ran
    (finding,) = check(spike, (leaf(4, 5),), reference=torch.tanh, raise_exception=False).findings
    assert finding.check == "reference"


def test_a_true_gradient_must_match_the_outputs_of_its_reference_too():
    (finding,) = check(lambda x: x.sin() + 1, (leaf(4, 5),), reference=torch.sin, raise_exception=False).findings
    assert finding.summary.startswith("Output 0")


def test_a_reference_module_shares_the_parameters():
    assert "reference" in check(nn.Linear(4, 3), (leaf(2, 4),), reference=nn.Linear(4, 3)).ran


def test_a_hang_is_a_finding():
    def vjp(g, x):
        if not x.numel():
            threading.Event().wait()
        return g * x.cos()

    report = check(rule(torch.sin, vjp), (leaf(4),), isolate=True, timeout=2, raise_exception=False)
    assert [(finding.check, finding.symptom) for finding in report.findings] == [("empty", "hang")]


def test_isolation_gives_the_same_report():
    x = torch.randn(9, 12)[1:, ::2].requires_grad_()
    assert check(lambda x: x.sin(), (x,), isolate=True) == check(lambda x: x.sin(), (x,))


def test_a_crash_without_isolation_shows_the_running_check(python):
    script = """
import os, torch, gradwright
gradwright.check(lambda x: x.sin() if x.numel() else os.abort(), (torch.randn(3, requires_grad=True),))
"""
    assert "checks/empty.py" in python("-c", script).stderr


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (torch.mm, (leaf(2, 3), leaf(2, 3)), {}, "does not run: RuntimeError: .*mat1 and mat2"),
        (torch.sin, (torch.randn(3),), {}, "no input or parameter requires"),
        (torch.argmax, (leaf(3),), {}, "no output requires"),
        (torch.sin, (leaf(3),), {"only": ["layuot"]}, "Did you mean 'layout'"),
        (torch.sin, (leaf(3),), {"only": []}, "no check to run"),
        (torch.sin, (leaf(3),), {"order": 0}, "from 1 to 6"),
        (torch.sin, (leaf(3),), {"device": "gpu"}, "cannot be used"),
        (torch.sin, (leaf(3),), {"reference": torch.sum}, "reference does not fit"),
        (F.relu, 3, {}, "must be a tuple"),
        ("sin", (leaf(3),), {}, "cannot be called"),
    ],
)
def test_bad_input_gets_one_clear_message(fn, args, options, message):
    with pytest.raises(UsageError, match=message):
        check(fn, args, **options)


def test_importing_the_package_loads_nothing_else(python):
    done = python("-c", "import sys, gradwright; print(sorted({'torch', 'numba', 'rich', 'click'} & set(sys.modules)))")
    assert done.stdout == "[]\n"
    assert all(getattr(gradwright, name) for name in gradwright.__all__)


@pytest.mark.parametrize("isolate", [False, True])
def test_the_default_device_is_the_functions_and_not_the_checkers(isolate):
    def wrong(x, table, rows):
        assert torch.empty(1).is_meta
        return torch.sparse.mm(table, x)[rows], x * x.detach()

    args = (torch.randn(5, 3, requires_grad=True), torch.eye(5).to_sparse(), torch.tensor([0, 2, 4]))
    with torch.device("meta"):
        report = gradwright.check(wrong, args, isolate=isolate, raise_exception=False)
    assert [finding.check for finding in report.findings] == ["gradient"]


def test_a_custom_operator_is_not_taken_for_the_built_in_one_of_its_name():
    @torch.library.custom_op("namesake::as_strided", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_autograd(lambda ctx, g: g * (2 if g.is_contiguous() else 3))
    report = gradwright.check(doubled, (torch.randn(4, 3, requires_grad=True),), raise_exception=False)
    assert [finding.check for finding in report.findings] == ["layout"]


def test_a_gradient_that_is_wrong_at_one_nonzero_point_alone():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return torch.where(x == 3, 0, 2 * x * g)

    x = torch.tensor([1.0, 3.0, -2.0], requires_grad=True)
    (finding,) = gradwright.check(Square, (x,), only=["gradient"], raise_exception=False).findings
    assert "at [1] is 0" in finding.summary


def test_threads_that_race_for_one_place_hide_nothing():
    def unpool(values):
        return torch.nn.functional.max_unpool1d(values, torch.tensor([[[0, 2, 2, 3]]]), 2, 1)

    x = torch.randn(1, 1, 4, requires_grad=True)
    if torch.autograd.grad(unpool(x).sum(), x)[0].sum() == 3:
        pytest.skip("fixed in this PyTorch")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for seed in range(5):
            assert gradwright.check(unpool, (x,), only=["gradient"], seed=seed, raise_exception=False).verdict == "fail"
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_a_kink_under_every_live_output_hides_nothing():
    def padded(x):
        return torch.nn.functional.pad(x.relu() + (x - x.detach()) * 3, (0, 20))

    x = torch.zeros(4, requires_grad=True)
    assert gradwright.check(padded, (x,), only=["gradient"], raise_exception=False).verdict == "fail"
    assert gradwright.check(lambda x: torch.nn.functional.pad(x.relu(), (0, 20)), (x,)).resolution < 1e-3


def test_an_elementwise_function_is_tried_in_channels_last():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, g):
            is_last = g.ndim == 4 and not g.is_contiguous() and g.is_contiguous(memory_format=torch.channels_last)
            return g / ctx.saved_tensors[0].cosh().square() * (1.05 if is_last else 1)

    (finding,) = gradwright.check(Tanh, (torch.randn(7, requires_grad=True),), raise_exception=False).findings
    assert finding.check == "layout" and "channels_last" in finding.variation


def test_a_small_error_in_one_of_three_inputs_is_found_at_every_seed():
    def layer(x, weight, bias):
        return (x @ (weight + 0.02 * (weight - weight.detach())) + bias).tanh()

    for seed in range(40):
        torch.manual_seed(seed)
        args = [torch.randn(shape, requires_grad=True) for shape in ((2, 3), (3, 3), (3,))]
        report = gradwright.check(layer, args, only=["gradient"], seed=seed, raise_exception=False)
        assert [finding.input for finding in report.findings] == ["weight"], seed
