"""PyTorch's arguments, return value and exceptions."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from gradwright.case.case import Broken, Case, Refused
from gradwright.case.draws import Draws
from gradwright.case.layout import Sparse
from gradwright.case.operand import Operand
from gradwright.case.subject import name_of
from gradwright.case.survey import surveyed
from gradwright.case.tensors import all_finite, is_inexact, tensors_in
from gradwright.checks import reentrant, subset
from gradwright.checks.forward_ad import jvp_fault
from gradwright.dropin import modes
from gradwright.engine import COARSEST, Examination
from gradwright.exam import Exam, Settings, Skip
from gradwright.fault import Fault
from gradwright.variations import layouts

Inputs = Tensor | Sequence[Any]
_ATOL, _RTOL = 1e-5, 1e-3


@dataclass(frozen=True)
class _Modes:
    backward: bool
    forward: bool
    undefined: bool
    batched: bool
    batched_forward: bool = False


def gradcheck(
    func: Callable[..., Any],
    inputs: Inputs,
    *,
    eps: float = 1e-6,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """A replacement for `torch.autograd.gradcheck`.

    The step and the noise are measured, so `eps`, `nondet_tol` and `fast_mode` change nothing. An `atol` or `rtol`
    above the default lets errors of that size through. Autograd casts every gradient to its input's dtype, which
    leaves `check_grad_dtypes` nothing to find.
    """
    __tracebackhide__ = True
    _require(check_forward_ad or check_backward_ad, "check_forward_ad or check_backward_ad must be True")
    _require(check_backward_ad or not check_batched_grad, "check_batched_grad needs check_backward_ad")
    _require(check_forward_ad or not check_batched_forward_grad, "check_batched_forward_grad needs check_forward_ad")
    chosen = _Modes(
        check_backward_ad, check_forward_ad, check_undefined_grad, check_batched_grad, check_batched_forward_grad
    )
    return _decide(func, inputs, lambda case: case, chosen, _tolerance(atol, rtol), bool(masked), raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Inputs,
    grad_outputs: Inputs | None = None,
    *,
    eps: float = 1e-6,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """A replacement for `torch.autograd.gradgradcheck`. The tolerances mean what they do in `gradcheck`."""
    __tracebackhide__ = True
    _require(check_fwd_over_rev or check_rev_over_rev, "check_fwd_over_rev or check_rev_over_rev must be True")
    _require(check_rev_over_rev or not check_undefined_grad, "check_undefined_grad needs check_rev_over_rev")
    _require(check_rev_over_rev or not check_batched_grad, "check_batched_grad needs check_rev_over_rev")

    def second_order(case: Case) -> Case:
        cotangents = list(case.forward().cotangents())
        used = [index for index, cotangent in enumerate(cotangents) if cotangent is not None]
        given = tensors_in(grad_outputs)
        if grad_outputs is not None and len(given) != len(used):
            raise RuntimeError(f"There are {len(given)} grad_outputs for {len(used)} differentiable outputs.")
        for position, index in enumerate(used):
            drawn = cotangents[index]
            assert drawn is not None
            if given:
                cotangents[index] = Operand.of(drawn.name, given[position], "grad_output")
            elif gen_non_contig_grad_outputs:
                cotangents[index] = drawn.but(layout=layouts.layouts(drawn.value.shape).get(layouts.GAPS))
        raised = case.but(cotangents=tuple(cotangents)).next_order()
        positions = {len(case.operands) + i: tensor for i, tensor in enumerate(given) if not tensor.requires_grad}
        return raised.varied("", {i: raised.operands[i].but(requires_grad=False) for i in positions})

    chosen = _Modes(check_rev_over_rev, check_fwd_over_rev, check_undefined_grad, check_batched_grad)
    return _decide(func, inputs, second_order, chosen, _tolerance(atol, rtol), masked, raise_exception)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _tolerance(atol: float, rtol: float) -> tuple[float, float]:
    return (atol, rtol) if atol > _ATOL or rtol > _RTOL else (0.0, 0.0)


def _decide(
    func: Callable[..., Any],
    inputs: Inputs,
    prepare: Callable[[Case], Case],
    chosen: _Modes,
    tolerance: tuple[float, float],
    masked: bool,
    raise_exception: bool,
) -> bool:
    __tracebackhide__ = True
    args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    if not any(tensor.requires_grad for tensor in tensors_in(args)):
        raise ValueError("No input requires a gradient. Call requires_grad_() on at least one.")
    try:
        with warnings.catch_warnings(action="ignore"), surveyed(func, args, {}) as case:
            examination = Examination(
                Exam(prepare(_as_pytorch_sees(case, masked)), Settings(vary=False, tolerance=tolerance))
            )
            for name, fault in _faults(examination, chosen):
                if fault is not None:
                    examination.faults.append((name, fault))
                    break
            if not (examination.faults or examination.undecided):
                return True
            if not raise_exception:
                return False
            raise GradcheckError(str(examination.report(name_of(func))))
    except (Refused, Broken) as error:  # PyTorch lets the function's own exception through.
        raise error.__cause__ or GradcheckError(str(error)) from None


def _as_pytorch_sees(case: Case, masked: bool) -> Case:
    """Only the inputs are checked. Unless it is masked, a sparse one varies in the places that it leaves out too."""
    replaced = {}
    for index, operand in enumerate(case.operands):
        if operand.role != "argument":
            replaced[index] = operand.but(requires_grad=False)
        elif isinstance(pattern := operand.layout, Sparse) and operand.requires_grad and not masked:
            full = pattern.filled()
            replaced[index] = operand.but(value=full.stored(pattern.place(operand.value)), layout=full)
    return case.varied("", replaced)


def _faults(examination: Examination, chosen: _Modes) -> Iterator[tuple[str, Fault | None]]:
    exam = examination.exam
    if not exam.example.levels and not exam.example.subject.traits.has_graph and chosen.backward:
        # With no graph at all, the function must be constant.
        outputs, draws = exam.example.forward().outputs, Draws("constant")
        cotangents = tuple(
            Operand("grad_output", draws.like(y), role="grad_output") if is_inexact(y) else None for y in outputs
        )
        exam = examination.exam = Exam(exam.example.but(cotangents=cotangents), exam.settings)
    if chosen.backward and any(exam.result.case.cotangents or ()):
        yield "gradient", exam.judgement.fault or exam.nonfinite(exam.result)
        if not all(map(all_finite, exam.result.gradients.values())):
            examination.undecided = "the gradient is not finite. Give an example at which the function is smooth."
        elif exam.judgement.resolution > COARSEST:
            examination.undecided = "no step size gives a slope. Give another example, or pass it in float64."
        with suppress(Skip):
            yield "reentrant", next(reentrant.check(exam), None)
        yield from (("subset", fault) for fault in subset.unused_output_faults(exam) if fault.symptom != "raises")
        if chosen.undefined:
            yield "grad_output", modes.undefined_fault(exam.result.case)
        if chosen.batched:
            yield "forward_ad", modes.batched_fault(exam)
    if chosen.forward:
        yield "forward_ad", jvp_fault(exam, exam.example) if chosen.backward else modes.tangent_fault(exam.example)
    if chosen.batched_forward:
        yield "forward_ad", modes.batched_tangent_fault(exam.example)
