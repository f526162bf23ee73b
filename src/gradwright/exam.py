"""What the checks of one example share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from gradwright.case import conventions
from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast
from gradwright.oracle.excuses import excuses
from gradwright.oracle.judge import Judgement, Oracle
from gradwright.oracle.nonfinite import nonfinite_fault
from gradwright.variations import sizes
from gradwright.variations.parameters import thinned

T = TypeVar("T")
_NOT_OFFERED = re.compile(
    r"NotImplementedError|not implemented|not (yet |currently )*support|unsupported|differentiate twice"
    r"|no autograd formula|donated buffer",
    re.IGNORECASE,
)
_ENOUGH_FAULTS = 4  # a check stops after this many, since more of them tell nothing new
_BUDGET = 400_000_000  # elements of operands, summed over the variations of one check


class Skip(Exception):
    """The check does not apply, for the reason given."""


def is_not_offered(broken: Broken) -> bool:
    return broken.symptom == "raises" and bool(_NOT_OFFERED.search(str(broken)))


@dataclass(frozen=True)
class Settings:
    order: int = 2
    reference: Callable[..., Any] | None = None
    compile: bool = False
    vary: bool = True  # False keeps `device` to the example as given
    tolerance: tuple[float, float] = (0.0, 0.0)  # absolute and relative, for callers of `gradcheck` who ask for one


class Exam:
    def __init__(self, example: Case, settings: Settings) -> None:
        self.example, self.settings = example, settings
        self.oracle = Oracle(example, settings.tolerance)
        self.judged = 0  # variations so far, so that a check that judged none is not called a pass
        self.refusal = ""  # why the latest variation was not judged
        self.note = ""  # what the running check left out

    @cached_property
    def result(self) -> Result:
        """Of the example as it was given."""
        if self.example.subject.traits.operators & conventions.OPERATORS:
            return self.example.evaluate()
        return self.oracle.result

    @cached_property
    def small(self) -> Case:
        """The example, shrunk if it is large."""
        return sizes.shrunk(thinned(self.example)) if self.settings.vary else self.example

    @cached_property
    def small_result(self) -> Result:
        return self.result if self.small is self.example else self.small.evaluate()

    @cached_property
    def judgement(self) -> Judgement:
        """Of the first derivative at the example."""
        if self.settings.reference is not None:
            return Judgement(self.against_reference(self.result), 2 * self.example.epsilon + 1e-4)
        return self.oracle.judge(self.oracle.result, thorough=True)

    def judge(self, case: Case) -> Fault | None:
        """Hold a variation's gradient to the truth: the reference's if there is one, or else the derivative."""
        has_reference = self.settings.reference is not None
        return self.judge_result(case.but(exact=not has_reference).evaluate())

    def judge_result(self, result: Result) -> Fault | None:
        if not any(result.case.cotangents or ()):
            raise Refused("no output takes a gradient")
        if self.settings.reference is not None:
            return self.against_reference(result)
        _ = self.judgement  # The example shows which steps can be trusted.
        return self.nonfinite(result) or self.oracle.judge(result).fault

    def nonfinite(self, result: Result) -> Fault | None:
        fault = nonfinite_fault(result, self.oracle.twin)
        is_ours = result.case.variation or result.case.levels
        return None if fault and is_ours and "kink" in excuses(result.case) else fault

    def against_reference(self, result: Result, outputs: bool = False) -> Fault | None:
        def by_reference(case: Case) -> Result:
            expected = case.but(subject=self._reference).evaluate()
            # A plain function that stands for a module need not reach its parameters.
            absent = [i for i in expected.unused if case.operands[i].role != "argument"]
            return expected.but(gradients={i: g for i, g in expected.gradients.items() if i not in absent})

        return self.contrast(Contrast(Case.evaluate, by_reference, outputs=outputs), result.case, found=result)

    @cached_property
    def _reference(self) -> Any:
        assert self.settings.reference is not None
        return self.example.subject.standing_in(self.settings.reference, self.example.operands)

    def contrast(
        self, contrast: Contrast, point: Case, expected: Result | None = None, found: Result | None = None
    ) -> Fault | None:
        return contrast.judge(point, self.oracle.twin, expected, found)

    def each(self, variations: Iterable[T], test: Callable[[T], Fault | None], cost: int = 1) -> Iterator[Fault]:
        """Test variations in turn. One that forward refuses is passed over, and one whose backward breaks is a fault.

        `cost` is the number of passes that a test takes. A model too large to shrink gets only the first variations.
        """
        faults = 0
        for variation in islice(variations, max(2, _BUDGET // (cost * max(1, self.small.size)))):
            fault = self.attempt(lambda variation=variation: test(variation))  # type: ignore[misc]
            if fault is not None:
                yield fault
                if (faults := faults + 1) == _ENOUGH_FAULTS or fault.symptom in ("crash", "hang"):
                    return

    def attempt(self, test: Callable[[], Fault | None]) -> Fault | None:
        try:
            fault = test()
        except Refused as refusal:
            self.refusal = str(refusal)
            return None
        except Broken as broken:
            if broken.case.levels and is_not_offered(broken):
                return None
            fault = Fault.of(broken)
        self.judged += 1
        if fault is None or not fault.case.variation or fault.symptom in ("crash", "hang"):
            return fault
        found = excuses(fault.case)
        is_undefined = "undefined" in found and fault.symptom in ("wrong", "differs", "imprecise")
        return None if is_undefined or ("unsolved" in found and "unsolved" not in excuses(self.example)) else fault

    def fits(self, resized: Case) -> bool:
        """Whether forward takes the small example at these sizes, and understands them."""
        try:
            shapes = [output.shape for output in resized.forward().outputs]
        except Refused:
            return False
        return sizes.fits(resized, self.small, [output.shape for output in self.small_result.outputs], shapes)

    def resized(self, ways: Iterable[Case], test: Callable[[Case], Fault | None]) -> Fault | None:
        """Test one change of size. It is a fault only if no way of making that change passes."""
        faults = []
        for way in ways:
            try:
                if not self.fits(way):
                    continue
                fault = test(way)
            except Refused:
                continue
            except Broken as broken:
                fault = Fault.of(broken)
            if fault is None or fault.symptom in ("crash", "hang"):
                return fault
            faults.append(fault)
        if not faults:
            raise Refused("forward refuses those sizes")
        return faults[0]
