"""The `sim` device can be registered only once and never removed, so each of these has a process of its own."""

import json

from simulated import needs_sim

pytestmark = needs_sim


def test_a_right_device_passes_and_a_wrong_one_fails(command, python, tmp_path):
    example = ["check", "torch.nn.functional:nll_loss", "6x4", "6:int64:0..4", "4:nograd:0..1", "--device", "sim"]
    assert command(*example, "--import", "zoo.sim_device").returncode == 0
    assert command(*example, "--import", "zoo.sim_history", "--json", "report.json").returncode == 1
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert {finding["check"] for finding in findings} == {"grad_output", "device"}
    assert all("the fault is there" in python("-c", finding["repro"]).stderr for finding in findings)


def test_isolation_brings_the_backend_along(python):
    script = """
import torch, gradwright, zoo.sim_history
x = torch.randn(4, 3, requires_grad=True)
loss = lambda x: torch.nn.functional.smooth_l1_loss(x, x.detach() * 0)
report = gradwright.check(loss, (x,), device="sim", isolate=True, only=["empty"], raise_exception=False)
print([finding.symptom for finding in report.findings])
"""
    assert python("-c", script).stdout == "['crash']\n"


def test_the_portable_operators_pass_on_it_to_the_third_order(python):
    script = """
import functools, torch, gradwright, zoo.sim_device
from operators import CALLS
for name in ("nll, spatial", "entropy, smoothed", "smooth l1", "batch", "group", "instance", "bilinear", "pairs"):
    fn, args = CALLS[name]()
    fn = functools.partial(fn, gradwright.nn.functional)
    print("device" in gradwright.check(fn, args, device="sim", order=3).ran)
"""
    done = python("-c", script)
    assert done.stdout == "True\n" * 8, done.stderr[-3000:]


def test_an_audit_names_the_wrong_operator_of_a_classifier(python):
    script = """
import torch, gradwright, zoo.sim_history
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to("sim")
x, y = torch.randn(6, 4).to("sim"), torch.randint(3, (6,)).to("sim")
with gradwright.audit(model, raise_exception=False) as report:
    (nn.functional.cross_entropy(model(x), y) / 4).backward()
print([(finding.op, finding.check) for finding in report.findings])
"""
    done = python("-c", script)
    assert done.stdout == "[('aten.nll_loss_backward.default', 'device')]\n", done.stderr[-3000:]


FRAGILE = """
import torch, gradwright
from zoo.sim_device import KERNELS
aten, failed = torch.ops.aten, []
def fail(op, when):
    def kernel(*args, **kwargs):
        failed.extend([op] * bool(when(*args)))
        if failed:
            raise RuntimeError("device-side assert triggered")
        return op(*args, **kwargs)
    KERNELS[op] = kernel
fail(aten.binary_cross_entropy.default, lambda p, *_: not ((p >= 0) & (p <= 1)).all())
fail(aten.tanh_backward.default, lambda g, y: not g.numel())
fail(aten._to_copy.default, lambda *_: False)
"""


def test_a_device_that_a_failed_kernel_leaves_unusable(command, python, tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    script = """
import torch, gradwright, fragile
p = torch.rand(4, 3, requires_grad=True)
print(gradwright.check(torch.nn.functional.binary_cross_entropy, (p, torch.rand(4, 3)), device="sim", order=1).verdict)
gradwright.check(torch.tanh, (p,), device="sim")
"""
    done = python("-c", script)
    assert done.stdout == "pass\n" and "Backward (args[0] of shape 0x3) left the device unusable" in done.stderr
    done = command("check", "torch:tanh", "4x", "--device", "sim", "--import", "fragile", "--only", "empty,mutation")
    assert "1. [empty] Backward left the device unusable" in done.stdout and ": empty, mutation." in done.stdout


def test_a_device_is_not_blamed_where_the_cpu_has_no_single_answer(python):
    script = """
import torch, gradwright, zoo.sim_device
def padded(x):
    whole = x.new_empty(len(x) + 50 * (len(x) == 1), 3)
    whole[: len(x)] = x
    return whole
def grown(x):
    return x.sum(), x.detach().long().resize_(4 + 900 * (len(x) == 1), 3)
attention = torch.nn.functional.scaled_dot_product_attention
for fn, shapes in ((padded, [(4, 3)]), (grown, [(4, 3)]), (attention, [(2, 2, 3, 8)] * 3)):
    args = [torch.randn(shape, requires_grad=True) for shape in shapes]
    print(gradwright.check(fn, args, device="sim", only=["device"]).verdict)
"""
    done = python("-c", script)
    assert done.stdout == "pass\n" * 3, done.stderr[-3000:]


def test_a_device_is_not_blamed_for_another_form_of_a_derivative(command):
    """Where a product overflows, PyTorch's two formulas for its gradient give NaN and 0."""
    done = command(
        "sweep", "--device", "sim", "--import", "zoo.sim_device", "--ops", "masked.prod", "--dtypes", "float32"
    )
    assert done.returncode == 0 and "1 operator: 1 pass" in done.stdout, done.stdout
