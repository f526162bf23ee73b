"""The same example at other sizes. Equal sizes move together, since they most often mean the same thing."""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import torch
from torch import Tensor

from gradwright.case.case import Case, Refused
from gradwright.case.draws import Draws
from gradwright.case.operand import Operand
from gradwright.case.tensors import is_inexact
from gradwright.variations.growth import PROBES, largest_affordable
from gradwright.variations.structure import is_constant, is_permutation, like_original, total_length

SMALL = 2048  # elements among the arguments; a larger example is shrunk before it is varied
_LARGEST = 40_000  # elements among the arguments of a grown example
_TARGETS = (1, 3, 2, 7, 33, 257, 1025)  # after the small ones, each is just past a usual block size
_IGNORED = -100  # PyTorch's default `ignore_index`

Shapes = dict[int, tuple[int, ...]]


def free_shapes(case: Case) -> Shapes:
    return {i: tuple(o.value.shape) for i, o in enumerate(case.operands) if o.is_free and i not in case.subject.pinned}


def free_sizes(case: Case) -> list[int]:
    """A size of 1 stays, since it may be there to broadcast."""
    return list(dict.fromkeys(size for shape in free_shapes(case).values() for size in shape if size > 1))


def argument_size(case: Case) -> int:
    return sum(map(math.prod, free_shapes(case).values()))


def moved(case: Case, moves: Mapping[int, int]) -> Case | None:
    """Every dimension whose size is a key of `moves` gets the value. None where that is not safe."""
    shapes = {i: tuple(moves.get(size, size) for size in shape) for i, shape in free_shapes(case).items()}
    return reshaped(case, shapes, moves)


def reshaped(case: Case, shapes: Shapes, moves: Mapping[int, int]) -> Case | None:
    # Not every kernel checks its indices, and one that the function holds itself we cannot move.
    if any(new <= case.subject.traits.largest_index < old for old, new in moves.items()):
        return None
    if sum(math.prod(shape) for shape in shapes.values()) > max(_LARGEST, argument_size(case)):
        return None
    if any(shapes[i][-1] != shapes[i][-2] for i in case.subject.traits.hermitian & shapes.keys()):
        return None
    changes = {}
    for index, shape in shapes.items():
        operand = case.operands[index]
        if (total := total_length(operand.value, case)) and (total in moves or shape != operand.value.shape):
            return None
        values = _resized(operand, shape, Draws(case.seed, "sizes", index)) if shape != operand.value.shape else None
        if not is_inexact(operand.value) and operand.value.dtype != torch.bool and 0 not in shape:
            try:
                values = _in_range(operand.value if values is None else values, operand.value, moves)
            except Refused:
                return None
        if values is not None:
            changes[index] = operand.but(value=values, layout=operand.layout if shape == operand.value.shape else None)
    if not changes:
        return None
    return case.varied("", changes).but(
        resized=case.resized | {i for i in changes if shapes[i] != case.operands[i].value.shape}
    )


def _resized(operand: Operand, shape: tuple[int, ...], draws: Draws) -> Tensor:
    values = original = operand.value
    for dim, size in enumerate(shape):
        if size <= values.shape[dim]:
            values = values.narrow(dim, 0, size)
        else:
            values = values.index_select(dim, torch.arange(size, device=values.device) % values.shape[dim])
            if not is_inexact(original) and original.ndim == 1 and bool((original.diff() >= 0).all()):
                values = values.sort().values  # Offsets stay in order.
    if is_permutation(original):
        return values.argsort(stable=True).argsort().to(original.dtype)
    if (
        operand.requires_grad
        and not is_constant(original)
        and any(new > old for new, old in zip(shape, original.shape))
    ):
        values = (values * (1 - 0.5 * draws.fractions(values))).to(original.dtype)  # Repeats would be ties.
    return like_original(values, original).contiguous()


def _in_range(values: Tensor, original: Tensor, moves: Mapping[int, int]) -> Tensor:
    """Integers that may index a dimension that shrinks, or count along it, shrink with it and keep their order."""
    largest = int(original.max())
    for old, new in moves.items():
        if new < old and largest <= old:
            if new == 0:
                raise Refused("an index into nothing")
            if int(values.max()) >= new + (largest == old) or int(values.where(values != _IGNORED, 0).min()) < -new:
                # A label that was never 0 stays off it, since 0 may be the blank or the padding.
                scaled = (values.long() * new // old).clamp(min=min(1, new - 1) if original.min() > 0 else -new)
                values = torch.where(values < -old, values, scaled.to(values.dtype)).where(values != _IGNORED, values)
    return values


def fits(case: Case, original: Case, original_outputs: list[torch.Size], outputs: list[torch.Size]) -> bool:
    """Whether forward understood the new sizes. An output that had the shape of its inputs still has, unless
    something broadcast by accident."""
    for before, after in zip(original_outputs, outputs):
        alike = [i for i, operand in enumerate(original.operands) if operand.value.shape == before]
        if alike and 1 < len(before) == len(set(before)) and all(case.operands[i].value.shape != after for i in alike):
            return False
    return len(original_outputs) == len(outputs)


def alternatives(case: Case, size: int, target: int) -> Iterator[Case]:
    """Ways to move one size. If forward refuses it alone, its multiples and fractions may have to follow."""
    sizes = free_sizes(case)
    multiples = {s: target * s // size for s in sizes if s % size == 0}
    neighbours = {s: s - size + target for s in sizes if abs(s - size) <= 1 and s - size + target >= 0}
    for moves in dict.fromkeys(tuple(m.items()) for m in ({size: target}, multiples, neighbours)):
        if (variant := moved(case, dict(moves))) is not None:
            yield variant


def splits(case: Case, size: int, occurrence: int, target: int) -> Iterator[Case]:
    """Move one of the two dimensions of this size in the tensors that have it twice. A tensor that has it once may
    belong to either, so it first stays and then follows."""
    shapes = free_shapes(case)
    has_once = any(shape.count(size) == 1 for shape in shapes.values())
    for follows in (False, True) if has_once else (False,):
        changed = {}
        for index, shape in shapes.items():
            dims = [dim for dim, extent in enumerate(shape) if extent == size]
            chosen = dims[occurrence] if len(dims) > 1 else dims[0] if dims and follows else None
            changed[index] = tuple(target if dim == chosen else extent for dim, extent in enumerate(shape))
        if (variant := reshaped(case, changed, {size: target})) is not None:
            yield variant


def size_variations(case: Case) -> Iterator[Iterator[Case]]:
    """Each item is one variation, as a few ways to make it. The simplest come first."""
    sizes = free_sizes(case)
    shapes = free_shapes(case).values()

    @cache
    def limit(size: int) -> float:
        if case.subject.traits.is_interpreted and any(size in shape[:-1] for shape in shapes):
            return _TARGETS[-3]  # The interpreter takes milliseconds for each row.
        return largest_affordable([case if probe == size else moved(case, {size: probe}) for probe in PROBES])

    for target in _TARGETS:
        for size in sizes:
            if size != target and (target <= max(size, PROBES[-1]) or target <= limit(size)):
                yield alternatives(case, size, target)
            if target in (1, 3) and any(shape.count(size) > 1 for shape in shapes):
                for occurrence in (0, -1):
                    yield splits(case, size, occurrence, min(target, size - 1))
        if target == 3 and len(sizes) > 1:
            for moves in (dict.fromkeys(sizes, 1), dict(zip(sizes, (5, 9, 11, 13, 3)))):
                yield filter(None, [moved(case, moves)])


def empty_variations(case: Case) -> Iterator[Iterator[Case]]:
    shapes = free_shapes(case).values()
    for size in free_sizes(case):
        yield alternatives(case, size, 0)
        if any(shape.count(size) > 1 for shape in shapes):
            yield splits(case, size, 0, 0)
    # A leading 1 is most often a batch.
    if any(shape[:1] == (1,) and len(shape) > 1 for shape in shapes):
        emptied = {i: (0, *s[1:]) if s[:1] == (1,) else s for i, s in free_shapes(case).items()}
        yield filter(None, [reshaped(case, emptied, {})])


def as_images(case: Case, outputs: list[Tensor]) -> Case | None:
    """An elementwise function of few dimensions, at four. A kernel of the user's is not trusted to take that."""
    traits, shapes = case.subject.traits, {i: shape for i, shape in free_shapes(case).items() if shape}
    distinct = {*shapes.values(), *(tuple(output.shape) for output in outputs)}
    is_safe = traits.is_pointwise or not (traits.has_custom_function or traits.has_custom_operator)
    if not (is_safe and shapes and len(distinct) == 1 and len(shape := distinct.pop()) < 4) or 0 in shape:
        return None
    leading = (1,) * (4 - len(shape))
    raised = {i: (o := case.operands[i]).but(value=o.value.reshape(leading + shape), layout=None) for i in shapes}
    image = (2, 3, *(min(size, 5) if size > 1 else 4 for size in (leading + shape)[2:]))
    is_indexed = not traits.is_pointwise and not all(is_inexact(operand.value) for operand in raised.values())
    return None if is_indexed else reshaped(case.varied("", raised), dict.fromkeys(shapes, image), {})


def shrunk(case: Case) -> Case:
    """A small example of the same kind. Sizes that differed still differ."""
    outputs = None
    for size in sorted(free_sizes(case), reverse=True):
        sizes = free_sizes(case)
        if argument_size(case) <= SMALL and case.size < 1_000_000:
            break
        if size not in sizes:
            continue
        outputs = outputs or [output.shape for output in case.forward().outputs]
        targets = [t for t in (8, 16, 4, 12, 6, 32, 64) if t < size and t not in sizes]
        for variant in (v for target in targets[:2] + targets[-1:] for v in alternatives(case, size, target)):
            try:
                shapes = [output.shape for output in variant.forward().outputs]
            except Refused:
                continue
            if fits(variant, case, outputs, shapes):
                case, outputs = variant, shapes
                break
    return case
