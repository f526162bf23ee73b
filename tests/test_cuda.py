"""The checker on a real GPU, where kernels run asynchronously and a failed one takes the device with it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, plant
from zoo import faults, kernels, traps
from zoo.faults import leaf

import gradwright

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
FAULTS = faults.FAULTS | kernels.FAULTS
TRAPS = traps.TRAPS | kernels.TRAPS


def check_on_gpu(fn, args):
    try:
        return gradwright.check(fn, args, device="cuda", raise_exception=False)
    except gradwright.UsageError as error:
        pytest.skip(f"it is written for the CPU: {error}")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_its_twin_passes(name):
    build = FAULTS[name][1]
    report = check_on_gpu(*build(False))
    assert report.verdict == "pass", str(report)
    assert check_on_gpu(*build(True)).verdict == "fail"


@pytest.mark.parametrize("name", TRAPS)
def test_an_awkward_right_gradient_passes(name):
    report = check_on_gpu(*TRAPS[name]())
    assert report.verdict == "pass", str(report)


def test_variations_outside_the_domain_leave_the_device_alive():
    probabilities = torch.rand(4, 5).mul(0.8).add(0.1).requires_grad_()
    assert "values" in gradwright.check(F.binary_cross_entropy, (probabilities, torch.rand(4, 5)), device="cuda").ran
    assert torch.ones(1, device="cuda").item() == 1


def test_a_backward_that_kills_the_device_is_a_finding():
    class Stray(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            if g.is_cuda and not g.numel():
                torch.ones(2, device=g.device)[torch.tensor([5], device=g.device)]
            return g * 2

    report = gradwright.check(Stray, (leaf(4),), device="cuda", isolate=True, raise_exception=False)
    assert [(finding.check, finding.symptom) for finding in report.findings] == [("empty", "crash")]
    assert "mutation" in report.ran


def test_the_drop_in():
    x = torch.randn(300, 200, device="cuda", requires_grad=True)
    assert gradwright.gradcheck(lambda x: F.dropout(x.softmax(-1)), (x,), check_forward_ad=True)
    assert gradwright.gradgradcheck(torch.tanh, (x,))
    assert not gradwright.gradcheck(lambda x: x * x.detach(), (x,), raise_exception=False)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", ARCHITECTURES)
def test_an_audit_finds_the_planted_function_and_nothing_else(build, autocast):
    with torch.device("cuda"):
        model, loss = build()
    layer, state = plant(model), copy.deepcopy(model.state_dict())

    def step():
        torch.manual_seed(0)
        model.load_state_dict(state)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            value = loss()
        value.backward()
        return value

    with gradwright.audit(model, raise_exception=False) as report:
        audited = step()
    assert [(finding.op, finding.module) for finding in report.findings] == [("OneColumnOff", layer)], str(report)
    assert audited == step()


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_tf32_is_no_fault_and_hides_none(tf32):
    layers = torch.nn.Conv2d(16, 32, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(32 * 36, 64)
    model, x = torch.nn.Sequential(*layers).cuda(), leaf(32, 16, 8, 8).cuda()
    assert gradwright.check(model, (x,)).resolution < 0.05
    with gradwright.audit(model) as report:
        model(x).square().sum().backward()
    assert {o.status for o in report.operators if "convolution" in o.name or "mm" in o.name} == {"pass"}
    assert not gradwright.gradcheck(lambda x: model(x + 0.05 * (x - x.detach())), (x,), raise_exception=False)
