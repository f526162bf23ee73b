"""How a function's work grows with one size, so that a larger variation of ours cannot exhaust time or memory."""

import math
from collections.abc import Sequence
from typing import Any

from gradwright import _torch
from gradwright.case.case import Case, Refused
from gradwright.case.tensors import tensors_in

PROBES = (5, 10, 20)  # sizes at which the work is measured
_AFFORDABLE = 20_000_000  # elements that one forward may produce on top of what the smallest probe does


class _Meter(_torch.OperatorMode):
    elements = 0

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.elements += sum(tensor.numel() for tensor in tensors_in(result))
        return result


def largest_affordable(probes: Sequence[Case | None]) -> float:
    """Given the case at each of `PROBES`. Where it does not run there, the work is taken to be cubic."""
    work = []
    for case in probes:
        try:
            if case is not None:
                case.forward(mode=(meter := _Meter()))
                work.append(meter.elements)
        except Refused:
            break
    if len(work) < len(PROBES):
        return 300
    first, second = max(work[1] - work[0], 1), max(work[2] - work[1], 1)
    return PROBES[-1] * (_AFFORDABLE / (2 * second)) ** (1 / max(1, math.log2(second / first)))
