"""What an audit has seen so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwright.auditing.places import Place
from gradwright.case.tensors import dtype_name
from gradwright.fault import Fault
from gradwright.report.model import Finding, OperatorOutcome


@dataclass
class Ledger:
    operators: dict[str, OperatorOutcome] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    compiled: dict[str, None] = field(default_factory=dict)  # where a compiled region ran
    undecided: list[str] = field(default_factory=list)  # custom functions that the oracle could not settle
    judged_backward: bool = False

    def operator(self, name: str, tensors: Iterable[Tensor]) -> OperatorOutcome:
        """The operator's row, with these dtypes and layouts in it."""
        outcome = self.operators.setdefault(name, OperatorOutcome(name, "unjudged"))
        for tensor in tensors:
            outcome.dtypes = sorted({*outcome.dtypes, dtype_name(tensor.dtype)})
            outcome.layouts = sorted({*outcome.layouts, _layout_name(tensor)})
        return outcome

    def passed(self, outcome: OperatorOutcome, in_backward: bool) -> None:
        self.judged_backward |= in_backward
        if outcome.status == "unjudged":
            outcome.status, outcome.note = "pass", outcome.note and f"some calls were not judged: {outcome.note}"

    def unjudged(self, outcome: OperatorOutcome, reason: str) -> None:
        outcome.note = reason if outcome.status == "unjudged" else f"some calls were not judged: {reason}"

    def failed(
        self, outcome: OperatorOutcome, check: str, fault: Fault, place: Place, per_module: bool = False
    ) -> None:
        """A built-in operator that is wrong in many places is one finding."""
        from gradwright.report.explain import to_finding

        outcome.status = "fail"
        for earlier in self.findings:
            is_elsewhere = earlier.module != place.module
            if (earlier.op, earlier.symptom) == (outcome.name, fault.symptom) and not (per_module and is_elsewhere):
                earlier.also.append(f"in {place.module or 'the model'}" if is_elsewhere else "another call")
                return
        finding = to_finding(check, fault, [], op=outcome.name)
        finding.module, finding.source = place.module, place.source
        self.findings.append(finding)


def _layout_name(tensor: Tensor) -> str:
    if tensor.layout != torch.strided or tensor.is_nested:
        return "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
    if tensor.is_contiguous():
        return "contiguous"
    if 0 in tensor.stride():
        return "expanded"
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        "channels_last"
        if tensor.ndim in formats and tensor.is_contiguous(memory_format=formats[tensor.ndim])
        else "strided"
    )
