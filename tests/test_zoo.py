"""The checker, tested with planted mistakes, their right twins, and right gradients that fool naive checkers."""

import runpy

import pytest
import torch
from zoo import faults, kernels, traps

import gradwright
from gradwright.checks import CHECKS

FAULTS = faults.FAULTS | kernels.FAULTS
TRAPS = traps.TRAPS | kernels.TRAPS


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gives_one_finding_whose_script_shows_it(name, tmp_path):
    kind, build = FAULTS[name]
    fn, args = build(True)
    report = gradwright.check(fn, args, raise_exception=False)
    (finding,) = report.findings
    assert finding.check == kind or kind not in CHECKS
    assert finding.cause.endswith(".")

    def run(function):
        script = finding.repro.replace("yours_0 = ...", "yours_0 = supplied")
        (tmp_path / "repro.py").write_text(script)
        runpy.run_path(tmp_path / "repro.py", {"supplied": function})

    assert "gradwright" not in finding.repro.replace(finding.repro_data or "-", "")
    with pytest.raises(Exception, match=None if finding.symptom == "raises" else "the fault is there"):
        run(fn)
    torch.manual_seed(0)
    run(build(False)[0])


@pytest.mark.parametrize("name", [name for name, (kind, _) in FAULTS.items() if kind in CHECKS])
def test_each_check_works_alone(name):
    kind, build = FAULTS[name]
    report = gradwright.check(*build(True), only=[kind], raise_exception=False)
    assert [finding.check for finding in report.findings] == [kind]
    assert report.ran == [kind]


@pytest.mark.parametrize("name", FAULTS)
def test_the_right_twin_passes(name):
    assert gradwright.check(*FAULTS[name][1](False), seed=1).resolution < 0.05


@pytest.mark.parametrize("name", TRAPS)
def test_an_awkward_right_gradient_passes(name):
    assert gradwright.check(*TRAPS[name]()).resolution < 0.05
