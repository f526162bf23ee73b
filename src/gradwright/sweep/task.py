"""One operator in one dtype. This runs inside a worker."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from gradwright.case.case import Broken, Refused
from gradwright.case.survey import surveyed
from gradwright.case.watch import current_watcher, watched
from gradwright.checks import CHECKS
from gradwright.engine import Examination, examine
from gradwright.exam import Settings
from gradwright.fault import Fault
from gradwright.merge import Group, recurs
from gradwright.report.explain import to_finding
from gradwright.report.model import CheckOutcome, OperatorOutcome, Report
from gradwright.sweep.plan import Plan, Task
from gradwright.sweep.samples import Sample, most_diverse, samples

VARIED_SAMPLES = 12  # of each operator get every check; all the others are checked as they are
_VARIED_BUDGET = 200  # operator calls in their forward passes, so that a transformer costs no more than a dozen sums
_EVERY_CHECK = [name for name in CHECKS if name not in ("compile", "reference")]
_AS_GIVEN = ["gradient", "reentrant", "device"]
_WITHOUT_GRADIENT = ["layout", "device"]
_ENOUGH_FAILURES = 4  # samples, after which a check tells nothing new of this operator


def run_task(plan: Plan, task: Task) -> Report:
    with warnings.catch_warnings(action="ignore"):
        found = samples(task, plan.seed)
        tally = _Tally(plan, task)
        varied = most_diverse(found, VARIED_SAMPLES)
        for index in sorted(range(len(found)), key=lambda index: index not in varied):
            if tally.is_stopped:
                break
            watcher = current_watcher()
            with watched(lambda step, i=index, w=watcher: w(f"{step} of sample {i}")) if watcher else nullcontext():  # type: ignore[misc]
                tally.add(found[index], index in varied)
    return tally.report()


def _breaks_on_cpu(fault: Fault) -> bool:
    try:
        fault.case.mapped(torch.Tensor.cpu).evaluate()
    except (Refused, Broken) as error:
        return isinstance(error, Broken)
    return False


class _Tally:
    def __init__(self, plan: Plan, task: Task) -> None:
        self.plan, self.task, self.device = plan, task, torch.device(plan.device)
        self.outcome = OperatorOutcome(
            task.op, "unjudged", dtypes=[task.dtype], note="its result is undefined, or it has no samples"
        )
        self._report = Report(task.op, "sweep", operators=[self.outcome])
        self._groups: list[Group] = []  # one for each finding
        self._variations: dict[str, int] = {}
        self._failures: dict[str, int] = {}
        self._refusals: list[str] = []
        self._spent, self._left_out = 0.0, 0

    def add(self, sample: Sample, is_varied: bool) -> None:
        try:
            with surveyed(sample.function, sample.args, sample.kwargs, self.plan.seed, self.device) as case:
                cost = max(case.subject.traits.calls, case.size // 1000)
                is_varied = is_varied and self._spent < _VARIED_BUDGET
                self._spent += cost if is_varied else cost / 30
                if self._spent > 3 * _VARIED_BUDGET and not is_varied:
                    self._left_out += 1
                    return
                names = _EVERY_CHECK if is_varied else _AS_GIVEN
                if not case.subject.traits.has_graph:
                    self.outcome.note = "it has no gradient"
                    is_comparable = case.devices and case.subject.traits.has_outputs
                    names = [name for name in names if name in _WITHOUT_GRADIENT and is_comparable]
                if names := [name for name in names if self._failures.get(name, 0) < _ENOUGH_FAILURES]:
                    self._record(sample, examine(case, Settings(vary=is_varied), names))
        except Refused as refusal:
            self._refusals.append(str(refusal))
        except Broken as broken:
            self._record(sample, Examination.of_crash(broken, ["gradient"]))

    @property
    def is_stopped(self) -> bool:
        return self._failures.get("gradient", 0) > _ENOUGH_FAILURES

    def _record(self, sample: Sample, examination: Examination) -> None:
        if not examination.is_offered:
            self._refusals.append(examination.undecided)
            return
        self.outcome.note = examination.undecided or self.outcome.note
        self.outcome.count += (
            any(check.status != "skipped" for check in examination.outcomes) and not examination.undecided
        )
        for check in examination.outcomes:
            self._variations[check.name] = self._variations.get(check.name, 0) + check.variations
            self._failures[check.name] = self._failures.get(check.name, 0) + (
                check.status == "fail" and check.name != "device"
            )
            if check.status != "skipped" and self.outcome.checks.get(check.name) != "fail":
                self.outcome.checks[check.name] = check.status
        for name, fault in examination.faults:
            if fault.symptom in ("crash", "hang"):  # Each further one would cost a new worker.
                self._failures[name] = _ENOUGH_FAILURES + 1
        for group in examination.groups():
            self._add_finding(sample, group)

    def _add_finding(self, sample: Sample, group: Group) -> None:
        fault = group.fault
        for earlier, finding in zip(self._groups, self._report.findings):
            if recurs(earlier, group):
                finding.also.append(f"{group.check}: another sample")
                return
        self._groups.append(group)
        finding = to_finding(group.check, fault, group.also, self.plan.imports, self.task.op)
        finding.dtype = self.task.dtype
        if self.device.type != "cpu":
            finding.cpu_too = (
                _breaks_on_cpu(fault) if group.check == "device" else self._fails_on_cpu(sample, [group.check])
            )
        self._report.findings.append(finding)

    def _fails_on_cpu(self, sample: Sample, names: Sequence[str]) -> bool:
        try:
            with surveyed(sample.function, sample.args, sample.kwargs, self.plan.seed) as case:
                return bool(examine(case, Settings(), names).faults)
        except Refused:
            return False
        except Broken:
            return True

    def report(self) -> Report:
        outcome = self.outcome
        if self._report.findings or outcome.count:
            outcome.status = "fail" if self._report.findings else "pass"
            outcome.note = f"{len(self._refusals)} samples do not run: {self._refusals[0]}" if self._refusals else ""
            if self._left_out:
                outcome.note = f"{self._left_out} costly samples were left out. {outcome.note}".strip()
        elif self._refusals:
            outcome.status, outcome.note = "unsupported", self._refusals[0]
        self._report.checks = [
            CheckOutcome(name, status, self._variations[name]) for name, status in outcome.checks.items()
        ]
        return self._report
