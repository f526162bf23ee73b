"""Wrong gradients in PyTorch itself. Each is first confirmed in plain PyTorch, and skipped where it is fixed."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.gradcheck import GradcheckError
from zoo.faults import leaf
from zoo.reports import REPORTS

import gradwright


def gradient(fn, x, grad_output):
    return torch.autograd.grad(fn(x), x, grad_output)[0]


def differs(a, b):
    return not torch.allclose(a, b, rtol=1e-2, atol=1e-4)


def instance_norm(fn, args):
    x, g = leaf(1, 3, 4, 5), torch.randn(1, 3, 4, 5)
    return differs(gradient(fn, x, g.contiguous(memory_format=torch.channels_last)), gradient(fn, x, g))


def raises(step, kind=RuntimeError):
    try:
        step()
    except RuntimeError as error:
        return isinstance(error, kind)
    return False


def fails_gradcheck(fn, args, order=1):
    if isinstance(fn, torch.nn.Module):
        module = fn.double()
        names, parameters = zip(*module.named_parameters())
        x = args[0].detach().double()
        fn, args = lambda *p: torch.func.functional_call(module, dict(zip(names, p)), x), parameters
    args = [x.detach().double().requires_grad_() for x in args]
    checker = torch.autograd.gradcheck if order == 1 else torch.autograd.gradgradcheck
    return raises(lambda: checker(fn, args), GradcheckError)


def third_order(fn, args):
    g = torch.randn(6, 3, dtype=torch.float64)
    return fails_gradcheck(lambda x: torch.autograd.grad(fn(x), x, g, create_graph=True), args, order=2)


def sum_stalls(fn, args):
    out = fn(*args)
    return torch.autograd.grad(out, args[-1], torch.ones_like(out))[0].max() < 0.9 * len(out)


def compiled_differs(fn, args):
    g = torch.ones_like(fn(*args))
    return differs(gradient(torch.compile(fn), *args, g), gradient(fn, *args, g))


CONFIRMATIONS = {
    "instance_norm": instance_norm,
    "spatial_nll_loss": lambda fn, args: raises(
        fn(args[0].contiguous(memory_format=torch.channels_last), args[1]).backward
    ),
    "nearest_interpolation": lambda fn, args: fails_gradcheck(fn, [leaf(1, 2, 4)]),
    "scatter_with_a_short_index": lambda fn, args: raises(fn(*args).sum().backward),
    "layer_norm_with_bias_only": lambda fn, args: fails_gradcheck(fn, args, order=2),
    "weight_norm_second_order": lambda fn, args: fails_gradcheck(fn, args, order=2),
    "batch_norm_third_order": third_order,
    "bfloat16_embedding_sum": sum_stalls,
    "bfloat16_layer_norm_bias": sum_stalls,
    "compiled_average_pool": compiled_differs,
}


@pytest.mark.parametrize("name", [name for name in REPORTS if name != "pdist_on_an_empty_batch"])
def test_it_is_found(name):
    if not CONFIRMATIONS.get(name, fails_gradcheck)(*REPORTS[name]()[:2]):
        pytest.skip("fixed in this PyTorch")
    fn, args, options = REPORTS[name]()
    assert gradwright.check(fn, args, raise_exception=False, **options).verdict == "fail"


def test_a_crash_is_found_and_the_other_checks_go_on(python):
    if python("-c", "import torch; torch.pdist(torch.ones(0, 3, requires_grad=True)).sum().backward()").returncode >= 0:
        pytest.skip("fixed in this PyTorch")
    report = gradwright.check(torch.pdist, (leaf(4, 3),), isolate=True, raise_exception=False)
    (finding,) = report.findings
    assert (finding.check, finding.symptom) == ("empty", "crash")
    assert "0x3" in finding.variation and "mutation" in report.ran
    assert python("-c", finding.repro).returncode < 0


def test_the_command_finds_the_instance_norm_bug(command, python, tmp_path):
    if not instance_norm(F.instance_norm, ()):
        pytest.skip("fixed in this PyTorch")
    done = command("check", "torch.nn.functional:instance_norm", "2x3x4x5", "--repro", "out")
    assert done.returncode == 1
    assert "input of shape 1x3x4x5, grad_output in channels_last" in done.stdout
    assert "the fault is there" in python(next((tmp_path / "out").glob("*.py"))).stderr
