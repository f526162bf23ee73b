import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
from simulated import needs_sim

PLANTED = """
import threading
from zoo.faults import memory_order
from zoo.sim_device import KERNELS, torch
aten = torch.ops.aten
KERNELS[aten.softplus_backward.default] = lambda *args: aten.softplus_backward(*args) * 1.001
KERNELS[aten.tanh_backward.default] = lambda g, y: aten.tanh_backward(g, y) if g.numel() else threading.Event().wait()
KERNELS[aten.erf.default] = lambda x: aten.erf(memory_order(x) if x.ndim == 2 and x.stride(0) == 1 else x)
KERNELS[aten.bitwise_not.default] = lambda x: -x
KERNELS[aten.ceil.default] = lambda x: aten.ceil(x).nan_to_num()
KERNELS[aten.argmax.default] = lambda *args: aten.argmax(*args).int()
def missing(x):
    raise NotImplementedError("no kernel")
KERNELS[aten.lgamma.default] = missing
"""
QUICK = "abs,cos,exp,log,neg,sin,sqrt,tanh,sigmoid,erf,atan,sinh"


def load(tmp_path):
    return json.loads((tmp_path / "report.json").read_text())


@needs_sim
def test_planted_kernels_are_found_each_under_its_operator(command, python, tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    ops = "nn.functional.softplus,tanh,erf,bitwise_not,ceil,argmax,lgamma,nn.ReLU,cos"
    files = ["--json", "report.json", "--html", "report.html", "--junit", "report.xml"]
    done = command(
        "sweep", "--device", "sim", "--import", "planted", "--ops", ops, "--timeout", "4", "--workers", "1", *files
    )
    assert done.returncode == 1, done.stderr
    report = load(tmp_path)
    found = {(finding["op"], finding["check"], finding["cpu_too"]) for finding in report["findings"]}
    expected = {"nn.functional.softplus": "device", "tanh": "empty", "erf": "layout", "bitwise_not": "device"}
    expected |= {"ceil": "device", "argmax": "device"}
    assert {(op, check, False) for op, check in expected.items()} <= found
    assert {op for op, _, _ in found} == set(expected)
    statuses = {operator["name"]: operator["status"] for operator in report["operators"]}
    assert (statuses["lgamma"], statuses["cos"], statuses["nn.ReLU"]) == ("unsupported", "pass", "pass")
    assert ElementTree.parse(tmp_path / "report.xml").find("testsuite").get("failures") == "6"
    assert 'href="#finding-1"' in (tmp_path / "report.html").read_text()
    script = next(finding["repro"] for finding in report["findings"] if finding["op"] == "nn.functional.softplus")
    assert "the fault is there" in python("-c", script).stderr


def test_a_baseline_is_written_and_then_excuses(command, tmp_path):
    sweep = ["sweep", "--ops", "nn.functional.nll_loss", "--baseline", "known.toml"]
    assert command(*sweep).returncode == 2
    assert command(*sweep, "--update-baseline").returncode == 0
    with open(tmp_path / "known.toml", "a") as file:
        file.write('\n[[known]]\nop = "nn.functional.nll_loss"\ncheck = "mutation"\nreason = "old"\n')
    done = command(*sweep)
    assert done.returncode == 1 and "Now passes: nn.functional.nll_loss: mutation" in done.stdout
    assert "1. [" not in done.stdout


def test_a_misspelt_operator(command):
    done = command("sweep", "--ops", "nn.functional.sliu")
    assert done.returncode == 2 and "Did you mean 'nn.functional.silu'" in done.stderr


def start(stack, tmp_path, *args):
    process = subprocess.Popen(
        [sys.executable, "-m", *args], cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: list(tmp_path.glob("gradwright/sweeps/*/[!.]*.json"))


def test_a_killed_sweep_resumes(command, tmp_path, results):
    sweep = ["sweep", "--ops", QUICK, "--workers", "1", "--json", "report.json"]
    with ExitStack() as stack:
        start(stack, tmp_path, "gradwright", *sweep)
        wait_for(results)
    saved = len(results())
    done = command(*sweep)
    assert f"Resuming: {saved} of 12" in done.stderr and done.returncode == 0
    assert [operator["status"] for operator in load(tmp_path)["operators"]] == ["pass"] * 12
    assert not results()


def test_a_cluster_survives_the_loss_of_a_worker(tmp_path, results):
    pytest.importorskip("distributed")
    with ExitStack() as stack:
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        start(stack, tmp_path, "dask", "scheduler", *loopback, "--port", "0", "--scheduler-file", "scheduler.json")
        wait_for(
            lambda: (tmp_path / "scheduler.json").exists() and (tmp_path / "scheduler.json").read_text().endswith("}")
        )
        address = json.loads((tmp_path / "scheduler.json").read_text())["address"]
        workers = [
            start(stack, tmp_path, "dask", "worker", address, *loopback, "--nthreads", "1", "--no-nanny")
            for _ in range(2)
        ]
        sweep = start(
            stack, tmp_path, "gradwright", "sweep", "--ops", QUICK, "--scheduler", address, "--json", "report.json"
        )
        wait_for(results)
        assert sweep.poll() is None
        os.kill(workers[0].pid, signal.SIGKILL)
        assert sweep.wait(300) == 0
    assert [operator["status"] for operator in load(tmp_path)["operators"]] == ["pass"] * 12
