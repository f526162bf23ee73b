"""What only a GPU can show of the Triton backend. These run with `--device cuda`."""

from functools import partial

import pytest
import torch
from operators import CALLS, PYTORCH, call, cast, labels, last, norm, results, weights
from zoo.faults import leaf

from gradwright.nn import backend
from gradwright.nn import functional as ours


@pytest.fixture(autouse=True)
def on_cuda(request):
    if request.config.getoption("--device") != "cuda":
        pytest.skip("needs --device cuda")
    with torch.device("cuda"), backend("triton"):
        yield
    torch.cuda.empty_cache()


def assert_near(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape and (a.double() - b).norm() <= tolerance * b.double().norm()


@pytest.mark.parametrize(
    "expression",
    [
        "cross_entropy(x, torch.tensor([0, 3]))",
        "nll_loss(x[..., None], torch.tensor([[-1], [2**40]]))",
        "index(x, (torch.tensor([0]), torch.tensor([3])))",
    ],
)
def test_out_of_range_is_a_device_assertion_as_in_pytorch(expression, python):
    script = "import torch, gradwright; torch.set_default_device('cuda'); x = torch.randn(2, 3)\n"
    script += "with gradwright.nn.backend('triton'): "
    done = python("-c", f"{script}print('result', gradwright.nn.functional.{expression}.tolist())")
    assert done.returncode and "result" not in done.stdout and "out of bounds" in done.stdout + done.stderr


# Each way of cutting an input into programs: by layout, by alignment, and by how many groups there are to share out.
NORMS = [(3, 6, 301, 303), (70, 48, 7, 7), (37, 1100, 5, 4), (2, 40, 128, 160), (20_011, 36), (1, 4200, 3)]


@pytest.mark.parametrize("shape", NORMS, ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
def test_normalisations_of_many_shapes(name, channels_last, shape):
    x = last(leaf(shape)) if channels_last else leaf(shape)
    x.detach().add_(torch.linspace(-3, 9, shape[1]).view(-1, *[1] * (len(shape) - 2)))
    fn, args = norm(name, x, True, training=True) if name == "batch_norm" else call(name, x, 2, *leaf(2, shape[1]))

    def with_penalty(namespace, *args):
        output = fn(namespace, *args)
        inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
        slopes = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        return output + sum(slope.square().mean() for slope in slopes) / output.numel() ** 0.5

    wide = [x.contiguous() if torch.is_tensor(x) else x for x in cast(args, torch.float64)]
    assert_near(results(with_penalty, ours, cast(args, torch.float32)), results(with_penalty, PYTORCH, wide), 1e-3)


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3), (9001, 21), (2, 300, 40), (5, 7, 128, 136)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_class_losses_of_many_shapes(shape, dtype):
    x, classes, w = leaf(shape), labels(shape[1], shape[0], *shape[2:]), weights(shape[1])
    for fn, args in (
        call("cross_entropy", x, classes, reduction="none"),
        call("cross_entropy", x, torch.rand(shape) / shape[1], w, label_smoothing=0.1),
        call("nll_loss", x, classes, w, reduction="sum"),
    ):
        args = cast(args, dtype)
        expected = results(fn, PYTORCH, cast(args, torch.float64))
        assert_near(results(fn, ours, args), expected, 1e-5 if dtype == torch.float32 else 1e-2)


def repeated(x, times):
    return x.detach().repeat(times, *[1] * (x.ndim - 1))


PAST_2_31 = {
    "entropy": lambda: (partial(ours.cross_entropy, reduction="none"), leaf(21, 50_257), labels(50_257, 21)),
    "entropy, spatial": lambda: (
        partial(ours.cross_entropy, reduction="none"),
        leaf(2, 33, 16_001),
        labels(33, 2, 16_001),
    ),
    "nll": lambda: (partial(ours.nll_loss, reduction="none"), leaf(21, 50_257), labels(50_257, 21)),
    "smooth l1": lambda: (partial(ours.smooth_l1_loss, reduction="none"), leaf(3, 350_003), torch.randn(3, 350_003)),
    "batch": lambda: (lambda x: ours.batch_norm(x, None, None, training=True), leaf(2, 33, 16_001)),
    "batch, flat": lambda: (lambda x: ours.batch_norm(x, None, None, training=True), leaf(16_501, 64)),
    "group": lambda: (lambda x: ours.group_norm(x, 3), leaf(2, 33, 16_001)),
    "rows": lambda: (lambda x: ours.index(x, torch.arange(len(x)).roll(1031)), leaf(1031, 1024)),
}


@pytest.mark.parametrize("name", PAST_2_31)
def test_more_than_two_to_the_31_elements(name):
    """An input repeated along the batch has the same results, repeated."""
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB")
    fn, *args = PAST_2_31[name]()
    x, *rest = cast(args, torch.bfloat16)
    output = fn(x, *rest)
    g = torch.randn_like(output)
    expected = (output, *torch.autograd.grad(output, x, g))
    times = 2**31 // x.numel() + 2
    x = repeated(x, times).requires_grad_()
    output = fn(x, *(repeated(other, times) for other in rest))
    for found, once in zip((output, *torch.autograd.grad(output, x, repeated(g, times))), expected):
        for extreme in (torch.amin, torch.amax):
            torch.testing.assert_close(extreme(found.detach().view(times, *once.shape), 0), once, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("name", ["nll, spatial", "entropy", "smooth l1", "batch", "group", "bilinear", "pairs"])
def test_a_cuda_graph_replays_it(name):
    """Capture fails on any wait for the device, and on any launch outside the current stream."""
    fn, args = CALLS[name]()
    g = torch.randn_like(fn(ours, *cast(args, torch.float32)))
    results(fn, ours, cast(args, torch.float32), g)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results(fn, ours, cast(args, torch.float32), g)
    args[0].detach().normal_()
    graph.replay()
    torch.testing.assert_close(found, results(fn, ours, args, g), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_in_half_precision(dynamic):
    names = ["nll, spatial", "entropy, channels last", "smooth l1", "batch", "group, channels last", "apart"]
    fns, examples = zip(*(CALLS[name]() for name in names))

    def outputs(examples):
        return [fn(ours, *args) for fn, args in zip(fns, examples)]

    def everything(run):
        copies = [cast(args, torch.bfloat16) for args in examples]
        found = run(copies)
        inputs = [x for args in copies for x in args if torch.is_tensor(x) and x.requires_grad]
        return found, torch.autograd.grad(found, inputs, [y.detach().cos() for y in found]), copies

    compiled = torch.compile(outputs, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(everything(compiled), everything(outputs))
