"""The first operator to make a NaN or an infinity out of finite values, if that ever reaches a gradient.

Many are harmless: a mask is -inf, and `where` drops the branch that it does not take. So each is followed from tensor
to tensor, and counts only where backward ends with it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.tensors import all_finite, is_inexact, tensors_in


@dataclass(eq=False)
class Origin:
    report: Callable[[], None]
    is_nan: bool


class Tracer:
    def __init__(self) -> None:
        self._tainted: dict[int, Origin] = {}  # by storage
        self._unconsumed: dict[int, Origin] = {}  # those made in backward that no later operator has read
        self._reached: Origin | None = None

    @property
    def is_idle(self) -> bool:
        return not self._tainted

    @property
    def is_done(self) -> bool:
        """After the first, every gradient is downstream of it."""
        return self._reached is not None

    def observe(self, arguments: Any, outputs: list[Tensor], make_report: Callable[[bool], Callable[[], None]]) -> None:
        """`make_report(is_nan)` keeps what a finding would need, should this call turn out to be the culprit."""
        bad = [tensor for tensor in outputs if _is_plain_float(tensor) and not all_finite(tensor)]
        if not bad and self.is_idle:
            return
        inputs = [tensor for tensor in tensors_in(arguments) if _is_plain_float(tensor)]
        node = _torch.current_node()
        origins = [self._tainted[key] for key in map(_torch.storage_identity, inputs) if key in self._tainted]
        for key in map(_torch.storage_identity, inputs):
            self._unconsumed.pop(key, None)
        for tensor in outputs:
            if tensor.layout == torch.strided and not _torch.is_view(tensor):
                self._tainted.pop(_torch.storage_identity(tensor), None)
        if not bad:
            return
        is_nan = any(bool(tensor.isnan().any()) for tensor in bad)
        origin = max(origins, key=lambda origin: origin.is_nan, default=None)
        if origin is None:
            is_given = any(isinstance(x, float) and not math.isfinite(x) for x in _torch.tree_leaves(arguments))
            fresh = [tensor for tensor in inputs if not any(tensor is output for output in outputs)]
            # A NaN out of a mask's infinity is made here. One that came in from outside is not.
            if any(x.isnan().any() if is_nan else not all_finite(x) for x in fresh) or not inputs:
                return
            if not is_nan and (is_given or len(fresh) < len(inputs)):
                return
            origin = Origin(make_report(is_nan), is_nan)
        for key in map(_torch.storage_identity, bad):
            self._tainted[key] = origin
            if node is not None:
                self._unconsumed[key] = origin

    def observe_unexplained(
        self, arguments: Any, outputs: list[Tensor], make_report: Callable[[bool], Callable[[], None]]
    ) -> None:
        """The same for a call that is made of operators and kernels, where no operator accounts for the result."""
        self.observe(arguments, [y for y in outputs if _torch.storage_identity(y) not in self._tainted], make_report)

    def settle(self) -> None:
        """Call this once a backward pass is over."""
        if self._unconsumed and self._reached is None:
            self._reached = next(iter(self._unconsumed.values()))
            self._tainted.clear()
            self._reached.report()
            self._unconsumed.clear()


def _is_plain_float(tensor: Tensor) -> bool:
    return (
        is_inexact(tensor)
        and tensor.layout == torch.strided
        and tensor.element_size() > 1
        and not (tensor.is_meta or tensor.is_nested)
    )
