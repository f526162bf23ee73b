"""Forward plus backward of `gradwright.nn`, beside eager PyTorch and `torch.compile`.

python benchmarks/drop_ins.py [large|huge|varied|tiny|memory|step] [--dtype bfloat16] [--device cuda] [--only WORD]

`huge` is `large` with eight times the batch, which it takes to fill a GPU. `varied` has other shapes of that size.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import types
import warnings
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from timing import markdown_header, markdown_row, peak_memory, side_by_side
from torch import nn

import gradwright

OURS = gradwright.nn.functional
PYTORCH = types.SimpleNamespace(**vars(F), index=lambda x, indices: x[indices])


def workloads(size, dtype, device):
    """By name: a function of the namespace, its leaves, the order, and the fewest passes over the largest tensor."""

    def leaf(*shape, last=False):
        x = torch.randn(shape, dtype=dtype, device=device)
        return (x.contiguous(memory_format=torch.channels_last) if last else x).requires_grad_()

    def integers(high, *shape):
        return torch.randint(high, shape, device=device)

    def classes(name, shape, passes, **options):
        x, target = leaf(*shape), integers(shape[1], shape[0], *shape[2:])
        return lambda ns: getattr(ns, name)(x, target, **options), [x], 1, passes

    def smooth_l1(shape):
        x, y = leaf(*shape), leaf(*shape).detach()
        return lambda ns: ns.smooth_l1_loss(x, y), [x], 1, 5

    def norm(name, shape, last, order):
        x, w, b = leaf(*shape, last=last), leaf(shape[1]), leaf(shape[1])
        mean, variance = torch.zeros_like(w), torch.ones_like(w)
        calls = {
            "batch_norm": lambda ns: ns.batch_norm(x, mean, variance, w, b, True),
            "group_norm": lambda ns: ns.group_norm(x, min(shape[1] // 2, 16), w, b),
            "instance_norm": lambda ns: ns.instance_norm(x, weight=w, bias=b),
        }
        return calls[name], [x, w, b], order, 5 if order == 1 else 10

    def bilinear(batch, first, second, outputs):
        leaves = [leaf(batch, first), leaf(batch, second), leaf(outputs, first, second), leaf(outputs)]
        return lambda ns: ns.bilinear(*leaves), leaves, 1, None

    def index(shape, count, dims):
        x, indices = leaf(*shape), tuple(integers(size, count) for size in shape[:dims])
        return lambda ns: ns.index(x, indices), [x], 1, None

    def pick(large, tiny):
        if size == "huge":
            return (8 * large[0], *large[1:]) if isinstance(large, tuple) else 8 * large
        return large if size == "large" else tiny

    if size == "varied":
        cases = [
            (classes, "cross_entropy", (4096, 128256), 3),
            (classes, "cross_entropy", (100_003, 1000), 3),
            (classes, "cross_entropy", (4_000_037, 10), 3),
            (classes, "cross_entropy", (16, 150, 160, 160), 3),
            (classes, "nll_loss", (16, 19, 512, 1024), 1),
            (norm, "batch_norm", (512, 1024, 14, 14), False, 1),
            (norm, "batch_norm", (512, 2048, 7, 7), True, 1),
            (norm, "batch_norm", (128, 24, 150, 150), True, 1),
            (norm, "batch_norm", (200_003, 300), False, 1),
            (norm, "group_norm", (2, 128, 512, 512), False, 1),
            (norm, "group_norm", (64, 320, 64, 64), True, 1),
            (norm, "instance_norm", (2, 32, 96, 112, 112), False, 1),
            (norm, "instance_norm", (256, 512, 500), False, 1),
        ]
        found = {f"{c[1]}, {list(c[2])}" + ", channels_last" * (c[3] is True): partial(*c) for c in cases}
        found["bilinear, 2048 x 512 x 384 to 40"] = partial(bilinear, 2048, 512, 384, 40)
        found["index, 500,009 rows of [1000, 128]"] = partial(index, (1000, 128), 500_009, 1)
        found["index, 2,000,003 rows of [3000017, 16]"] = partial(index, (3_000_017, 16), 2_000_003, 1)
        return found
    found = {
        "cross_entropy, vocabulary": partial(classes, "cross_entropy", pick((1021, 50257), (8, 10)), 3),
        "cross_entropy, spatial, smoothed": partial(
            classes, "cross_entropy", pick((8, 21, 257, 255), (2, 3, 4, 5)), 3, label_smoothing=0.1
        ),
        "nll_loss": partial(classes, "nll_loss", pick((2048, 32000), (8, 10)), 1),
        "smooth_l1_loss": partial(smooth_l1, pick((3001, 3001), (8, 10))),
    }
    shapes = {"batch_norm": (32, 64, 56, 56), "group_norm": (8, 128, 95, 97), "instance_norm": (8, 48, 161, 159)}
    for name, shape in shapes.items():
        for order in (1, 2):
            for last in (False, True):
                title = name + ", channels_last" * last + ", second order" * (order == 2)
                found[title] = partial(norm, name, pick(shape, (2, 4, 3, 5)), last, order)
    found["bilinear"] = partial(bilinear, *pick((509, 96, 127, 64), (4, 5, 6, 3)))
    found["index, rows"] = partial(index, pick((50257, 768), (10, 4)), pick(16381, 6), 1)
    found["index, pairs"] = partial(index, pick((4099, 4093), (10, 4)), pick(1_000_003, 6), 2)
    return found


def step(forward, leaves, order):
    """A job. Its grad_outputs are laid out as the results that they belong to."""
    g = torch.randn_like(forward()).requires_grad_(order == 2)
    if order == 1:
        return lambda: torch.autograd.grad(forward(), leaves, g)
    v = torch.randn_like(leaves[0])
    return lambda: torch.autograd.grad(
        torch.autograd.grad(forward(), leaves[0], g, create_graph=True), [g, *leaves[:2]], v
    )


def liger(name):
    from liger_kernel.transformers import functional

    if name == "cross_entropy, vocabulary":  # It overwrites the logits, so they drift; the time is the same.
        return types.SimpleNamespace(cross_entropy=functional.liger_cross_entropy)
    if name == "group_norm":
        return types.SimpleNamespace(
            group_norm=lambda x, groups, w, b: functional.liger_group_norm(x, w, b, len(w), groups, 1e-5)
        )
    return None


def large(chosen, options):
    source = torch.ones(1 << 26, device=options.device)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / side_by_side({"copy": partial(target.copy_, source)})["copy"]
    del source, target
    has_liger = options.device == "cuda" and find_spec("liger_kernel")
    peers = ["eager", "compiled"] + ["Liger"] * bool(has_liger)
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print(markdown_header(["ms", *peers, "gradwright", "Ratio", "Share of copy bandwidth"]))
    ratios, digits = [], 1 if options.device == "cpu" else 2
    for name, build in chosen.items():
        call, leaves, order, passes = build()
        torch.compiler.reset()
        jobs = {
            "eager": step(partial(call, PYTORCH), leaves, order),
            "gradwright": step(partial(call, OURS), leaves, order),
        }
        if order == 1:  # torch.compile offers no second order
            jobs["compiled"] = step(torch.compile(partial(call, PYTORCH)), leaves, order)
        if has_liger and (namespace := liger(name)):
            jobs["Liger"] = step(partial(call, namespace), leaves, order)
        times = side_by_side(jobs)
        ratios.append(min(times[peer] for peer in ("eager", "compiled") if peer in times) / times["gradwright"])
        share = f"{passes * leaves[0].nbytes / times['gradwright'] / bandwidth:.0%}" if passes else ""
        cells = [f"{times[key] * 1e3:.{digits}f}" if key in times else "" for key in (*peers, "gradwright")]
        print(markdown_row([name, *cells, f"{ratios[-1]:.1f}x", share]), flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x.")


def tiny(chosen, options):
    print(markdown_header(["µs", "eager", "gradwright", "Ratio"]))
    for name, build in chosen.items():
        call, leaves, order, _ = build()
        eager, ours = side_by_side(
            {ns: step(partial(call, space), leaves, order) for ns, space in enumerate((PYTORCH, OURS))}, rounds=15
        ).values()
        print(markdown_row([name, f"{eager * 1e6:.0f}", f"{ours * 1e6:.0f}", f"{eager / ours:.2f}x"]), flush=True)


def memory(chosen, options):
    """Each figure comes from a process of its own: the rise of its peak over one step."""
    if options.side:
        name, space = options.only, OURS if options.side == "ours" else PYTORCH
        for size in ("tiny", "large"):  # The first two steps load the code.
            call, leaves, order, _ = workloads(size, getattr(torch, options.dtype), "cpu")[name]()
            job = step(partial(call, space), leaves, order)
            job()
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = peak_memory()
        job()
        print(round((peak_memory() - before) / 2**20))
        return
    print(markdown_header(["MiB", "eager", "gradwright"]))
    for name in chosen:
        command = [
            "env",
            "MALLOC_MMAP_THRESHOLD_=65536",
            sys.executable,
            __file__,
            "memory",
            "--dtype",
            options.dtype,
            "--only",
            name,
            "--side",
        ]
        print(
            markdown_row(
                [name, *(subprocess.check_output([*command, side], text=True).strip() for side in ("eager", "ours"))]
            ),
            flush=True,
        )


def training(chosen, options):
    """A critic with a gradient penalty, as in WGAN-GP."""
    blocks = [(3, 32, nn.InstanceNorm2d(32, affine=True)), (32, 32, nn.GroupNorm(8, 32)), (32, 64, nn.BatchNorm2d(64))]
    layers = [layer for a, b, norm in blocks for layer in (nn.Conv2d(a, b, 3, 1 + (a != 3), 1), norm, nn.SiLU())]
    critic = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1)).to(options.device)
    real, fake = torch.randn(2, 16, 3, 96, 96, device=options.device)
    losses = {}

    def trainer(name, model):
        optimiser = torch.optim.SGD(model.parameters(), 1e-2)

        def train():
            mixed = real.lerp(fake, 0.3).requires_grad_()
            (slope,) = torch.autograd.grad(model(mixed).sum(), mixed, create_graph=True)
            loss = model(fake).mean() - model(real).mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.setdefault(name, []).append(loss.item())

        return train

    models = {"PyTorch": critic, "converted": gradwright.nn.convert(copy.deepcopy(critic))}
    times = side_by_side({name: trainer(name, model) for name, model in models.items()})
    print(markdown_header(["Critic", "ms per step", "Loss at step 1", "at step 5", "at step 9"]))
    for name, seconds in times.items():
        print(markdown_row([name, f"{seconds * 1e3:.0f}", *(f"{loss:.5f}" for loss in losses[name][:9:4])]))


if __name__ == "__main__":
    tables = {"large": large, "huge": large, "varied": large, "tiny": tiny, "memory": memory, "step": training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, default="large")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", help="in place of the default")
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    size = "large" if options.table in ("memory", "step") else options.table
    every = workloads(size, getattr(torch, options.dtype), options.device)
    with gradwright.nn.backend(options.backend) if options.backend else nullcontext():
        tables[options.table]({name: build for name, build in every.items() if options.only in name}, options)
