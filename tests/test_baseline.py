from pathlib import Path

import pytest

from gradwright import Finding, Report, UsageError
from gradwright.report.model import OperatorOutcome
from gradwright.sweep.baseline import Baseline

STORED = (Path(__file__).parent / "stored" / "baseline_1.toml").read_text()


def swept(**statuses):
    """A report in which each operator's `layout` check has this status."""
    operators = [OperatorOutcome(op, s, 1, ["float32"], checks={"layout": s}) for op, s in statuses.items()]
    failing = [op for op, status in statuses.items() if status == "fail"]
    findings = [Finding("layout", "differs", 'It is "off".\n', "", op=op, dtype="float32") for op in failing]
    return Report("", "sweep", findings, operators=operators)


def written(tmp_path, text):
    (tmp_path / "known.toml").write_bytes(text.encode())
    return Baseline(tmp_path / "known.toml")


@pytest.mark.parametrize(
    ("statuses", "verdict"),
    [
        ({"median": "fail", "sin": "pass"}, "pass"),
        ({"sin": "pass"}, "pass"),
        ({"median": "fail", "sin": "fail"}, "fail"),
        ({"median": "pass"}, "fail"),
    ],
)
def test_only_new_failures_and_entries_that_now_pass_count(tmp_path, statuses, verdict):
    report = swept(**statuses)
    written(tmp_path, STORED).apply(report)
    assert report.verdict == verdict
    assert ("line 4" in str(report)) == (statuses.get("median") == "pass")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_keeps_the_comments(tmp_path, newline):
    report = swept(median="pass", sin="fail")
    updated = written(tmp_path, STORED.replace("\n", newline)).update(report)
    assert [entry.op for entry in updated.entries] == ["nn.functional.pdist", "sin"]
    text = updated.path.read_bytes().decode()
    assert all(line + newline in text for line in STORED.splitlines() if line.startswith("#") or "pdist" in line)
    updated.apply(report)
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"median"', '"medain"', "line 5: There is no operator named 'medain'. Did you mean 'median'"),
        ('"empty"', '"emtpy"', "line 12: There is no check named 'emtpy'"),
        ('check = "empty"', 'chek = "empty"', "line 12: There is no key named 'chek'"),
        ('reason = "It reads past an expanded row."', "", "line 4: The entry has no `reason`"),
        ('"layout"', "layout", "at line 6"),
        ("[[known]]", "[[knwon]]", "line 4: There is no table or key named 'knwon'"),
        ("format_version = 1", "format_version = 2", "line 1: .* Upgrade"),
        ("format_version = 1", 'format_version = "1"', "line 1: .* without quotes"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=message):
        baseline = written(tmp_path, STORED.replace(old, new, 1))
        baseline.require_names(["median", "nn.functional.pdist"], ["layout", "empty"], ["float32"])
