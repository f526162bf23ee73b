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
    for check, fault in sorted(faults, key=lambda pair: _rank(*pair)):
        owner = next((group for group in groups if _explains(group, check, fault, plain)), None)
        if owner is None:
            groups.append(Group(check, fault))
        else:
            variation = ", ".join(fault.case.variation)
            owner.also.append(
                variation if variation and check == owner.check else f"{check}: {variation or 'as given'}"
            )
    return sorted(groups, key=lambda group: (group.fault.case.variation not in ((), plain), group.fault.case.order))


def _rank(check: str, fault: Fault) -> tuple[bool, int]:
    is_gross = (
        check == "gradient" and fault.symptom == "imprecise" and fault.case.epsilon < 1e-4 < 0.01 < (fault.error or 0)
    )
    is_broken = fault.symptom in ("raises", "crash", "hang")
    if is_gross or (is_broken and check == "gradient"):
        return False, 1
    if (check == "nonfinite" and is_broken) or check not in _PRECEDENCE:
        return fault.case.order > 1, len(_PRECEDENCE) + 2
    # A fault that the example itself shows is not one of precision at another dtype, or of zeros.
    is_made_up = check in ("precision", "nonfinite") and bool(fault.case.variation) and fault.symptom == "imprecise"
    return False, 0 if check == "shape" else len(_PRECEDENCE) + 3 if is_made_up else _PRECEDENCE.index(check) + 1


def _explains(group: Group, check: str, fault: Fault, plain: tuple[str, ...]) -> bool:
    owner = group.fault
    if owner.victim is not None and owner.victim.role != "grad_output":  # What was saved is spoilt too.
        return check in ("reentrant", "mutation", "layout")
    if fault.symptom in ("raises", "crash", "hang"):
        is_alike = re.sub(r"\d+|\[.*?\]", "", owner.message) == re.sub(r"\d+|\[.*?\]", "", fault.message)
        if owner.symptom == fault.symptom and (is_alike or check == group.check):
            return True
        return check == group.check == "sizes"
    if check == group.check:
        return owner.symptom not in ("raises", "crash", "hang") or check == "sizes"
    if check in ("device", "compile", "mutation") or owner.symptom in ("raises", "crash", "hang", "overwrites"):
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
