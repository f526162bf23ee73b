"""A large model cannot shrink, so fewer of its parameters take a gradient."""

import math
import re

from gradwright.case.case import Case

_MANY = 1 << 22  # elements among the parameters


def thinned(case: Case, largest: float = math.inf) -> Case:
    """Of the parameters that repeat from layer to layer only the first stays, and none above `largest` elements."""
    parameters = {i: case.operands[i] for i in case.variables if case.operands[i].role != "argument"}
    if sum(operand.value.numel() for operand in parameters.values()) <= _MANY:
        return case
    first: dict[object, int] = {}
    for index, operand in parameters.items():
        if operand.value.numel() <= largest:
            first.setdefault((re.sub(r"\d+", "", operand.name), operand.value.shape), index)
    frozen = {i: operand.but(requires_grad=False) for i, operand in parameters.items() if i not in first.values()}
    return case.varied("", frozen) if frozen else case
