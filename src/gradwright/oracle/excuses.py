"""Points at which PyTorch's own operators promise no derivative. A variation that lands there proves nothing."""

import re
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.case import Case, Refused
from gradwright.case.tensors import is_inexact
from gradwright.case.undefined import writes_twice

_KINKS = frozenset(
    [
        "abs",
        "sign",
        "sgn",
        "relu",
        "leaky_relu",
        "_prelu_kernel",
        "elu",
        "celu",
        "threshold",
        "hardtanh",
        "hardshrink",
        "softshrink",
        "clamp",
        "clamp_min",
        "clamp_max",
        "maximum",
        "minimum",
        "fmax",
        "fmin",
        "copysign",
        "angle",
    ]
)
_GAVE_UP = re.compile("converge|singular", re.IGNORECASE)
_BRANCHES = frozenset(["eq", "ne", "gt", "ge", "lt", "le"])
_NORMS = frozenset(["linalg_vector_norm", "norm", "dist", "_cdist_forward", "_pdist_forward", "std", "hypot"])
_FACTORISATIONS = frozenset(("linalg_cholesky_ex", "linalg_inv_ex", "linalg_lu_factor_ex", "_linalg_solve_ex"))


class _Spy(_torch.OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _torch.operator_name(op).removesuffix("_")
        tracked = torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args)
        if tracked and name in _KINKS | _BRANCHES and isinstance(args[0], Tensor) and is_inexact(args[0]):
            bounds = [a for a in args[1:] if isinstance(a, Tensor | int | float)]
            with suppress(RuntimeError):  # Not every argument is a bound of the same shape.
                if any((args[0] == bound).any() for bound in (0, *bounds)):
                    self.seen.add("kink" if name in _KINKS else "branch")
        if tracked and writes_twice(op, args, kwargs):
            self.seen.add("undefined")
        if name == "polar" and (args[0] < 0).any():
            self.seen.add("undefined")
        result = op(*args, **kwargs)
        if tracked and name in _NORMS and (result == 0).any():
            self.seen.add("kink")
        if name in _FACTORISATIONS and result[-1].any():  # It failed, and was asked not to raise.
            self.seen.add("undefined")
        return result


def excuses(case: Case) -> set[str]:
    """What forward meets: a "kink" exactly, the edge of a "branch", an "undefined" call, or an "unsolved" system."""
    spy = _Spy()
    with warnings.catch_warnings(record=True, action="always") as caught, suppress(Refused):
        case.but(wide="").forward(mode=spy)
    if any(_GAVE_UP.search(f"{warning.category.__name__} {warning.message}") for warning in caught):
        spy.seen.add("unsolved")
    return spy.seen
