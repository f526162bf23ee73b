import copy
import csv
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, OneColumnOff, plant
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo.faults import FAULTS, leaf

from gradwright import GradientError, UsageError, audit


def audited(model, step, **options):
    with audit(model, raise_exception=False, **options) as report:
        step()
    return report


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def around(fn):
    return nn.Sequential(nn.Linear(4, 4), Apply(fn), nn.Linear(4, 2))


def off(x):
    return OneColumnOff.apply(x, 0.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", ARCHITECTURES)
def test_a_planted_function_is_pinned_and_training_is_untouched(build, autocast):
    model, loss = build()
    culprit = plant(model.train())
    start = copy.deepcopy(model.state_dict())
    states = []

    def step():
        model.load_state_dict(start)
        model.zero_grad()
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = loss()
        value.backward()
        states.append(
            copy.deepcopy(
                [value.detach(), torch.get_rng_state(), model.state_dict(), [p.grad for p in model.parameters()]]
            )
        )

    step()
    report = audited(model, step)
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    findings = [f for f in report.findings if not (autocast and "layer_norm_backward" in f.op)]
    assert [(finding.op, finding.module) for finding in findings] == [("OneColumnOff", culprit)]
    assert findings[0].index[-1] == 1 and "architectures.py:" in findings[0].source


def test_layer_norm_that_sums_in_bfloat16_is_reported():
    model, x = nn.LayerNorm(8).bfloat16(), torch.randn(4096, 8).bfloat16()
    model(x).sum().backward()
    if model.bias.grad.min() > 4000:
        pytest.skip("fixed in this PyTorch")
    (finding,) = audited(model, lambda: model(x).sum().backward()).findings
    assert (finding.op, finding.check) == ("aten.native_layer_norm_backward.default", "precision")


def test_the_instance_norm_bug_is_pinned_to_the_normalisation(python):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4), nn.Conv2d(4, 2, 3))
    x = torch.randn(1, 3, 9, 9)
    plain = torch.autograd.grad(model(x).square().sum(), model[0].weight)
    model.to(memory_format=torch.channels_last)
    x = x.to(memory_format=torch.channels_last)
    if torch.allclose(*plain, *torch.autograd.grad(model(x).square().sum(), model[0].weight), atol=1e-3):
        pytest.skip("fixed in this PyTorch")
    with pytest.raises(GradientError) as caught, audit(model):
        model(x).square().sum().backward()
    (finding,) = caught.value.report.findings
    assert (finding.module, finding.check) == ("1", "layout")
    assert finding.source.startswith(__file__)
    assert "the fault is there" in python("-c", finding.repro).stderr


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    model = around(off)
    report = audited(model, lambda: checkpoint(model, leaf(3, 4), use_reentrant=reentrant).sum().backward())
    assert [finding.module for finding in report.findings] == ["1"]


def test_a_workspace_that_a_later_call_overwrites():
    fn, _ = FAULTS["workspace_shared_between_calls"][1](True)
    model = nn.Sequential(nn.Linear(4, 4), Apply(fn), Apply(fn))
    (finding,) = audited(model, lambda: model(leaf(3, 4)).sum().backward()).findings
    assert (finding.module, finding.check) == ("1", "state")


def test_a_custom_operator():
    @torch.library.custom_op("gradwright_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, g: g * 2 * ctx.x**2, setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0])
    )
    model = around(cube)
    (finding,) = audited(model, lambda: model(leaf(3, 4)).sum().backward()).findings
    assert (finding.op, finding.module) == ("gradwright_tests.cube.default", "1")
    assert (
        audited(model, lambda: model(leaf(3, 4)).sum().backward(), ignore=torch.ops.gradwright_tests.cube).verdict
        == "pass"
    )


@pytest.mark.parametrize(
    "choose", [lambda m: m[1], lambda m: ["1"], lambda m: Apply, lambda m: OneColumnOff.apply, lambda m: off]
)
def test_ignore_excuses_a_surrogate(choose):
    model = around(off)
    report = audited(model, lambda: model(leaf(3, 4)).sum().backward(), ignore=choose(model))
    assert report.verdict == "pass" and "Unjudged OneColumnOff: it is ignored" in str(report)


class Unseen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.abs()

    @staticmethod
    def backward(ctx, g):
        g = g.clone()
        g.numpy()[:] = float("nan")
        return g


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: (x - x.detach()).sqrt(), "aten.div.Tensor"),
        (lambda x: (-x.abs()).log() * x, "aten.log.default"),
        (lambda x: x.masked_fill(torch.ones(4, dtype=torch.bool), -torch.inf).softmax(-1) * x, "aten._softmax.default"),
        (Unseen.apply, "Unseen"),
    ],
)
def test_the_first_nan_is_named_and_nothing_after_it(fn, op, python):
    model = around(fn)
    (finding,) = audited(model, lambda: model(leaf(3, 4)).square().sum().backward()).findings
    assert (finding.op, finding.module, finding.check) == (op, "1", "nonfinite")
    if op != "Unseen":
        assert "the fault is there" in python("-c", finding.repro).stderr


@pytest.mark.parametrize(
    "fn", [lambda x: x.relu().sqrt(), lambda x: torch.where(x > 0, x.log(), x), lambda x: x + torch.empty(3, 4).zero_()]
)
def test_a_nan_that_reaches_no_gradient_is_no_fault(fn):
    model = around(fn)
    assert audited(model, lambda: model(leaf(3, 4)).sum().backward()).verdict == "pass"


def test_accumulation_double_backward_and_the_list_of_operators():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 4), nn.Tanh())
    optimiser = torch.optim.AdamW(model.parameters())
    with audit(model) as report:
        for _ in range(2):
            x = leaf(5, 4)
            torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
        optimiser.step()
    rows = {row["operator"]: row for row in csv.DictReader(report.operators_to_csv().splitlines())}
    assert (rows["aten.tanh.default"]["count"], rows["aten.tanh.default"]["dtypes"]) == ("2", "float32")
    assert "strided" in rows["aten.mm.default"]["layouts"] and rows["aten.relu_.default"]["status"] == "pass"
    assert rows["aten.bernoulli_.float"]["note"] == "it draws random numbers"


def test_compiled_code_stays_compiled_and_the_report_says_so():
    model, graphs = around(F.gelu), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model[1].compile(backend=backend)
    report = audited(model, lambda: model(leaf(3, 4)).sum().backward())
    model(leaf(3, 4))
    assert len(graphs) == 1 and report.verdict == "pass"
    assert "Compiled code ran in 1" in str(report)


def test_an_exception_comes_through_and_the_audit_ends():
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught, audit():
        raise error
    assert caught.value is error
    with pytest.raises(GradientError, match="Run forward and backward inside"), audit():
        torch.ones(3).sin()
    with audit(raise_exception=False), pytest.raises(UsageError, match="already running"), audit():
        pass


SCRIPT = """
import sys, torch
from architectures import OneColumnOff
class Layer(torch.nn.Linear):
    def forward(self, x):
        return OneColumnOff.apply(super().forward(x), float(sys.argv[2]))
model = torch.nn.Sequential(torch.nn.Linear(4, 4), Layer(4, 3))
for step in range(100):
    print("step", step)
    model(torch.randn(5, 4)).square().sum().backward()
"""


def test_the_command_watches_the_first_steps(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command("audit", "--steps", "2", "--json", "r.json", "--operators", "o.csv", "train.py", "--error", "0.1")
    assert done.returncode == 1 and "step 1" in done.stdout and "step 2" not in done.stdout
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (finding["module"], finding["source"]) == ("1", "train.py:6")
    assert "aten.addmm.default,pass,4" in (tmp_path / "o.csv").read_text()
    broken = command("audit", "train.py")
    assert broken.returncode == 3 and "IndexError" in broken.stderr


DISTRIBUTED = """
import sys, torch, gradwright
import torch.distributed as dist
class Shared(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    @staticmethod
    def backward(ctx, g):
        dist.all_reduce(g := g.clone())
        return g
def work(rank):
    dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model = torch.nn.parallel.DistributedDataParallel(model)
    x, gradients = torch.randn(5, 4) + rank, []
    for context in (torch.enable_grad(), gradwright.audit(model)):
        model.zero_grad()
        with context:
            Shared.apply(model(x)).sin().sum().backward()
        gradients.append([p.grad.clone() for p in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    dist.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it binds gloo to the loopback interface by name")
def test_two_processes_with_distributed_data_parallel(python, tmp_path):
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    done = python("train.py", tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr[-3000:]


def sine_and_operator(factor):
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].cos() * factor

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        def backward(ctx, g):
            return g * 2 * factor

    @torch.library.custom_op("listed::sums", mutates_args=())
    def sums(xs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [xs[0] + xs[1], xs[0] * 2]

    sums.register_autograd(lambda ctx, gs: [gs[0] + 2 * gs[1], gs[0] * factor])
    return Sine.apply, Doubled.apply, sums


HIDDEN = {
    "vmap": ("Sine", lambda x, sine, *_: torch.vmap(sine)(x).sum().backward()),
    "grad": ("Sine", lambda x, sine, *_: torch.func.grad(lambda x: sine(x).sum())(x.detach())),
    "per sample": ("Sine", lambda x, sine, *_: torch.vmap(torch.func.grad(lambda x: sine(x).sum()))(x.detach())),
    "jacrev": ("Sine", lambda x, sine, *_: torch.func.jacrev(sine)(x.detach())),
    "a view": ("Doubled", lambda x, _, doubled, __: doubled(x.cos()[1:]).sum().backward()),
    "lists": ("listed.sums.default", lambda x, _, __, sums: sum(sums([x, x.cos()])).sum().backward()),
}


@pytest.mark.parametrize("factor", [1, 1.02])
@pytest.mark.parametrize("name", HIDDEN)
def test_a_function_that_pytorch_wraps_is_judged(name, factor):
    culprit, step = HIDDEN[name]
    functions, x = sine_and_operator(factor), leaf(3, 4)
    report = audited(None, lambda: step(x, *functions))
    statuses = {operator.name: operator.status for operator in report.operators}
    assert statuses[culprit] == report.verdict == ("pass" if factor == 1 else "fail")
