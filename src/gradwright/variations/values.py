"""The same example at other values, and with repeated integers."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradwright.case.case import Case
from gradwright.case.draws import Draws
from gradwright.case.tensors import is_inexact, magnitude
from gradwright.variations.structure import are_offsets, is_constant, like_original

_MOST = 6  # operands that are varied one by one


def _changed(case: Case, label: str, indices: list[int], change: Callable[[Tensor], Tensor]) -> Iterator[Case]:
    replaced = {}
    for index in indices:
        operand = case.operands[index]
        # An infinite mask keeps its place.
        values = torch.where(operand.value.isfinite(), change(operand.value), operand.value).to(operand.value.dtype)
        values = like_original(values, operand.value)
        if not torch.equal(values, operand.value):
            replaced[index] = operand.but(value=values, layout=None if operand.overlaps else operand.layout)
    if replaced:
        names = [case.operands[index].name for index in replaced]
        yield case.varied(f"{', '.join(names) if len(names) <= 3 else f'{len(names)} inputs'} {label}", replaced)


def _arguments(case: Case) -> list[int]:
    """What callers choose freely: the arguments that take a gradient, or else the floating ones that do not."""
    arguments = [i for i, o in enumerate(case.operands) if o.role == "argument" and is_inexact(o.value)]
    return [i for i in arguments if case.operands[i].requires_grad] or arguments


def off_constants(case: Case) -> Iterator[Case]:
    """Ones and zeros, as parameters start out, hide a missing factor or term."""
    draws = Draws(case.seed, "values")
    constants = [i for i, operand in enumerate(case.operands) if is_constant(operand.value)]
    label = "moved off ones and zeros"
    yield from _changed(case, label, constants, lambda value: 0.2 + 0.6 * draws.fractions(value))


def with_zeros(case: Case) -> Iterator[Case]:
    draws = Draws(case.seed, "zeros")
    arguments = _arguments(case)
    yield from _changed(case, "with some exact zeros", arguments, lambda value: value * (draws.fractions(value) > 0.3))
    singles = [*arguments, *(index for index in case.variables if index not in arguments)][:_MOST]
    for indices in [[index] for index in singles] + [arguments] * (len(arguments) > 1):
        yield from _changed(case, "all zero", indices, torch.zeros_like)


def scaled(case: Case, factor: float) -> Iterator[Case]:
    yield from _changed(case, f"scaled by {factor:g}", _arguments(case), lambda value: value * factor)


def value_variations(case: Case) -> Iterator[Case]:
    draws = Draws(case.seed, "signs")
    yield from off_constants(case)
    yield from _changed(case, "negated", _arguments(case), torch.neg)
    yield from _changed(
        case, "drawn afresh", _arguments(case), lambda v: magnitude(v) * draws.like(v) * 2 * draws.fractions(v)
    )
    yield from scaled(case, 8)
    yield from scaled(case, 0.01)
    yield from with_zeros(case)
    yield from scaled(case, 30)


def constants_zeroed(case: Case) -> Iterator[Case]:
    """Weights and masks of zero. A function may assume otherwise, so these suit only a comparison."""
    fixed = [i for i, o in enumerate(case.operands) if is_inexact(o.value) and not o.requires_grad]
    for index in fixed[:_MOST]:
        yield from _changed(case, "all zero", [index], torch.zeros_like)


def extremes(case: Case) -> Iterator[Case]:
    """Values that a device's kernel may swallow or truncate. These too suit only a comparison."""
    for special in (math.nan, math.inf):

        def planted(value: Tensor, special: float = special) -> Tensor:
            return (
                value.flatten()
                .index_fill(0, torch.arange(min(1, value.numel()), device=value.device), special)
                .view(value.shape)
            )

        yield from _changed(case, f"with a first element of {special}", _arguments(case)[:1], planted)
    if case.subject.traits.is_pointwise and (
        wide := [i for i, o in enumerate(case.operands) if o.value.dtype == torch.int64]
    ):
        yield from _changed(case, "past 2^40", wide[:1], lambda value: value * (2**40 + 1))


def index_variations(case: Case) -> Iterator[Case]:
    """Only the example's own values are used, so every index stays in range."""
    integers = [
        index
        for index, operand in enumerate(case.operands)
        if operand.role == "argument" and operand.value.dtype in (torch.int16, torch.int32, torch.int64)
        if operand.value.numel() > 1 and not are_offsets(operand.value, case)
    ]
    for label, source in (("with repeats", lambda place: place // 2 * 2), ("all equal", lambda place: place * 0)):

        def repeat(value: Tensor, source: Callable[[Tensor], Tensor] = source) -> Tensor:
            places = source(torch.arange(value.numel(), device="cpu"))
            return value.reshape(-1)[places.to(value.device)].view(value.shape)

        # The coordinates of one element repeat only if they do so together.
        for indices in [integers] + [[index] for index in integers[:_MOST]] * (len(integers) > 1):
            yield from _changed(case, label, indices, repeat)
