"""Outputs and gradients, against PyTorch's in float64 and against the checker."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from operators import CALLS, PYTORCH, asserts_on_device, call, cast, labels, last, norm, results, weights
from zoo.faults import leaf

import gradwright
from gradwright.nn import functional as ours

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
per_backend = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors])


def assert_accurate(fn, args, dtype, slack=1.0):
    """No further from float64 than PyTorch is, or than one rounding of the result."""
    narrow = cast(args, dtype)
    truth = results(fn, PYTORCH, [x.contiguous() if torch.is_tensor(x) else x for x in cast(narrow, torch.float64)])
    theirs = results(fn, PYTORCH, [x.contiguous() if torch.is_tensor(x) else x for x in cast(narrow, dtype)])
    floor = 1e-12 if dtype == torch.float64 else torch.finfo(dtype).eps * (4 if dtype == torch.float32 else 1)
    for found, peer, expected in zip(results(fn, ours, narrow), theirs, truth, strict=True):
        assert (found.shape, found.dtype) == (peer.shape, peer.dtype)
        assert torch.equal(found.isnan(), expected.isnan())
        error, peer_error = ((x.double() - expected).nan_to_num().norm() for x in (found, peer))
        assert error <= max(slack * peer_error, floor * expected.nan_to_num().norm())


@pytest.mark.parametrize("name", CALLS)
def test_the_checker_passes_to_the_third_order(name, backend):
    fn, args = CALLS[name]()
    # The interpreter takes minutes over a thousand samples. The tests below cover sizes for it.
    report = gradwright.check(partial(fn, ours), args, order=3, skip=["sizes"] if backend == "triton" else [])
    assert "not offered" not in str(report)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_it_is_as_accurate_as_pytorch(name, dtype, backend):
    assert_accurate(*CALLS[name](), dtype)


LARGE = {
    "nll": lambda: call("nll_loss", leaf(301, 503), labels(503, 301), weights(503)),
    "nll, spatial": lambda: call("nll_loss", leaf(2, 7, 101, 103), labels(7, 2, 101, 103), reduction="none"),
    "entropy": lambda: call("cross_entropy", leaf(37, 5003), labels(5003, 37), weights(5003), label_smoothing=0.1),
    "entropy, spatial": lambda: call("cross_entropy", leaf(3, 19, 41, 43), labels(19, 3, 41, 43), label_smoothing=0.1),
    "smooth l1": lambda: call("smooth_l1_loss", leaf(401, 307), leaf(401, 307)),
    "batch": lambda: norm("batch_norm", leaf(5, 11, 43, 47), tracked=True, training=True),
    "batch, few channels": lambda: norm("batch_norm", leaf(5, 3, 93, 97), training=True),
    "batch, channels last": lambda: norm("batch_norm", last(leaf(5, 11, 63, 67)), tracked=True, training=True),
    "batch, evaluating": lambda: norm("batch_norm", last(leaf(5, 11, 63, 67)), tracked=True),
    "group, few": lambda: call("group_norm", leaf(1, 12, 93, 97), 2, leaf(12), leaf(12)),
    "group, channels last": lambda: call("group_norm", last(leaf(2, 12, 93, 97)), 3, leaf(12), leaf(12)),
    "instance, channels last": lambda: norm("instance_norm", last(leaf(9, 12, 93, 97)), tracked=True),
    "bilinear": lambda: call("bilinear", leaf(301, 43), leaf(301, 47), leaf(31, 43, 47)),
    "rows": lambda: call("index", leaf(3001, 129), torch.randint(3001, (2003,))),
    "pairs": lambda: call("index", leaf(301, 129), (torch.randint(301, (200_003,)), torch.randint(129, (200_003,)))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_large_inputs_are_right_and_repeat_on_any_number_of_threads(name, dtype, backend):
    fn, args = LARGE[name]()
    assert_accurate(fn, args, dtype, slack=1.5)
    threads, runs = torch.get_num_threads(), []
    for count in (1, 2, 2) if backend == "numba" and name != "bilinear" else (2, 2):
        torch.set_num_threads(count)
        runs.append(results(fn, ours, cast(args, dtype)))
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in LARGE if name.startswith(("batch", "group", "instance"))])
def test_large_second_derivatives(name, backend):
    fn, args = LARGE[name]()

    def penalty(namespace, *args):
        output = fn(namespace, *args)
        inputs = [x for x in args if torch.is_tensor(x) and x.requires_grad]
        return sum(g.square().sum() for g in torch.autograd.grad(output.sin().sum(), inputs, create_graph=True))

    wide = [x.contiguous() if torch.is_tensor(x) else x for x in cast(args, torch.float64)]
    torch.testing.assert_close(results(penalty, ours, cast(args, torch.float64)), results(penalty, PYTORCH, wide))


@pytest.mark.parametrize("name", ["batch", "batch, channels last", "group", "instance"])
def test_a_mean_far_larger_than_the_spread(name, backend):
    fn, (x, *rest) = CALLS[name]()
    args = [(x.detach() + 1e5).requires_grad_(), *rest]
    torch.testing.assert_close(
        cast(results(fn, ours, cast(args, torch.float32)), torch.float64),
        results(fn, ours, cast(args, torch.float64)),
        rtol=1e-5,
        atol=1e-5,
    )
    assert_accurate(fn, args, torch.float32)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e30, -1e30])
@pytest.mark.parametrize("name", ["entropy", "entropy, spatial", "entropy, probabilities", "smooth l1", "nll"])
def test_extreme_inputs_give_what_pytorch_gives(name, value, backend):
    fn, args = CALLS[name]()
    args[0].detach().view(-1)[2] = value
    torch.testing.assert_close(fn(ours, *args), fn(PYTORCH, *args), equal_nan=True)


@st.composite
def subscripts(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    count = draw(st.integers(0, 3))
    items = []
    for size in shape[: draw(st.integers(0, len(shape)))]:
        place = st.integers(-size - 1, size)
        places = st.lists(place, min_size=count, max_size=count)
        mask = st.lists(st.booleans(), min_size=size, max_size=size).map(torch.tensor)
        tensor = places.map(lambda values: torch.tensor(values, dtype=torch.int64))
        steps = st.builds(slice, st.none() | place, st.none() | place, st.none() | st.just(2))
        items.append(draw(st.one_of(place, places, tensor, tensor.map(lambda t: t[:, None].int()), mask, steps)))
        items += draw(st.sampled_from([[], [], [], [], [None], [True], [False]]))
    if draw(st.booleans()):
        items.insert(draw(st.integers(0, len(items))), ...)
    return shape, tuple(items)


@settings(per_backend, max_examples=300)
@given(subscripts(), st.booleans())
def test_index_is_pytorchs_subscript(backend, example, transposed):
    shape, items = example
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_() if transposed else leaf(shape)
    fn, args = call("index", x, items)
    try:
        with torch.device("cpu"):  # where an index out of range is an exception
            expected = results(fn, PYTORCH, [x.cpu(), tuple(i.cpu() if torch.is_tensor(i) else i for i in items)])
    except IndexError as error:
        if not ("out of bounds" in str(error) and asserts_on_device(backend)):
            with pytest.raises(IndexError):
                fn(ours, *args)
    else:
        if expected[0].numel():  # PyTorch checks no index where the result is empty.
            torch.testing.assert_close(results(fn, ours, args), expected, check_device=False)


@per_backend
@given(
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(1, 5),
    st.lists(st.integers(2, 9), min_size=1, max_size=3),
    st.booleans(),
)
def test_group_norm_at_any_size(backend, batch, groups, width, rest, channels_last):
    torch.manual_seed(0)
    x = leaf(batch, groups * width, *rest)
    fn, args = call("group_norm", last(x) if channels_last else x, groups, leaf(groups * width), leaf(groups * width))
    wide = cast(args, torch.float64)
    torch.testing.assert_close(results(fn, ours, wide), results(fn, PYTORCH, [wide[0].contiguous(), *wide[1:]]))
