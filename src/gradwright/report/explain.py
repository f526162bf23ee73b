"""From what a check observed to a finding: where it is, how large, and the likely cause."""

import math
from itertools import pairwise
from statistics import median

import numpy as np

from gradwright.fault import Fault, Sample
from gradwright.report.model import Finding, Heatmap
from gradwright.report.repro import write_repro

_BY_CHECK = {
    "layout": "The code assumes a memory layout. Index by the strides and offset, or call .contiguous() first.",
    "sizes": "The code assumes something of the sizes: a multiple of its block, two equal sizes, or no size of 1.",
    "empty": "Backward does not handle a tensor with no elements. Return zeros of the right shape early.",
    "values": "Backward leaves out a factor, a term or a branch that the example's own values hide.",
    "device": "This device's kernel gives another result than the CPU's.",
    "compile": "The compiled code gives another result than eager. Keep this call out of the compiled region.",
    "reference": "The function and its reference disagree. Compare their formulas at this element.",
}
_BY_SYMPTOM = {
    "nonfinite": "Backward meets 0/0, 0*inf or an overflow where forward is smooth, often in a branch of `where` that "
    "is not taken. Guard the input of that branch, or use a stable formula.",
    "imprecise": "Backward is right in float64 and not in this dtype. Accumulate in float32, and check any code path "
    "that depends on the dtype.",
    "crash": "A kernel reads or writes out of bounds, or divides by a size of zero.",
    "hang": "A kernel loops for ever or waits on a lock.",
    "raises": "Backward does not handle an input that forward accepted.",
}
_CLOSE = (
    "Backward is close, so it may be the derivative of another approximation than forward uses, or come from a solver "
    "with a tolerance of its own. Use one formula for both, or tighten that tolerance."
)
_SURROGATE = (
    "Forward is flat here and backward is not. If that is a deliberate surrogate gradient, pass the smooth function "
    "that it imitates as reference=, or in an audit name this one in ignore=."
)


def to_finding(
    check: str, fault: Fault, also: list[str], imports: tuple[str, ...] = (), op: str | None = None
) -> Finding:
    samples, heatmap = _survey(fault)
    index = None
    if fault.like is not None and fault.element is not None:
        position = fault.element // 2 if fault.like.is_complex() else fault.element
        index = [int(i) for i in np.unravel_index(position, fault.like.shape)] if fault.like.ndim else []
    name = fault.victim.name if fault.victim else None
    if fault.operand is not None:
        name = fault.case.operands[fault.operand].name
    finding = Finding(
        check,
        fault.symptom,
        _summary(fault, name, index),
        fault.cause or _cause(check, fault, samples),
        name,
        ", ".join(fault.case.variation),
        fault.case.order,
        index,
        fault.found,
        fault.expected,
        fault.error,
        also,
        heatmap,
        op=op,
    )
    finding.repro, finding.repro_data = write_repro(finding, fault, imports)
    return finding


def _summary(fault: Fault, name: str | None, index: list[int] | None) -> str:
    order = f" at order {fault.case.order}" if fault.case.levels else ""
    if fault.symptom == "raises":
        return f"Backward raises{order}: {fault.message}"
    if fault.symptom in ("crash", "hang"):
        return f"{fault.message[0].upper()}{fault.message[1:]}{order}."
    if fault.symptom == "nonfinite" and fault.found is None:
        return fault.message
    if fault.found is None or fault.expected is None or fault.like is None:
        return f"The results differ{order}."
    where = " along a random direction" if index is None else f" at {index}" if index else ""
    if index is not None and fault.like.is_complex():
        where += " (imaginary part)" if fault.element and fault.element % 2 else " (real part)"
    found, expected = _distinct(fault.found, fault.expected)
    if fault.symptom == "overwrites":
        return f"The value of {name}{where} is changed from {expected} to {found}."
    what = f"The gradient of {name}" if fault.output is None else f"Output {fault.output}"
    size = (
        f" ({100 * fault.error:.{2 if fault.error > 1e-4 else 4}f}% off)" if fault.error and fault.error < 0.5 else ""
    )
    return f"{what}{order}{where} is {found}, and should be {expected}{size}."


def _distinct(a: float, b: float) -> tuple[str, str]:
    digits = next((n for n in range(4, 12) if f"{a:.{n - 1}g}" != f"{b:.{n - 1}g}"), 12)
    return f"{a + 0:.{digits}g}", f"{b + 0:.{digits}g}"


def _cause(check: str, fault: Fault, samples: list[Sample]) -> str:
    if fault.symptom in ("nonfinite", "imprecise", "crash", "hang"):
        return _BY_SYMPTOM[fault.symptom]
    wrong = [sample for sample in samples if sample.is_wrong]
    if fault.symptom == "wrong" and fault.found and not fault.expected and not any(s.expected for s in wrong):
        return _SURROGATE if not any(s.expected for s in samples) else _BY_CHECK.get(check, _SURROGATE)
    if fault.symptom == "wrong" and check in _BY_CHECK and (fault.error or 1) < 1e-3:
        return _CLOSE
    if fault.symptom == "raises" and check not in ("layout", "sizes", "empty"):
        return _BY_SYMPTOM["raises"]
    if check in _BY_CHECK:
        return _BY_CHECK[check]
    return _pattern(fault, samples, wrong)


def _pattern(fault: Fault, samples: list[Sample], wrong: list[Sample]) -> str:
    part = "" if 2 * len(wrong) > len(samples) else " in part of the tensor"
    if not fault.found and not any(sample.found for sample in wrong):
        return f"No gradient arrives{part}: it is detached on the way, or backward never writes it."
    ratios = [sample.found / sample.expected for sample in wrong if sample.expected]
    if len(ratios) > 1 and max(ratios) - min(ratios) < 0.02 * abs(median(ratios) - 1):
        if abs(median(ratios) + 1) < 0.01:
            return f"The sign is flipped{part}."
        return f"Backward is {median(ratios):.4g} times the derivative{part}. Look for a wrong constant or count."
    if fault.like is not None and fault.like.is_complex():
        return (
            "A complex gradient multiplies grad_output by the conjugate of the derivative. Look for a missing conj()."
        )
    if part and (fault.error or 1) > 1e-3:
        return "Only part of the tensor is wrong. Look at its edges, its last block, and any branch on the values."
    size = math.hypot(*(sample.expected for sample in samples))
    error = math.hypot(*(sample.found - sample.expected for sample in wrong)) / size if size else math.inf
    if error < 0.01:
        return _CLOSE
    if error < 0.3:
        return (
            f"Backward is about {error:.0%} off as a whole. If it is a solver or a truncated series, tighten its "
            "tolerance or its step, and this figure should fall. Otherwise look for a missing term."
        )
    return (
        "Backward's formula is not the derivative of forward: look for a missing term, or a value treated as a "
        "constant. If that is a deliberate surrogate, pass a function with the intended gradient as reference=, "
        "or in an audit name this one in ignore=."
    )


def _survey(fault: Fault) -> tuple[list[Sample], Heatmap | None]:
    if fault.sampler is None or fault.like is None:
        return [], None
    shape, budget = list(fault.like.shape), fault.sampler.budget
    width = shape[-1] if shape else 1
    height = fault.like.numel() // width
    rows = min(height, 32, max(1, math.isqrt(budget // 2), budget // width))
    row_edges, column_edges = _edges(height, rows), _edges(width, min(width, 64, budget // rows))
    sample = fault.sampler.sample
    grid = [[sample(slice(*r), slice(*c)) for c in pairwise(column_edges)] for r in pairwise(row_edges)]
    errors = [[_error(cell) for cell in row] for row in grid]
    return [cell for row in grid for cell in row], Heatmap(shape, row_edges, column_edges, errors)


def _edges(length: int, parts: int) -> list[int]:
    return [length * part // parts for part in range(parts + 1)]


def _error(sample: Sample) -> float:
    if not sample.is_wrong:
        return 0.0
    error = abs(sample.found - sample.expected) / (max(abs(sample.found), abs(sample.expected)) or 1)
    return float(f"{error:.2g}") if error < 1 else 1.0
