"""The same values in other memory layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradwright.case.case import Case
from gradwright.case.layout import Strided, dense_strides
from gradwright.case.operand import Operand
from gradwright.variations.structure import are_offsets

CHANNELS_LAST, TRANSPOSED, GAPS = "in channels_last", "transposed", "with gaps between elements"
ODD_STRIDES, EXPANDED = "with odd strides on dimensions of size 1", "expanded from one element"
MAIN_KINDS = (CHANNELS_LAST, TRANSPOSED)
_MOST = 8  # tensors of each side that are varied one by one

Target = tuple[bool, int]  # whether it is a grad_output, and its position


def layouts(shape: Sequence[int]) -> dict[str, Strided]:
    """By name, the commonest first. They are told apart by strides and offset, never by `is_contiguous`."""
    dims, plain = list(range(len(shape))), dense_strides(shape)
    found = {}
    if len(shape) >= 3:
        found[CHANNELS_LAST] = Strided(dense_strides(shape, [0, *dims[2:], 1]))
    if len(shape) >= 2:
        found[TRANSPOSED] = Strided(dense_strides(shape, [*dims[:-2], dims[-1], dims[-2]]))
        found["with its dimensions reversed in memory"] = Strided(dense_strides(shape, dims[::-1]))
        found["with its first two dimensions swapped in memory"] = Strided(dense_strides(shape, [1, 0, *dims[2:]]))
        found["with gaps between rows"] = Strided(dense_strides([*shape[:-1], shape[-1] + 3]), view=True)
    if len(shape) == 4:  # as attention heads are
        found["with its middle dimensions swapped in memory"] = Strided(dense_strides(shape, [0, 2, 1, 3]))
    found[GAPS] = Strided(tuple(2 * stride for stride in plain), view=True)
    found["as a view at a storage offset"] = Strided(plain, 3, view=True)
    found["at a storage offset, and no view"] = Strided(plain, 3)
    found[EXPANDED] = Strided((0,) * len(shape), view=True)
    for name, dim in (("first", 0), ("last", len(shape) - 1)) if len(shape) >= 2 else ():
        strides = dense_strides([1 if d == dim else size for d, size in enumerate(shape)])
        found[f"expanded along its {name} dimension"] = Strided((*strides[:dim], 0, *strides[dim + 1 :]), view=True)
    found[ODD_STRIDES] = Strided(tuple(7 * s + 4 if size == 1 else s for s, size in zip(plain, shape)))
    distinct = {layout: name for name, layout in reversed(found.items())}
    return {
        name: layout
        for name, layout in found.items()
        if (layout.strides != plain or layout.offset) and (distinct[layout] == name or name in MAIN_KINDS)
    }


@dataclass(frozen=True)
class Arrangement:
    """Layouts for some of the tensors of a case."""

    label: str
    layouts: tuple[tuple[Target, Strided], ...]

    @property
    def keeps_values(self) -> bool:
        return all(0 not in layout.strides for _, layout in self.layouts)

    def control(self, case: Case) -> Case:
        """The values that the layouts can hold, laid out plainly."""
        return self._applied(case, laid_out=False)

    def trial(self, case: Case) -> Case:
        return self._applied(case, laid_out=True).varied(self.label)

    def _applied(self, case: Case, laid_out: bool) -> Case:
        sides: tuple[list[Operand | None], ...] = (list(case.operands), list(case.cotangents or ()))
        for (is_cotangent, index), layout in self.layouts:
            operand = sides[is_cotangent][index]
            assert operand is not None
            values = operand.value
            if 0 in layout.strides:
                values = values[tuple(slice(None) if stride else slice(1) for stride in layout.strides)].expand_as(
                    values
                )
            sides[is_cotangent][index] = operand.but(value=values, layout=layout if laid_out else None)
        return case.but(operands=tuple(sides[0]), cotangents=tuple(sides[1]))


def plain(case: Case) -> Case:
    """The case with every layout that callers choose made contiguous."""
    laid_out = {i: o.but(layout=None) for i, o in enumerate(case.operands) if o.is_free and o.layout is not None}
    return case.varied("", laid_out).but(cotangents=case.cotangents)


def arrangements(case: Case, kinds: Sequence[str] | None = None) -> Iterator[Arrangement]:
    """Each input and grad_output apart from the others, then all inputs, then everything. `case` has its cotangents."""
    inputs = {(False, i): o for i, o in enumerate(case.operands) if o.is_free and o.same_as is None}
    cotangents = {(True, i): c for i, c in enumerate(case.cotangents or ()) if c is not None}
    options = {target: _options(operand, case, kinds) for target, operand in (inputs | cotangents).items()}
    singles = [*list(cotangents.items())[:_MOST], *list(inputs.items())[:_MOST]]
    for kind in dict.fromkeys(kind for found in options.values() for kind in found):
        for target, operand in singles:
            if kind in options[target]:
                yield Arrangement(f"{operand.name} {kind}", ((target, options[target][kind]),))

    # A module's own tensors keep their layout, but for what `module.to(memory_format=...)` gives them.
    weights = [
        ((False, index), layout)
        for index, operand in enumerate(case.operands)
        if operand.role in ("parameter", "buffer") and operand.value.ndim in (4, 5) and operand.layout is None
        if (layout := layouts(operand.value.shape).get(CHANNELS_LAST))
    ]
    for kind in (CHANNELS_LAST, TRANSPOSED, GAPS):
        of_inputs = [(target, options[target][kind]) for target in inputs if kind in options[target]]
        of_inputs += weights if kind == CHANNELS_LAST else []
        of_cotangents = [(target, options[target][kind]) for target in cotangents if kind in options[target]]
        if len(of_inputs) > 1:
            yield Arrangement(f"every input {kind}", tuple(of_inputs))
        if of_inputs and of_cotangents:
            yield Arrangement(f"every input and grad_output {kind}", (*of_inputs, *of_cotangents))


def _options(operand: Operand, case: Case, kinds: Sequence[str] | None) -> dict[str, Strided]:
    values = operand.value
    if not values.numel():
        return {}
    may_expand = not operand.written and not are_offsets(values, case)
    return {
        kind: layout
        for kind, layout in layouts(values.shape).items()
        if (kinds is None or kind in kinds) and (may_expand or 0 not in layout.strides)
    }
