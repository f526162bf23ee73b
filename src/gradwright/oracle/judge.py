"""Is a case's backward the derivative of its forward?

Where float64 runs there are two stages: its backward against differences, then the user's dtype against it.
Elsewhere the user's backward is held to differences in the user's dtype.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from gradwright.case.case import Case, Refused, Result
from gradwright.case.tensors import reals
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast, relative_error
from gradwright.oracle.differences import Point, Step
from gradwright.oracle.noise import nudged
from gradwright.oracle.search import Search, Wrong, error_floor
from gradwright.oracle.twin import Twin, find_twin


@dataclass(frozen=True)
class Judgement:
    fault: Fault | None = None
    resolution: float = math.inf  # the smallest relative error that would have been caught


class Oracle:
    """Remembers what it has learnt of one function: how to run it in float64, and which step suits it."""

    def __init__(self, example: Case, tolerance: tuple[float, float] = (0.0, 0.0)) -> None:
        self._tolerance = tolerance
        self.example = example.but(exact=True)
        self._twins: dict[int, Twin | None] = {}
        self._spare: Result | None = None  # the example in float64, left over from finding the twin
        self._steps: dict[int, tuple[Step, float]] = {}

    @cached_property
    def result(self) -> Result:
        return self.example.evaluate()

    def twin(self, case: Case) -> Twin | None:
        if case.order not in self._twins:
            if case.order == self.example.order:
                twin, self._spare = find_twin(self.result) or (None, None)
            else:
                found = self.twin(self.example) and find_twin(case.but(wide="").evaluate())
                twin = found[0] if found else None
            self._twins[case.order] = twin
        return self._twins[case.order]

    def judge(self, narrow: Result, thorough: bool = False) -> Judgement:
        """`narrow` comes from an exact case. A thorough judgement looks at each input, and states its resolution."""
        wide = self._widened(narrow)
        is_distinct = wide is not None and wide.gradients is not narrow.gradients
        judgement = self._differentiate(wide or narrow, narrow.case, thorough)
        if judgement.fault and is_distinct:
            fault = _in_users_dtype(judgement.fault, narrow)
            judgement = Judgement(fault) if fault else self._differentiate(narrow, narrow.case, thorough)
        elif is_distinct and (fault := self.imprecision(narrow, wide, _slack(narrow.case))):
            judgement = Judgement(fault)
        return judgement

    def imprecision(
        self, narrow: Result, wide: Result | None = None, slack: float = 1, terms: Result | None = None
    ) -> Fault | None:
        twin = self.twin(narrow.case)
        wide = wide or self._widened(narrow)
        if twin is None or wide is None:
            raise Refused("it does not run in float64")
        contrast = Contrast(
            Case.evaluate,
            lambda case: twin.of(case).evaluate(),
            symptom="imprecise",
            nonfinite="neither",
            forward_error=True,
            slack=slack,
            terms=terms,
        )
        return contrast.judge(narrow.case, self.twin, wide, narrow)

    def _widened(self, narrow: Result) -> Result | None:
        twin = self.twin(narrow.case)
        if self._spare is not None and narrow is self.result:
            spare, self._spare = self._spare, None
            return spare
        return twin.evaluate(narrow) if twin else None

    def _differentiate(self, claim: Result, users: Case, thorough: bool) -> Judgement:
        group = [index for index in claim.case.variables if claim.case.operands[index].value.numel()]
        if not group:
            return Judgement(None, 0.0)
        resolution = math.inf
        try:
            search = Search(Point(claim), users, self._steps, self._tolerance)
            resolution = search.resolve(group) if thorough else search.glance(group)
            if search.is_clouded or (thorough and resolution > 0.1):
                # Ties and kinks may hide the truth at this point, so ask at one nearby.
                near = Search(Point(nudged(claim.case, 9).evaluate()), users, self._steps, self._tolerance)
                resolution = min(resolution, near.resolve(group) if thorough else near.glance(group))
        except Wrong as wrong:
            return Judgement(wrong.fault)
        except Refused:
            pass
        return Judgement(None, max(resolution, 3 * error_floor(users)))


def _slack(case: Case) -> float:
    """A plain float32 sum is no fault, and over a length of our choosing it drifts."""
    is_long = any(size > 256 for index in case.resized for size in case.operands[index].value.shape)
    return 30 if is_long and case.epsilon < 1e-6 else 1


def _in_users_dtype(fault: Fault, narrow: Result) -> Fault | None:
    """The fault as the user would meet it, or None if only our float64 run has it."""
    assert fault.operand is not None and fault.found is not None and fault.expected is not None
    wide = fault.case
    case = narrow.case
    if wide.operands[fault.operand].value.data_ptr() != case.operands[fault.operand].value.data_ptr():
        pairs = zip(wide.operands, case.operands)
        case = case.but(operands=tuple(o.but(value=w.value.to(o.value.device, o.value.dtype)) for w, o in pairs))
        narrow = case.evaluate()
    like = narrow.gradients[fault.operand]
    found = fault.found if fault.element is None else reals(like)[fault.element].item()
    error = abs(fault.found - fault.expected)
    if abs(found - fault.expected) < error / 4 and error > 4 * case.epsilon * abs(fault.expected):
        return None
    return fault.but(case=case, control=wide, like=like, found=found, error=relative_error(found, fault.expected))
