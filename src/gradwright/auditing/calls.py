"""A real call of a custom function, and whether its backward gave what a replay of it gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwright.case.tensors import dense
from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast

_CAUSE = (
    "Alone, this call has the right gradient. In the step, something changed what its forward left for its backward, "
    "such as a later call that shares a workspace. Keep that on ctx."
)


@dataclass
class Call:
    """One call, from its forward to its backward."""

    function: Callable[..., Any]
    load: Callable[[], tuple[Any, Any]]  # gives its arguments as they were
    autocast: list[tuple[str, torch.dtype]]
    outputs: list[int | None]  # for each output tensor, its place among the node's grad_outputs
    communicates: bool
    inputs: list[int]  # for each of the node's gradients, its place among the distinct tensors of the call
    fingerprint: list[float]  # of its outputs


def fingerprint(outputs: Sequence[Tensor]) -> list[float]:
    return [dense(output.detach()).abs().sum(dtype=torch.float32).item() for output in outputs]


def departure(call: Call, exam: Exam, gradients: Sequence[Tensor | None]) -> Fault | None:
    replayed = exam.result
    pairs = zip(call.fingerprint, fingerprint(replayed.outputs))
    # Only a replay with the same outputs has the same gradient. A tensor passed twice gets a sum.
    is_alike = all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs) and not replayed.case.subject.traits.is_random
    if not is_alike or len(gradients) != len(call.inputs) or len(set(call.inputs)) < len(call.inputs):
        return None
    real = {i: dense(g.detach()) for i, g in zip(call.inputs, gradients) if g is not None and i in replayed.gradients}
    found = replayed.but(gradients=real)
    fault = exam.contrast(Contrast(lambda _: found, lambda _: replayed, "interleaved", slack=4), replayed.case)
    return fault and fault.but(cause=_CAUSE)
