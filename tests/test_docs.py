"""Every example in the docs runs."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from gradwright import Report
from gradwright.checks import CHECKS
from gradwright.sweep.baseline import Baseline

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


COMMANDS = [
    line
    for text in PAGES.values()
    for block in blocks(text, "console")
    for line in re.findall(r"\$ gradwright (.*)", block)
]


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if blocks(text, "python")])
def test_the_python_of_a_page(name):
    exec("\n".join(blocks(PAGES[name], "python")), {"__name__": "page"})


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(line, command):
    done = command(*shlex.split(line))
    assert re.match(r".*: (pass|fail)", done.stdout), done.stderr
    assert done.returncode == 0 or "instance_norm" in line


def test_the_baseline(tmp_path):
    (tmp_path / "known.toml").write_text(*blocks(PAGES["sweep.md"], "toml"))
    assert [entry.check for entry in Baseline(tmp_path / "known.toml").entries] == ["empty"]


def test_every_check_is_described():
    assert re.findall(r"^\| `(\w+)`", PAGES["checks.md"], re.MULTILINE) == list(CHECKS)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the page lists the bugs of PyTorch 2.13")
def test_the_sweep_finds_each_known_bug(command, tmp_path):
    rows = re.findall(r"^\| `([\w.]+)`[^|]*\| `(\w+)` \|", PAGES["known-bugs.md"], re.MULTILINE)
    command("sweep", "--ops", ",".join({op for op, _ in rows}), "--json", "report.json")
    found = {(finding.op, finding.check) for finding in Report.load(tmp_path / "report.json").findings}
    assert len(rows) > 30 and set(rows) <= found
