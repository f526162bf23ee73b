"""The operators inside the rest of PyTorch."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from operators import CALLS, PYTORCH, cast, results
from torch import nn
from torch.utils.checkpoint import checkpoint
from zoo.faults import leaf

import gradwright
from gradwright.nn import functional as ours

ONE_OF_EACH = [
    "nll, spatial",
    "entropy, channels last",
    "smooth l1, each",
    "batch",
    "group, channels last",
    "bilinear",
    "apart",
]
STATELESS = [name for name in CALLS if name not in ("batch", "instance")]


@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_to_one_graph(name, backend):
    fn, args = CALLS[name]()
    torch.compiler.reset()
    compiled = torch.compile(partial(fn, ours), fullgraph=True, backend="aot_eager")
    found = results(lambda _, *args: compiled(*args), None, cast(args, torch.float32))
    torch.testing.assert_close(found, results(fn, ours, args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_takes_the_strides_that_the_kernels_give(dynamic):
    fns, examples = zip(*(CALLS[name]() for name in ONE_OF_EACH))

    def total(examples):
        return sum(fn(ours, *args).sin().sum() for fn, args in zip(fns, examples))

    inputs = [args[0] for args in examples]
    found = torch.autograd.grad(torch.compile(total, fullgraph=True, dynamic=dynamic)(examples), inputs)
    torch.testing.assert_close(found, torch.autograd.grad(total(examples), inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", STATELESS)
def test_torch_func(name):
    fn, (x, *rest) = CALLS[name]()
    rest = cast(rest, torch.float64)
    x = x.detach().double().contiguous()

    def transforms(namespace):
        def loss(x):
            return fn(namespace, x, *rest).sin().sum()

        return torch.vmap(torch.func.grad(loss))(torch.stack([x, 2 * x])), torch.func.jvp(loss, (x,), (x.cos(),))

    torch.testing.assert_close(transforms(ours), transforms(PYTORCH))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_checkpointing_and_batched_gradients(name, reentrant, backend):
    fn, args = CALLS[name]()
    output = checkpoint(partial(fn, ours), *args, use_reentrant=reentrant)
    g = torch.randn_like(output)
    output.backward(g)
    (batched,) = torch.autograd.grad(fn(ours, *args), args[0], torch.stack([g, -g]), is_grads_batched=True)
    torch.testing.assert_close(batched, torch.stack([args[0].grad, -args[0].grad]))


@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_pytorchs_dtype(name, backend):
    fn, args = CALLS[name]()
    args = cast(args, torch.bfloat16) if "bilinear" in name else [*cast(args[:1], torch.bfloat16), *args[1:]]
    with torch.autocast(args[0].device.type, torch.bfloat16):
        found = results(fn, ours, copy.deepcopy(args))
        expected = results(fn, PYTORCH, [args[0].contiguous(), *args[1:]])
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.1)


def test_backward_keeps_the_backend_of_its_forward(monkeypatch):
    with gradwright.nn.backend("portable"):
        loss = ours.smooth_l1_loss(leaf(3), torch.zeros(3))
    used = []
    monkeypatch.setattr("gradwright.nn.portable.smooth_l1_slopes", lambda x, *_: used.append(x) or x)
    loss.backward()
    assert len(used) == 1
    with pytest.raises(ValueError, match="Choose from"), gradwright.nn.backend("cuda"):
        pass


def test_python_threads():
    x = torch.randn(16, 8, 40, 40)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: ours.group_norm(x, 4), range(40)))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_forked_workers(python):
    script = """
import torch, gradwright
x = torch.randn(16, 8, 40, 40)
expected = gradwright.nn.functional.group_norm(x, 4)
def collate(_):
    return gradwright.nn.functional.group_norm(x, 4)
loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork")
print([torch.equal(batch, expected) for batch in loader])
"""
    assert python("-c", script).stdout == "[True, True, True, True]\n"


def test_convert_keeps_parameters_hooks_and_checkpoints():
    class Custom(nn.GroupNorm):
        pass

    norms = [
        nn.BatchNorm2d(4, momentum=None),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.GroupNorm(2, 4),
    ]
    original = nn.Sequential(
        nn.Conv2d(3, 4, 3), *(layer for norm in norms for layer in (norm, nn.Tanh())), Custom(2, 4)
    )
    model, calls = copy.deepcopy(original), []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    parameters = list(model.parameters())
    assert gradwright.nn.convert(model) is model
    assert [type(layer).__module__.startswith("gradwright") for layer in model] == [False, True] * 3 + [False] * 2
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for training in (True, True, False):
        x = torch.randn(2, 3, 6, 6)
        torch.testing.assert_close(model.train(training)(x), original.train(training)(x))
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert len(calls) == 3
    original.load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("module", "args"),
    [
        (nn.CrossEntropyLoss(torch.rand(4), ignore_index=1, label_smoothing=0.1), (leaf(5, 4), torch.arange(5) % 4)),
        (nn.NLLLoss(reduction="sum"), (leaf(5, 4), torch.arange(5) % 4)),
        (nn.SmoothL1Loss(beta=0.4), (leaf(5), leaf(5))),
        (nn.Bilinear(3, 4, 2), (leaf(5, 3), leaf(5, 4))),
        (nn.InstanceNorm1d(3), (leaf(3, 7),)),
    ],
)
def test_each_module_passes_its_options_on(module, args):
    converted = gradwright.nn.convert(copy.deepcopy(module))
    assert type(converted) is getattr(gradwright.nn, type(module).__name__)
    torch.testing.assert_close(converted(*args), module(*args))
