"""Hold one call of a built-in operator to its result on contiguous float64 copies on the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradwright import _torch
from gradwright.case.accelerator import rounding_of
from gradwright.case.case import Case, Refused, Result
from gradwright.case.survey import surveyed
from gradwright.case.tensors import contiguous_copy, dense, epsilon, is_inexact, tensors_in, wide_dtype
from gradwright.case.undefined import ALLOCATORS, FOLLOW_MEMORY, UNSPECIFIED
from gradwright.case.widening import is_random
from gradwright.errors import describe
from gradwright.fault import Fault
from gradwright.oracle.compare import compare, rounding_unit
from gradwright.oracle.contrast import Contrast
from gradwright.oracle.twin import Twin
from gradwright.variations import layouts

_SLACK = 0.4  # One operator on exact inputs rounds far less often than a whole function does.
_PART = 1 << 18
_CAUSES = {
    "layout": "The operator misreads this memory layout, and is right on contiguous tensors. Call .contiguous() on its "
    "input and its gradient, or keep the model in one memory format.",
    "device": "This device's kernel is wrong, and the CPU's is right. Run this operator on the CPU until it is fixed.",
    "precision": "The kernel is right in float64 and not in this dtype, as when it sums in a half type. Run this "
    "module in a wider dtype.",
}


def why_not(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Why the call cannot be replayed, or nothing."""
    name = _torch.operator_name(op)
    if op.namespace != "aten":
        return "it is not built in, so a second call might have effects"
    if op.is_view or torch.Tag.inplace_view in op.tags or name in FOLLOW_MEMORY or name == "_unsafe_view":
        return "it computes no values"
    if name in ALLOCATORS or name in UNSPECIFIED:
        return "its result is unspecified"
    if is_random(op, args, kwargs):
        return "it draws random numbers"
    if any(t.is_meta or t.is_nested or t.is_quantized or t.layout != torch.strided for t in tensors_in((args, kwargs))):
        return "its tensors are not dense"
    return ""


def replay(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> tuple[str, Fault] | None:
    """The check that the call fails, and how. The arguments are as they were before it. Raises `Refused`."""
    if result is None:  # It only writes to its arguments.
        raise Refused("it returns nothing to compare")
    unit = rounding_unit(max((rounding_of(op, x) for x in tensors_in((args, kwargs, result))), default=0)) * _SLACK
    if all(_agrees(op, part, kwargs, found, unit) for part, found in _parts(op, args, result)):
        return None
    return _confirmed(op, args, kwargs)


def _parts(op: _torch.Operator, args: tuple[Any, ...], result: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """A large pointwise call a few rows at a time, since fresh memory in float64 costs more than the arithmetic."""
    is_pointwise = torch.Tag.pointwise in op.tags or _torch.operator_name(op) == "_to_copy"
    if (
        not is_pointwise
        or not isinstance(result, Tensor)
        or result.numel() <= _PART
        or "out" in _torch.written_names(op)
    ):
        yield args, result
        return
    dim = max(range(result.ndim), key=lambda dim: (result.shape[dim] * _PART >= 4 * result.numel(), result.stride(dim)))
    step = max(1, _PART * result.shape[dim] // result.numel())
    for start in range(0, result.shape[dim], step):
        rows = (dim, start, min(step, result.shape[dim] - start))
        part = tuple(x.expand_as(result).narrow(*rows) if isinstance(x, Tensor) and x.ndim else x for x in args)
        yield part, result.narrow(*rows)


def _agrees(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, unit: float) -> bool:
    try:
        wide_args, wide_kwargs = _torch.tree_map(_for_float64, (args, kwargs))
        wide = op(*wide_args, **wide_kwargs)
    except Exception as error:
        raise Refused(f"it does not run in float64 on the CPU ({describe(error)})") from error
    del wide_args, wide_kwargs
    pairs = [pair for pair in zip(_torch.tree_leaves(result), _torch.tree_leaves(wide)) if len(tensors_in(pair)) == 2]
    return not any(a.shape == b.shape and compare(dense(a), dense(b), unit, nonfinite="neither") for a, b in pairs)


def _for_float64(value: Any) -> Any:
    if isinstance(value, Tensor):
        return contiguous_copy(value.detach().cpu(), wide_dtype(value.dtype))
    if isinstance(value, torch.dtype):
        return wide_dtype(value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _confirmed(op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, Fault] | None:
    """The engine measures what rounding explains, and tries points nearby."""
    args, kwargs = detached((args, kwargs))
    twin = Twin("throughout", on_cpu=True)

    def in_float64(case: Case) -> Result:
        result = twin.of(layouts.plain(case)).evaluate()
        # An operator such as nan_to_num returns the largest number of whichever dtype it is given.
        limit = torch.finfo(torch.float32).max if case.epsilon > epsilon(torch.float64) else torch.inf
        return result.but(
            outputs=[y.where(~(y.abs() > limit), torch.inf) if is_inexact(y) else y for y in result.outputs]
        )

    def judge(case: Case) -> Fault | None:
        contrast = Contrast(Case.evaluate, in_float64, outputs=True, nonfinite="neither", slack=_SLACK)
        return contrast.judge(case.but(cotangents=case.forward().cotangents()), lambda _: twin)

    with surveyed(op, args, kwargs) as case:
        fault = judge(case)
        if fault is None or fault.found is None:
            return None
        plain = layouts.plain(case)
        check = (
            "layout"
            if not judge(plain)
            else "device"
            if case.devices and not judge(plain.mapped(Tensor.cpu))
            else "precision"
        )
    return check, fault.but(cause=_CAUSES[check])


def detached(arguments: Any) -> Any:
    return _torch.tree_map(lambda value: value.detach() if isinstance(value, Tensor) else value, arguments)
