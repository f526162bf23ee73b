"""Run gradwright on hand-written backward passes from published packages, and compare with the settled truth.

    pip install --no-deps --target FOLDER -r benchmarks/field/requirements.txt
    PYTHONPATH=FOLDER python benchmarks/field/run.py ['liger-kernel/*' ...]

The truths are model-labelled, from calculations that do not use gradwright. The exit status is 1 on any mismatch.
"""

import argparse
import importlib
import os
import sys
import time
import traceback
import warnings
from collections import Counter
from fnmatch import fnmatch

import torch
from common import CASES

import gradwright

FIELDS = "interpreted", "solvers", "geometry", "signals", "attention", "surrogates", "models"
FIRST_ORDER = {"gradient", "grad_output", "shape"}  # any of these says that the example's own gradient is wrong


def load():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")
    for field in FIELDS:
        importlib.import_module(field)
    return CASES


def examine(case):
    """Return the report, and what it found: checks by name, or an audit's operators."""
    torch.manual_seed(0)
    function, *args = case.build()
    if case.name.startswith("audit/"):
        with gradwright.audit(function, raise_exception=False) as report:
            function(*args).square().mean().backward()
        return report, {finding.op.rpartition(".")[2] for finding in report.findings}
    report = gradwright.check(function, tuple(args), raise_exception=False)
    return report, {finding.check for finding in report.findings}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("globs", nargs="*", default=["*"], metavar="GLOB", help="names of the cases to run")
    parser.add_argument("--verbose", action="store_true", help="print every report, not only the mismatches")
    options = parser.parse_args()
    cases = [case for case in load() if any(fnmatch(case.name, glob) for glob in options.globs)]
    if not cases:
        parser.error("no case has such a name")

    totals = Counter()
    for case in cases:
        start = time.perf_counter()
        try:
            report, found = examine(case)
            verdict = report.verdict
        except Exception:
            report, found, verdict = traceback.format_exc(), set(), "error"
        seconds = time.perf_counter() - start
        decided = verdict in ("pass", "fail")
        false, missed = found - case.truth.keys(), case.truth.keys() - found
        faults = [f"FALSE ALARM {name}" for name in sorted(false)] + [f"MISSED {name}" for name in sorted(missed)]
        faults += [] if decided else ["UNDECIDED"]
        outcome = ", ".join(faults) or "matches"
        print(f"{case.name:40} {verdict:12} {','.join(sorted(found)):36} {seconds:6.1f} s  {outcome}", flush=True)
        if faults or options.verbose:
            print(report, *(f"Truth: [{name}] {why}" for name, why in case.truth.items()), "", sep="\n", flush=True)
        audit = case.name.startswith("audit/")
        totals.update(
            audits=audit,
            first_order=not audit and decided and bool(found & FIRST_ORDER) == bool(case.truth.keys() & FIRST_ORDER),
            false=len(false),
            missed=len(missed),
            undecided=not decided,
        )

    checked = len(cases) - totals["audits"]
    packages = {case.name.partition("/")[0] for case in cases} - {"audit"}
    print(f"\n{checked} cases from {len(packages)} packages, and {totals['audits']} audits")
    print(f"Right first-order verdicts: {totals['first_order']} of {checked}")
    print(f"False alarms: {totals['false']}. Misses: {totals['missed']}. Undecided: {totals['undecided']}.")
    return int(totals["false"] + totals["missed"] + totals["undecided"] > 0)


if __name__ == "__main__":
    sys.exit(main())
