import ast
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from zoo.faults import FAULTS, leaf, rule

from gradwright import Finding, Report, UsageError, check

HOSTILE = "<script>alert(1)</script>\x1b[31m\n\"\"\"'''\nraise SystemExit #{{7*7}}"


def test_users_text_stays_text():
    wrong = rule(torch.sin, lambda g, x: g)
    report = check(lambda batch, **_: wrong(batch[HOSTILE]), ({HOSTILE: leaf(3)},), {HOSTILE: 1}, raise_exception=False)
    report.subject = HOSTILE
    assert "\x1b" not in str(report)
    assert "<script>alert" not in report.to_html()
    assert "alert(1)" in ElementTree.fromstring(report.to_junit()).find(".//failure").get("message")
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(report.findings[0].repro)))


@given(st.floats(), st.text())
def test_json_gives_the_report_back(number, text):
    report = Report(text, findings=[Finding("gradient", "wrong", text, text, found=number, index=[1])])
    assert Report.from_dict(json.loads(report.to_json())) == report
    ElementTree.fromstring(report.to_junit())


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "stored").glob("*.json")), ids=lambda path: path.name)
def test_a_stored_report_opens_whole(path):
    report = Report.load(path)
    assert report.to_dict() == json.loads(path.read_text())
    assert report.findings[0].summary in str(report)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON"),
        ("[]", "no format_version"),
        ('{"format_version": 99}', "Upgrade"),
        ('{"format_version": 1}', "subject"),
    ],
)
def test_another_file_is_refused(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        Report.load(tmp_path / "report.json")


def test_saved_scripts_take_their_tensors_along(tmp_path):
    report = check(*FAULTS["zero_gradient_on_a_large_tensor"][1](True), only=["gradient"], raise_exception=False)
    (script,) = report.save_repros(tmp_path / "out")
    assert torch.load(script.with_suffix(".pt"))[0].shape == (512, 512)
    assert report.findings[0].repro_data not in script.read_text()
