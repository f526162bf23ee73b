"""`gradwright.check` and the drop-in `gradcheck` beside PyTorch's. Run with no arguments for every table."""

import subprocess
import sys
import warnings

import torch
import torch.nn.functional as F
from timing import markdown_header, markdown_row, peak_memory, seconds_per_call, side_by_side

import gradwright

FUNCTIONS = {
    "elementwise": lambda x: x * x.sigmoid(),
    "softmax": lambda x: x.softmax(-1),
    "normalisation": lambda x: F.layer_norm(x, x.shape[-1:]),
    "scalar loss": lambda x: F.smooth_l1_loss(x, torch.zeros_like(x)),
}


def example(*shape, dtype=torch.float32):
    return (torch.randn(*shape, dtype=dtype, requires_grad=True),)


def milliseconds(seconds):
    return f"{seconds * 1e3:,.{0 if seconds > 0.02 else 1}f} ms"


def whole_check():
    """PyTorch's checker gets float64, which it needs. Ours gets the float32 that users have."""
    print(markdown_header(["10,000 elements", "gradcheck", "check, all default checks", "Ratio"]))
    for name, fn in FUNCTIONS.items():
        wide, narrow = example(100, 100, dtype=torch.float64), example(100, 100)
        theirs = seconds_per_call(lambda: torch.autograd.gradcheck(fn, wide))
        ours = side_by_side({"": lambda: gradwright.check(fn, narrow)})[""]
        print(markdown_row([name, milliseconds(theirs), milliseconds(ours), f"{theirs / ours:.0f}x"]), flush=True)


def first_order():
    print(markdown_header(["1,000,000 elements", "gradcheck, fast mode", "`gradient`, float64", "`gradient`, float32"]))
    for name, fn in FUNCTIONS.items():
        wide, narrow = example(1000, 1000, dtype=torch.float64), example(1000, 1000)
        jobs = {
            "theirs": lambda: torch.autograd.gradcheck(fn, wide, fast_mode=True),
            "wide": lambda: gradwright.check(fn, wide, only=["gradient"]),
            "narrow": lambda: gradwright.check(fn, narrow, only=["gradient"]),
        }
        print(markdown_row([name, *map(milliseconds, side_by_side(jobs).values())]), flush=True)


def drop_in():
    print(markdown_header(["Elements", "PyTorch's gradcheck", "in fast mode", "gradwright.gradcheck"]))
    fn = FUNCTIONS["softmax"]
    for shape in ((3,), (7, 9), (31, 33), (1000, 1000)):
        x = example(*shape, dtype=torch.float64)
        jobs = {
            "slow": lambda: torch.autograd.gradcheck(fn, x),
            "fast": lambda: torch.autograd.gradcheck(fn, x, fast_mode=True),
            "ours": lambda: gradwright.gradcheck(fn, x),
        }
        if x[0].numel() > 10_000:
            del jobs["slow"]
        times = side_by_side(jobs)
        cells = [milliseconds(times[key]) if key in times else "8 TB of Jacobian" for key in ("slow", "fast", "ours")]
        print(markdown_row([f"{x[0].numel():,}", *cells]), flush=True)


def scaling():
    titles = ["float32", "check, 1e6", "check, 1e7", "Growth", "The function's growth", "Peak memory at 1e7"]
    print(markdown_header(titles))
    for name, fn in FUNCTIONS.items():
        checks, steps = [], []
        for x in (example(1000, 1000), example(10_000, 1000)):
            jobs = {"check": lambda: gradwright.check(fn, x), "step": lambda: torch.autograd.grad(fn(*x).sum(), x)}
            times = side_by_side(jobs, rounds=3)
            checks.append(times["check"])
            steps.append(times["step"])
        memory = subprocess.run([sys.executable, __file__, "memory", name], capture_output=True, text=True).stdout
        growth = [f"{large / small:.1f}x" for small, large in (checks, steps)]
        print(markdown_row([name, *map(milliseconds, checks), *growth, memory.strip()]), flush=True)


def memory(name):
    """In a process of its own: the rise in peak memory, over the size of the example's inputs and outputs."""
    fn = FUNCTIONS[name]
    gradwright.check(fn, example(10, 10))
    before = peak_memory()
    x = example(10_000, 1000)
    gradwright.check(fn, x)
    rise = peak_memory() - before
    print(f"{rise / (x[0].nbytes + fn(*x).nbytes):.1f}x")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if sys.argv[1:]:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        for table in (whole_check, first_order, drop_in, scaling):
            table()
            print()
