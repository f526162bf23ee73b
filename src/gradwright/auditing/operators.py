"""Watches every operator call of a step."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.auditing import replay
from gradwright.auditing.ledger import Ledger
from gradwright.auditing.nonfinite import Tracer
from gradwright.auditing.places import Places
from gradwright.case.case import Broken, Case, Refused
from gradwright.case.operand import Operand
from gradwright.case.subject import flatten
from gradwright.case.tensors import tensors_in
from gradwright.case.undefined import ALLOCATORS
from gradwright.fault import Fault
from gradwright.report.model import OperatorOutcome

NONFINITE_CAUSE = (
    "It divides by zero, overflows or leaves its domain here, and the result reaches a gradient. Clamp its input or "
    "add an epsilon, also in a branch of `where` that is not taken."
)
_MOVERS = frozenset(
    [
        "clone",
        "cat",
        "stack",
        "relu",
        "relu_",
        "threshold_backward",
        "where",
        "masked_fill",
        "fill_",
        "zero_",
        "zeros_like",
        "ones_like",
        "index",
        "index_select",
        "embedding",
        "bernoulli_",
        "neg",
        "constant_pad_nd",
        "slice_backward",
        "select_backward",
        "tanh",
        "sigmoid",
    ]
)
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


def signature(value: Any) -> Any:
    """What makes a call distinct. Floats are left out, since a learning rate changes with every step."""
    if isinstance(value, Tensor):
        try:
            return value.shape, value.stride(), value.dtype, value.device, value.storage_offset() > 0
        except RuntimeError:  # It is sparse or nested.
            return value.layout, value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(signature, value))
    return value if isinstance(value, (int, str)) else type(value)


def _only_moves(name: str, result: Any) -> bool:
    """Whether the call cannot make a NaN or an infinity, so that its result needs no look while there is none about."""
    if name in ("_to_copy", "copy_"):
        return result.dtype != torch.float16
    return name in _MOVERS


def snapshot(arguments: Any) -> Any:
    """Copies, each in its original's layout."""
    return _torch.tree_map(lambda x: Operand.of("", x, "argument").fresh() if isinstance(x, Tensor) else x, arguments)


def nonfinite_fault(case: Case, is_nan: bool, recipe: str) -> Fault:
    message = f"It makes {'a NaN' if is_nan else 'an infinity'}, the first of those that reach a gradient."
    return Fault("nonfinite", case, message=message, cause=NONFINITE_CAUSE, recipe=recipe)


class Watcher(_torch.OperatorMode):
    def __init__(self, ledger: Ledger, places: Places) -> None:
        super().__init__()
        self.ledger, self.places, self.tracer = ledger, places, Tracer()
        self.collectives = 0  # calls so far
        self.accumulations = 0  # operator calls so far that wrote to a .grad
        self._seen: dict[Any, tuple[OperatorOutcome, bool, bool]] = {}
        self._process = os.getpid()

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if os.getpid() != self._process:  # a forked DataLoader worker
            return op(*args, **kwargs)
        self.places.note()
        if (node := _torch.current_node()) is None:
            self.tracer.settle()
        else:
            self.accumulations += type(node).__name__ == "AccumulateGrad"
        self.collectives += op.namespace in _COLLECTIVES
        key = (op, signature(args), signature(tuple(kwargs.items())) if kwargs else None, node is None)
        if (known := self._seen.get(key)) is None:
            result = self._first_call(key, op, args, kwargs, in_backward=node is not None)
            known = self._seen[key]
        else:
            result = op(*args, **kwargs)
        outcome, carries, creates = known
        outcome.count += 1
        if (creates or (carries and not self.tracer.is_idle)) and not self.tracer.is_done:
            read = (args, {name: value for name, value in kwargs.items() if name != "out"})
            self.tracer.observe(read, tensors_in(result), lambda is_nan: self._blame(outcome, op, args, kwargs, is_nan))
        return result

    def _first_call(
        self, key: Any, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any], in_backward: bool
    ) -> Any:
        name, place = _torch.operator_name(op), self.places.here()
        reason = replay.why_not(op, args, kwargs)
        before = snapshot((args, kwargs)) if not reason and _torch.written_names(op) else (args, kwargs)
        result = op(*args, **kwargs)
        outcome = self.ledger.operator(str(op), tensors_in((args, kwargs)) or tensors_in(result))
        carries = op.namespace not in _COLLECTIVES and not (op.is_view or name in ALLOCATORS or name == "_unsafe_view")
        self._seen[key] = (outcome, carries, carries and not _only_moves(name, result))
        if reason:
            if outcome.status == "unjudged" and not outcome.note:
                self.ledger.unjudged(outcome, reason)
            return result
        try:
            with warnings.catch_warnings(action="ignore"), _torch.ordinary_dispatch():
                found = replay.replay(op, before[0], before[1], result)
        except (Refused, Broken) as refusal:
            self.ledger.unjudged(outcome, str(refusal))
            return result
        if found is None:
            self.ledger.passed(outcome, in_backward)
        elif place.is_ignored:
            self.ledger.unjudged(outcome, "it is ignored")
        else:
            with _torch.ordinary_dispatch():
                self.ledger.failed(outcome, *found, place)
        return result

    def _blame(
        self, outcome: OperatorOutcome, op: _torch.Operator, args: Any, kwargs: Any, is_nan: bool
    ) -> Callable[[], None]:
        place, (args, kwargs) = self.places.here(), snapshot((args, kwargs))

        def report() -> None:
            subject, operands, _ = flatten(op, args, kwargs)
            subject.traits.draws_on_host = False
            self.ledger.failed(
                outcome, "nonfinite", nonfinite_fault(Case(subject, tuple(operands)), is_nan, "finite"), place
            )

        return report
