"""One fault gives one finding. Several checks and variations often show the same one."""

import re
from dataclasses import dataclass, field

from gradwright.fault import Fault

# Where one fault shows in two of these checks, the earlier names it better.
_PRECEDENCE = (
    "shape",
    "mutation",
    "reference",
    "state",
    "grad_output",
    "nonfinite",
    "precision",
    "gradient",
    "indices",
    "values",
    "empty",
)
_BROKEN = ("raises", "crash", "hang")
_ORACLE = ("wrong", "imprecise", "nonfinite")
_HELD_TO_TRUTH = ("reference", "gradient", "indices", "empty", "sizes", "values", "second_order", "grad_output")


@dataclass
class Group:
    check: str
    fault: Fault
    also: list[str] = field(default_factory=list)


def grouped(faults: list[tuple[str, Fault]], plain: tuple[str, ...]) -> list[Group]:
    """Faults on the user's own example come first. `plain` is the variation that merely shrinks it."""
    groups: list[Group] = []
    for check, fault in sorted(faults, key=lambda pair: _rank(pair[0], pair[1], plain)):
        owner = next((group for group in groups if _explains(group, check, fault, plain)), None)
        if owner is None:
            groups.append(Group(check, fault))
        else:
            variation = ", ".join(fault.case.variation)
            owner.also.append(
                variation if variation and check == owner.check else f"{check}: {variation or 'as given'}"
            )
    return sorted(groups, key=lambda group: (group.fault.case.variation not in ((), plain), group.fault.case.order))


def recurs(earlier: Group, later: Group) -> bool:
    """Whether two examples of one function show the same fault."""
    first, second = earlier.fault, later.fault
    if later.check == "device" and not _is_one_kernel(first, second):
        return False
    is_alike = earlier.check == later.check or (second.symptom != "differs" and first.case.order == second.case.order)
    return is_alike and first.symptom == second.symptom


def _is_one_kernel(first: Fault, second: Fault) -> bool:
    """A device has one kernel for forward and another for backward."""
    return (first.operand is None) == (second.operand is None)


def _rank(check: str, fault: Fault, plain: tuple[str, ...]) -> float:
    """The lower a fault's rank, the better its claim to be the finding."""
    place = _PRECEDENCE.index
    is_broken = fault.symptom in _BROKEN
    # In float32, a large error is a wrong formula whether or not float64 has it.
    is_gross = fault.symptom == "imprecise" and fault.case.epsilon < 1e-4 and (fault.error or 0) > 0.01
    if check == "gradient" and (is_broken or is_gross):
        return place("shape") + 0.5
    if check == "sizes" and fault.case.variation == plain:  # Every variation starts from the shrunk example.
        return place("gradient") + 0.5
    if check not in _PRECEDENCE or (is_broken and check != "shape"):
        return len(_PRECEDENCE) + 2 * fault.case.order - (check == "empty")
    if fault.recipe == "scaled" and fault.factor > 0 and (fault.error or 1) < 0.1:  # as under a solver's tolerance
        return place("values") + 0.5
    if check == "precision" and fault.case.variation:  # At a dtype of ours, it may only repeat another fault.
        return len(_PRECEDENCE) + 3
    return place(check)


def _explains(group: Group, check: str, fault: Fault, plain: tuple[str, ...]) -> bool:
    owner = group.fault
    if owner.victim is not None and owner.victim.role != "grad_output":  # What was saved is spoilt too.
        return check in ("reentrant", "mutation") or (check == "layout" and fault.symptom == "raises")
    if fault.symptom in _BROKEN:
        is_alike = re.sub(r"\d+|\[.*?\]", "", owner.message) == re.sub(r"\d+|\[.*?\]", "", fault.message)
        if owner.symptom == fault.symptom and (is_alike or check == group.check):
            return True
        return check == group.check == "sizes"
    if check == group.check == "device":
        return _is_one_kernel(owner, fault)
    if check == group.check:
        return owner.symptom not in _BROKEN or check == "sizes"
    if check in ("device", "compile", "mutation") or owner.symptom in (*_BROKEN, "overwrites"):
        return False
    if owner.recipe == "redrawn":  # A backward that is random disagrees with everything.
        return True
    is_everywhere = owner.case.variation in ((), plain) or owner.recipe == "scaled"
    if is_everywhere and group.check in _HELD_TO_TRUTH and owner.case.order == 1:
        return (
            fault.symptom in _ORACLE[:2]
            or check in (*_HELD_TO_TRUTH, "forward_ad")
            or (owner.recipe == "scaled" and check == "subset")
        )
    if fault.case.order > 1:  # A variation that breaks the first order breaks the second.
        return owner.symptom == fault.symptom and fault.case.variation != plain
    return owner.symptom == fault.symptom and fault.symptom in _ORACLE and owner.operand == fault.operand
