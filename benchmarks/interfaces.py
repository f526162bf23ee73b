"""Every way in, on small and large inputs. Name tables to run only those, as in `interfaces.py models report`."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import markdown_header, markdown_row, peak_memory, seconds_per_call, side_by_side
from torch import nn

import gradwright

GRADCHECK = "import torch; torch.autograd.gradcheck(torch.tanh, torch.randn(3, 4).double().requires_grad_())"
TRAINING = "import torch\nmodel = torch.nn.Linear(8, 3)\nfor _ in range(3): model(torch.randn(5, 8)).sum().backward()"
FIRST_CALLS = {
    "cross_entropy": "F.cross_entropy(x, labels)",
    "nll_loss": "F.nll_loss(x, labels, torch.rand(64))",
    "smooth_l1_loss": "F.smooth_l1_loss(x, x.detach() * 2)",
    "batch_norm": "F.batch_norm(x, None, None, training=True)",
    "group_norm": "F.group_norm(x, 4)",
    "instance_norm": "F.instance_norm(x.view(8, 64, 64))",
    "bilinear": "F.bilinear(x, x, torch.randn(8, 64, 64))",
    "index": "F.index(x, torch.randint(512, (9000,)))",
}
FIRST_CALL = """
import time, torch
x, labels = torch.randn(512, 64, requires_grad=True), torch.randint(64, (512,))
start = time.perf_counter()
from gradwright.nn import functional as F
{}.sum().backward()
print(time.perf_counter() - start)
"""


def duration(seconds):
    return f"{seconds:.{1 if seconds < 20 else 0}f} s" if seconds > 0.3 else f"{seconds * 1e3:.3g} ms"


def python(*args, **environment):
    done = subprocess.run([sys.executable, *args], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def functions():
    """PyTorch's two checkers together cover `gradient` and `second_order`, on the example alone."""

    def slow(x):
        time.sleep(0.01)
        return x.tanh()

    print(markdown_header(["Function", "gradcheck and gradgradcheck", "gradwright's two drop-ins", "check"]))
    for name, fn, shape in (("3 elements", torch.tanh, (3,)), ("10 ms a call, 300 elements", slow, (15, 20))):
        x = (torch.randn(shape, dtype=torch.float64, requires_grad=True),)
        jobs = {
            "theirs": lambda: torch.autograd.gradcheck(fn, x) and torch.autograd.gradgradcheck(fn, x),
            "ours": lambda: gradwright.gradcheck(fn, x) and gradwright.gradgradcheck(fn, x),
            "check": lambda: gradwright.check(fn, x),
        }
        times = map(seconds_per_call, jobs.values()) if fn is slow else side_by_side(jobs).values()
        print(markdown_row([name, *map(duration, times)]), flush=True)


class OnePercentOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * 1.01


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True), 8), (2, 32, 1024)


def two_matrices():
    return nn.Sequential(nn.Linear(7072, 7072), nn.ReLU(), nn.Linear(7072, 7072)), (16, 7072)


def transformer_with_a_fault():
    module, shape = transformer()
    layer = module.layers[5].linear1
    layer.forward = lambda x: F.linear(x, OnePercentOff.apply(layer.weight), layer.bias)
    return module, shape


def models():
    print(markdown_header(["Module", "Parameters", "check", "Peak memory", "Verdict"]))
    for build in (transformer, two_matrices, transformer_with_a_fault):
        print(python(__file__, "--model", build.__name__), end="", flush=True)


def model(name):
    """In a process of its own, for its peak memory."""
    module, shape = globals()[name]()
    start = time.perf_counter()
    report = gradwright.check(module, (torch.randn(shape, requires_grad=True),), raise_exception=False)
    seconds, count = time.perf_counter() - start, sum(parameter.numel() for parameter in module.parameters())
    verdict = " ".join([report.verdict, *(f"({finding.input})" for finding in report.findings)])
    memory = f"{peak_memory() / 1e9:.1f} GB"
    print(markdown_row([name.replace("_", " "), f"{count / 1e6:.0f} million", duration(seconds), memory, verdict]))


def commands():
    print(markdown_header(["From a cold start", "Time"]))
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "train.py"
        script.write_text(TRAINING)
        runs = {
            "`gradwright --help`": ("-m", "gradwright", "--help"),
            "A script with one `torch.autograd.gradcheck`": ("-c", GRADCHECK),
            "The same with `gradwright.gradcheck`": (
                "-c",
                "import gradwright;" + GRADCHECK.replace("torch.autograd", "gradwright"),
            ),
            "`gradwright check torch:tanh 3x4`": ("-m", "gradwright", "check", "torch:tanh", "3x4"),
            "A three-step training script": (script,),
            "`gradwright audit` on it": ("-m", "gradwright", "audit", script),
            "`gradwright sweep --ops tanh`": ("-m", "gradwright", "sweep", "--ops", "tanh"),
            "`gradwright sweep --ops nn.functional.conv2d`": (
                "-m",
                "gradwright",
                "sweep",
                "--ops",
                "nn.functional.conv2d",
            ),
        }
        for name, args in runs.items():
            print(
                markdown_row([name, duration(min(seconds_per_call(lambda: python(*args)) for _ in range(2)))]),
                flush=True,
            )


def first_calls():
    print(markdown_header(["Import and first call", "Cold kernel cache", "Warm"]))
    for name, call in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as folder:
            times = [float(python("-c", FIRST_CALL.format(call), NUMBA_CACHE_DIR=folder)) for _ in range(2)]
        print(markdown_row([name, *map(duration, times)]), flush=True)


def report():
    whole = gradwright.check(lambda x: x * x.detach(), torch.randn(12, 20, requires_grad=True), raise_exception=False)
    whole.findings = whole.findings[:1] * 1000
    with tempfile.TemporaryDirectory() as folder:
        stored = Path(folder) / "report.json"
        jobs = {
            "Text": lambda: str(whole),
            "JSON": lambda: stored.write_text(whole.to_json()),
            "Loading it": lambda: gradwright.Report.load(stored),
            "JUnit": whole.to_junit,
            "HTML": whole.to_html,
            "Scripts": lambda: whole.save_repros(folder),
        }
        print(markdown_header(["1,000 findings", *jobs]))
        print(markdown_row(["Time", *map(duration, side_by_side(jobs, rounds=3).values())]))


def workers():
    """Two sweeps that share nothing show what the machine's second core is worth."""

    def sweep(count, seed="0"):
        ops = "linalg.*,fft.*,special.*,masked.[a-m]*"
        python("-m", "gradwright", "sweep", "--fresh", "--ops", ops, "--workers", count, "--seed", seed)

    one, two = (seconds_per_call(partial(sweep, count)) for count in "12")
    with ThreadPoolExecutor(2) as threads:
        pair = seconds_per_call(lambda: list(threads.map(sweep, "11", "01")))
    print(markdown_header(["One worker", "Two", "Ratio", "Ratio for two separate sweeps at once"]))
    print(markdown_row([duration(one), duration(two), f"{one / two:.2f}x", f"{2 * one / pair:.2f}x"]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if sys.argv[1:2] == ["--model"]:
        model(sys.argv[2])
    else:
        for table in sys.argv[1:] or ("functions", "models", "commands", "first_calls", "report", "workers"):
            globals()[table]()
            print()
