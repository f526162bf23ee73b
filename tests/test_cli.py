import shutil
from pathlib import Path

import pytest
import torch

from gradwright import Report, UsageError
from gradwright.cli.example import build_example, load_target

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_file_target_fails_and_its_fix_passes(command, python, tmp_path):
    shutil.copy(EXAMPLES / "softplus.py", tmp_path)
    done = command("check", "softplus.py:Wrong", "4x5", "--json", "out/r.json", "--html", "r.html", "--junit", "r.xml")
    assert done.returncode == 1 and "ignores grad_output" in done.stdout
    (finding,) = Report.load(tmp_path / "out/r.json").findings
    assert "<svg" in (tmp_path / "r.html").read_text()
    assert "the fault is there" in python("-c", finding.repro).stderr
    assert command("check", "softplus.py:Fixed", "4x5").returncode == 0


def test_an_undecided_run_exits_with_3(command):
    assert command("check", "torch:log", "3x:-2..-1").returncode == 3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["torch:sinn", "3x"], "Did you mean 'sin"),
        (["torch:sin", "3x", "--onyl", "layout"], "Did you mean '--only'"),
        (["torch:mm", "2x3", "2x3"], "does not run"),
        (["torch:sin", "3x", "--json", "/dev/null/report.json"], "no folder"),
    ],
)
def test_bad_usage_exits_with_2(command, args, message):
    done = command("check", *args)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_the_short_way_to_write_an_example():
    words = ["2x3", "4x", "scalar", "5:bfloat16:nograd", "6:int64:2..4", "7x:1..2", "-1", "sum", "eps=1e-5", "w=3x"]
    args, kwargs = build_example(words, None)
    described = [(tuple(x.shape), x.dtype, x.requires_grad) for x in (*args[:6], kwargs.pop("w"))]
    assert described[:3] == [((2, 3), torch.float32, True), ((4,), torch.float32, True), ((), torch.float32, True)]
    assert described[3:5] == [((5,), torch.bfloat16, False), ((6,), torch.int64, False)]
    assert set(args[4].tolist()) <= {2, 3} and args[5].min() >= 1
    assert (args[6:], kwargs) == ((-1, "sum"), {"eps": 1e-5})


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("3x:flaot16", "Did you mean 'float16'"),
        ("3:int64", "needs a range"),
        ("2xx3", "no shape"),
        ("99999x99999", "more than"),
    ],
)
def test_a_bad_example_is_refused(word, message):
    with pytest.raises(UsageError, match=message):
        build_example([word], None)


def test_a_module_class_is_built_from_constants():
    assert load_target("torch.nn:Linear(4, 3, bias=False)").weight.shape == (3, 4)
    with pytest.raises(UsageError, match="as constants"):
        load_target("torch.nn:Linear(print('run'), 3)")


def test_the_demo(python):
    assert python(EXAMPLES / "demo.py").returncode == 0
