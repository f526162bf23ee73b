"""An iteration with a tolerance may never converge at a dtype or scale that we made up. This ends it."""

from typing import Any

from gradwright import _torch

READS = frozenset(("_local_scalar_dense", "equal", "allclose"))  # how a tensor's value reaches a loop's condition


class Runaway(Exception):
    pass


class LoopGuard(_torch.OperatorMode):
    def __init__(self, usual_reads: int) -> None:
        super().__init__()
        self._left = 2000 + 300 * usual_reads

    def call(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._left -= _torch.operator_name(op) in READS
        if self._left < 0:
            raise Runaway("it does not converge")
        return op(*args, **kwargs)
