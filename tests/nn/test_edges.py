"""The bugs that PyTorch shipped in these operators, and the edges around them."""

import math

import pytest
import torch
from operators import CALLS, PYTORCH, asserts_on_device, call, cast, last, norm, results
from zoo.faults import leaf

from gradwright.nn import functional as ours

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
EMPTY_LOSSES = {
    "nll_loss": lambda dtype: (torch.empty(0, 3, dtype=dtype), torch.empty(0, dtype=torch.long)),
    "cross_entropy": lambda dtype: (torch.empty(2, 3, 0, dtype=dtype), torch.empty(2, 0, dtype=torch.long)),
    "smooth_l1_loss": lambda dtype: (torch.empty(0, 3, dtype=dtype), torch.empty(0, 3, dtype=dtype)),
}


@pytest.mark.parametrize("name", ["nll", "entropy", "smooth l1"])
def test_pytorch_94226_grad_output_counts(name, backend):
    fn, args = CALLS[name]()
    once, scaled = (results(fn, ours, args, torch.tensor(factor))[1] for factor in (1.0, -3.0))
    assert once.any()
    torch.testing.assert_close(scaled, -3 * once)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", EMPTY_LOSSES)
def test_pytorch_94226_a_sum_of_nothing_is_zero_and_a_mean_is_nan(name, dtype, backend):
    x, target = EMPTY_LOSSES[name](dtype)
    total, mean = (getattr(ours, name)(x.requires_grad_(), target, reduction=r) for r in ("sum", "mean"))
    assert total == 0 and mean.isnan() and total.dtype == mean.dtype == dtype
    assert torch.autograd.grad(total + mean, x)[0].shape == x.shape


def test_pytorch_2268_backward_runs_twice_and_fits_the_input(backend):
    for name in ("batch", "pairs"):
        fn, args = CALLS[name]()
        output = fn(ours, *args)
        g = torch.randn_like(output)
        first, second = (torch.autograd.grad(output, args[0], g, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second) and first.shape == args[0].shape and first.any()


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])
@pytest.mark.parametrize(("target", "weight"), [([0, 0], [0.0, 1, 1]), ([-100, -100], [1.0, 1, 1])])
def test_pytorch_135434_no_weight_gives_nan_and_a_zero_gradient(name, target, weight, backend):
    fn, args = call(name, leaf(2, 3), torch.tensor(target), torch.tensor(weight))
    loss, gradient, _ = results(fn, ours, args)
    assert math.isnan(loss) and torch.equal(gradient, torch.zeros(2, 3))
    assert torch.equal(torch.func.grad(lambda x: fn(ours, x, *args[1:]))(args[0]), gradient)


def test_kulinseth_331_bilinear_keeps_an_offset_and_sums_nothing_to_zero(backend):
    a = torch.randn(20)[5:17].view(3, 4).detach().requires_grad_()
    fn, args = call("bilinear", a, leaf(3, 5), leaf(2, 4, 5))
    torch.testing.assert_close(results(fn, ours, args), results(fn, PYTORCH, cast(args, torch.float32)))
    for dtype in DTYPES:
        empty = cast([leaf(0, 4), leaf(0, 5), leaf(2, 4, 5)], dtype)
        assert torch.equal(results(fn, ours, empty)[3], torch.zeros(2, 4, 5, dtype=dtype))


@pytest.mark.parametrize("input_last", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_pytorch_92671_input_and_gradient_in_different_formats(input_last, batch, backend):
    x, g = leaf(batch, 4, 3, 5), torch.randn(batch, 4, 3, 5)
    for fn, args in (call("group_norm", x, 2), call("instance_norm", x)):
        found = results(fn, ours, [last(x) if input_last else x, *args[1:]], g if input_last else last(g))
        torch.testing.assert_close(found, results(fn, PYTORCH, args, g))
        assert found[0].is_contiguous(memory_format=torch.channels_last if input_last else torch.contiguous_format)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_an_empty_normalisation_leaves_the_statistics_alone(shape, dtype, backend):
    for fn, args in (norm("batch_norm", leaf(shape), True, training=True), norm("instance_norm", leaf(shape), True)):
        args = cast(args, dtype)
        before = [statistic.clone() for statistic in args[1:3]]
        output, _, grad_weight, grad_bias, *after = results(fn, ours, args)
        assert output.shape == shape and not grad_weight.any() and not grad_bias.any()
        torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_the_output_may_be_written_to(name, backend):
    fn, args = CALLS[name]()
    doubled = results(lambda *everything: fn(*everything).mul_(2), ours, cast(args, torch.float32))
    torch.testing.assert_close(doubled[1], 2 * results(fn, ours, args)[1])


def test_index_keeps_the_memory_format_and_takes_any_dtype(backend):
    x, rows = last(leaf(4, 3, 5, 6)), torch.tensor([3, 0, 3])
    assert ours.index(x, rows).is_contiguous(memory_format=torch.channels_last)
    for other in (torch.arange(8).view(4, 2), torch.rand(4) < 0.5, torch.randn(4, 2, dtype=torch.cfloat).conj()):
        assert torch.equal(ours.index(other, rows), other[rows])


BAD = {
    "target too large": lambda: call("cross_entropy", leaf(2, 3), torch.tensor([0, 3])),
    "target negative": lambda: call("nll_loss", leaf(2, 3, 2), torch.tensor([[0, 1], [-1, 0]])),
    "target far out": lambda: call("nll_loss", leaf(2, 3), torch.tensor([0, 2**40])),
    "batch differs": lambda: call("cross_entropy", leaf(2, 3), torch.tensor([0, 1, 2])),
    "positions differ": lambda: call("cross_entropy", leaf(2, 3, 4), torch.zeros(2, 5).long()),
    "floating classes": lambda: call("cross_entropy", leaf(2, 3), torch.zeros(2)),
    "too few weights": lambda: call("nll_loss", leaf(2, 3), torch.tensor([0, 1]), torch.ones(2)),
    "smoothing above one": lambda: call("cross_entropy", leaf(2, 3), torch.tensor([0, 1]), label_smoothing=1.5),
    "reduction": lambda: call("smooth_l1_loss", leaf(3), leaf(3), reduction="avg"),
    "negative beta": lambda: call("smooth_l1_loss", leaf(3), leaf(3), beta=-1.0),
    "one value per channel": lambda: call("batch_norm", leaf(1, 3), None, None, training=True),
    "no statistics": lambda: call("batch_norm", leaf(2, 3), None, None),
    "short weight": lambda: call("batch_norm", leaf(2, 3), None, None, leaf(2), training=True),
    "short statistics": lambda: call("instance_norm", leaf(2, 3, 4), torch.zeros(2), torch.ones(2)),
    "floating ignore_index": lambda: call("cross_entropy", leaf(2, 3), torch.tensor([0, 1]), ignore_index=1.0),
    "integer weights": lambda: call("nll_loss", leaf(2, 3), torch.tensor([0, 1]), torch.tensor([1, 2, 3])),
    "a list of classes": lambda: call("cross_entropy", leaf(2, 3), [0, 1]),
    "no target": lambda: call("nll_loss", leaf(2, 3), None),
    "a list of weights": lambda: call("batch_norm", leaf(2, 3), None, None, [1.0, 1.0, 1.0], training=True),
    "a list as input": lambda: call("bilinear", [[1.0]], leaf(1, 1), leaf(1, 1, 1)),
    "floating groups": lambda: call("group_norm", leaf(2, 4, 3), 2.0),
    "groups": lambda: call("group_norm", leaf(2, 5, 3), 2),
    "features": lambda: call("bilinear", leaf(2, 3), leaf(2, 4), leaf(5, 4, 3)),
    "row": lambda: call("index", leaf(4, 3), torch.tensor([1, -5])),
    "column that would fit the flat tensor": lambda: call("index", leaf(4, 3), (torch.tensor([0]), torch.tensor([3]))),
    "mask": lambda: call("index", leaf(4, 3), torch.ones(3, dtype=torch.bool)),
    "floating index": lambda: call("index", leaf(4, 3), torch.ones(2)),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_raises_what_pytorch_raises(name, backend):
    with torch.device("cpu"), pytest.raises((IndexError, ValueError, RuntimeError, TypeError)) as theirs:
        fn, args = BAD[name]()
        fn(PYTORCH, *args)
    fn, args = BAD[name]()
    if "out of bounds" in str(theirs.value) and asserts_on_device(backend):
        pytest.skip("test_cuda.py gives it a process of its own")
    with pytest.raises(theirs.type):
        fn(ours, *args)


def test_offsets_past_two_to_the_31(backend):
    """The gap between the two rows is never touched, so it costs no memory."""
    x = torch.empty_strided((2, 5), (2**31 + 8, 1), dtype=torch.bfloat16).copy_(torch.randn(2, 5)).requires_grad_()
    for fn, args in (call("cross_entropy", x, torch.tensor([1, 3])), call("batch_norm", x, None, None, training=True)):
        compact = [x.detach().contiguous().requires_grad_(), *args[1:]]
        torch.testing.assert_close(results(fn, ours, args), results(fn, ours, compact))


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2)])
def test_with_fixed_statistics_an_infinite_input_has_a_finite_gradient(shape, backend):
    fn, args = norm("batch_norm", leaf(shape), tracked=True)
    args[0].detach()[0, 1] = math.inf
    torch.testing.assert_close(results(fn, ours, args)[1], results(fn, PYTORCH, args)[1])


@pytest.mark.parametrize("beta", [math.inf, 1e-50])
def test_an_extreme_beta(beta, backend):
    x = leaf(5)
    assert ours.smooth_l1_loss(x, x.detach(), beta=beta) == 0
