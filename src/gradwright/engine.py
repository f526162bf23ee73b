"""Put one case through the checks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from gradwright.case.case import Broken, Case, Refused
from gradwright.checks import CHECKS
from gradwright.exam import Exam, Settings, Skip, is_not_offered
from gradwright.fault import Fault
from gradwright.merge import Group, grouped
from gradwright.oracle.compare import relative_distance
from gradwright.oracle.differences import Point, Step
from gradwright.report.model import CheckOutcome, Report

COARSEST = 0.2  # a pass that would have missed a larger relative error than this means nothing
_ONE_FORWARD = ("shape", "reentrant", "mutation")
_UNREPEATABLE = "forward gives another result each time, even with the generators seeded. Fix its randomness or state."
_ORACLE_CHECKS = {"gradient", "sizes", "values", "indices", "second_order"}


@dataclass
class Examination:
    exam: Exam
    outcomes: list[CheckOutcome] = field(default_factory=list)
    faults: list[tuple[str, Fault]] = field(default_factory=list)
    resolution: float | None = None
    undecided: str = ""
    is_offered: bool = True  # whether backward is

    @staticmethod
    def of_crash(broken: Broken, names: Sequence[str]) -> "Examination":
        """For an example whose very first forward ended an earlier process."""
        outcomes = [CheckOutcome(names[0], "fail", 1)]
        outcomes += [CheckOutcome(other, "skipped", note="forward does not run") for other in names[1:]]
        return Examination(Exam(broken.case, Settings()), outcomes, [(names[0], Fault.of(broken))])

    def groups(self) -> list[Group]:
        return grouped(self.faults, vars(self.exam).get("small", self.exam.example).variation)

    def report(self, subject: str, imports: tuple[str, ...] = ()) -> Report:
        report = Report(subject, checks=self.outcomes, resolution=self.resolution, undecided=self.undecided)
        report.seed, report.torch_version = self.exam.example.seed, str(torch.__version__)
        if self.faults:
            from gradwright.report.explain import to_finding

            report.findings = [to_finding(g.check, g.fault, g.also, imports) for g in self.groups()]
            report.undecided = ""
        return report


def examine(
    case: Case, settings: Settings, names: Sequence[str], on_check: Callable[[str], None] = lambda name: None
) -> Examination:
    examination = Examination(Exam(case, settings))
    exam = examination.exam
    if reason := _first_order_is_not_offered(exam):
        examination.outcomes = [CheckOutcome(name, "skipped", note="backward is not offered") for name in names]
        examination.undecided, examination.is_offered = f"backward is not offered ({reason}).", False
        return examination
    for name in names:
        on_check(name)
        outcome, faults = _run(name, exam)
        examination.outcomes.append(outcome)
        examination.faults += [(name, fault) for fault in faults]
    if any(fault.found is not None and name not in _ONE_FORWARD for name, fault in examination.faults) and not _repeats(
        exam
    ):
        examination.faults = [(name, fault) for name, fault in examination.faults if name in _ONE_FORWARD]
        examination.outcomes = [
            outcome
            if outcome.name in _ONE_FORWARD
            else CheckOutcome(outcome.name, "skipped", note="forward does not repeat")
            for outcome in examination.outcomes
        ]
        examination.undecided = _UNREPEATABLE
    elif not examination.faults:
        _weigh(examination, names)
    return examination


def _repeats(exam: Exam) -> bool:
    """Whether forward gives the same outputs each time. If not, no two runs can be compared."""
    try:
        runs = [[output.detach() for output in exam.example.forward().outputs] for _ in range(3)]
    except (Refused, Broken):
        return True
    return all(relative_distance(run, runs[0]) <= max(1e-4, 8 * exam.example.epsilon) for run in runs[1:])


def _first_order_is_not_offered(exam: Exam) -> str:
    try:
        _ = exam.result
    except Broken as broken:
        return str(broken) if is_not_offered(broken) else ""
    return ""


def _run(name: str, exam: Exam) -> tuple[CheckOutcome, list[Fault]]:
    exam.judged, exam.refusal, exam.note = 0, "", ""
    faults: list[Fault] = []
    try:
        for fault in CHECKS[name](exam):
            faults.append(fault)
    except Skip as skip:
        exam.note = exam.refusal = str(skip)
    except Refused as refusal:
        exam.refusal = str(refusal)
    except Broken as broken:
        faults.append(Fault.of(broken))
    if faults:
        return CheckOutcome(name, "fail", max(exam.judged, len(faults))), faults
    if exam.judged:
        return CheckOutcome(name, "pass", exam.judged, exam.note), faults
    reason = exam.note or (
        f"no variation could be judged ({exam.refusal})" if exam.refusal else "it has nothing to vary"
    )
    return CheckOutcome(name, "skipped", note=reason), faults


def _weigh(examination: Examination, names: Iterable[str]) -> None:
    """Nothing was found. Say how much that means."""
    exam = examination.exam
    ran = {outcome.name for outcome in examination.outcomes if outcome.status == "pass"}
    if not ran:
        examination.undecided = "none of the chosen checks applies to this example."
    elif ran & _ORACLE_CHECKS:
        resolution = exam.judgement.resolution
        if resolution <= COARSEST:
            examination.resolution = resolution
        else:
            examination.undecided = _why_undecided(exam, resolution)


def _why_undecided(exam: Exam, resolution: float) -> str:
    result = exam.oracle.result
    if not any(c and c.value.count_nonzero() for c in result.case.cotangents or ()):
        return "no output has a finite element. Give an example inside the function's domain."
    if not _repeats(exam):
        return _UNREPEATABLE
    if not all(gradient.isfinite().all() for gradient in result.gradients.values()):
        return "the gradient is not finite, and the function is not smooth there. Give an example where it is."
    point = Point(result)
    try:
        point.probe(point.direction(result.case.variables), Step(1e-3))
    except Refused as refusal:
        return f"forward refuses points near the example ({refusal}). Wrap it so that it takes any, as with a softmax."
    size = f"an error of {resolution:.0%} would pass" if math.isfinite(resolution) else "no step gives a slope"
    if exam.oracle.twin(exam.example) is None:
        return f"rounding drowns the differences ({size}). Let it take float64, or pass reference=."
    return f"the function is too rough near this example ({size}). Give another example, or pass reference=."
