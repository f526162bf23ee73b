"""Calls of every operator with every option. Each entry is `(fn, args)`, where `fn` takes the namespace first."""

import types

import torch
import torch.nn.functional as F
from zoo.faults import leaf

PYTORCH = types.SimpleNamespace(**vars(F), index=lambda x, indices: x[indices])


def asserts_on_device(backend):
    """Whether an index out of range would end this process's use of the GPU, as it does in PyTorch."""
    return backend == "triton" and torch.get_default_device().type == "cuda"


def labels(count, *shape):
    target = torch.randint(count, shape)
    target.view(-1)[1] = -100
    return target


def weights(count):
    return torch.rand(count) + 0.1


def last(x):
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)


def call(name, *args, **options):
    return lambda namespace, *args: getattr(namespace, name)(*args, **options), args


def norm(name, x, tracked=False, **options):
    channels = x.shape[1]
    running = (torch.randn(channels), weights(channels)) if tracked else (None, None)
    return call(name, x, *running, leaf(channels), leaf(channels), **options)


CALLS = {
    "nll": lambda: call("nll_loss", leaf(6, 5), labels(5, 6)),
    "nll, weighted sum": lambda: call(
        "nll_loss", leaf(6, 5), torch.randint(5, (6,)), weights(5), reduction="sum", ignore_index=2
    ),
    "nll, spatial": lambda: call("nll_loss", leaf(2, 5, 3, 4), labels(5, 2, 3, 4), weights(5), reduction="none"),
    "nll, unbatched": lambda: call("nll_loss", leaf(5), torch.tensor(3), reduction="none"),
    "entropy": lambda: call("cross_entropy", leaf(6, 5), labels(5, 6)),
    "entropy, smoothed": lambda: call("cross_entropy", leaf(6, 5), labels(5, 6), weights(5), label_smoothing=0.2),
    "entropy, spatial": lambda: call(
        "cross_entropy", leaf(2, 5, 3, 4), labels(5, 2, 3, 4), weights(5), label_smoothing=0.1, reduction="none"
    ),
    "entropy, channels last": lambda: call(
        "cross_entropy", last(leaf(2, 5, 3, 4)), labels(5, 2, 3, 4), label_smoothing=0.1, reduction="sum"
    ),
    "entropy, probabilities": lambda: call(
        "cross_entropy", leaf(6, 5), torch.rand(6, 5), weights(5), label_smoothing=0.1
    ),
    "entropy, spatial probabilities": lambda: call(
        "cross_entropy", leaf(2, 5, 3), torch.rand(2, 5, 3), reduction="none"
    ),
    "entropy, learnt probabilities": lambda: call("cross_entropy", leaf(6, 5), torch.rand(6, 5).requires_grad_()),
    "smooth l1": lambda: call("smooth_l1_loss", leaf(6, 5), leaf(6, 5)),
    "smooth l1, each": lambda: call(
        "smooth_l1_loss", last(leaf(2, 5, 3, 4)), torch.randn(2, 5, 3, 4), beta=0.3, reduction="none"
    ),
    "smooth l1, no beta": lambda: call("smooth_l1_loss", leaf(6, 5), leaf(6, 5), beta=0.0, reduction="sum"),
    "batch": lambda: norm("batch_norm", leaf(2, 3, 4, 5), tracked=True, training=True),
    "batch, channels last": lambda: norm("batch_norm", last(leaf(2, 3, 4, 5)), training=True),
    "batch, flat and plain": lambda: call("batch_norm", leaf(7, 3), None, None, training=True),
    "batch, evaluating": lambda: norm("batch_norm", leaf(2, 3, 5), tracked=True),
    "group": lambda: call("group_norm", leaf(3, 6, 5), 2, leaf(6), leaf(6)),
    "group, channels last": lambda: call("group_norm", last(leaf(2, 6, 4, 5)), 3, leaf(6)),
    "instance": lambda: norm("instance_norm", leaf(2, 3, 4, 5), tracked=True),
    "instance, channels last": lambda: norm("instance_norm", last(leaf(2, 3, 4, 5))),
    "instance, evaluating": lambda: norm("instance_norm", leaf(2, 3, 5), tracked=True, use_input_stats=False),
    "bilinear": lambda: call("bilinear", leaf(6, 3), leaf(6, 4), leaf(5, 3, 4), leaf(5)),
    "bilinear, one output": lambda: call("bilinear", leaf(2, 3, 4), leaf(2, 3, 7), leaf(1, 4, 7)),
    "rows": lambda: call("index", leaf(7, 3), torch.randint(-7, 7, (9,))),
    "pairs": lambda: call("index", leaf(7, 3), (torch.randint(7, (5, 1)), torch.randint(3, (4,)))),
    "apart": lambda: (
        lambda namespace, x, i: namespace.index(x, (i, slice(1, None), i)),
        (leaf(6, 3, 6), torch.randint(6, (5,))),
    ),
    "mask": lambda: (lambda namespace, x, m: namespace.index(x, (..., m)), (leaf(2, 3, 4), torch.rand(3, 4) < 0.5)),
}


def cast(args, dtype):
    def one(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad) if is_float else x

    return [one(x) for x in args]


def results(fn, namespace, args, grad_output=None):
    """The output, the gradients, and the arguments afterwards, which include the running statistics."""
    output = fn(namespace, *args)
    if grad_output is None:
        grad_output = (
            torch.randn(output.shape, generator=torch.Generator().manual_seed(1), device="cpu").bfloat16().to(output)
        )
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    constants = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point() and not x.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, inputs, grad_output), *constants]
