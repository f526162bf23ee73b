"""Is it right when one tensor is passed twice?"""

from collections.abc import Iterator
from itertools import combinations

from gradwright.case.case import Case, Result
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast

_CAUSE = "The code takes a wrong shortcut when two arguments are one tensor. That tensor needs both gradients."


def check(exam: Exam) -> Iterator[Fault]:
    point = exam.small_result.case
    alike: dict[object, list[int]] = {}
    for index in point.variables:
        operand = point.operands[index]
        if operand.role == "argument" and operand.is_free and not operand.written and index not in point.subject.pinned:
            alike.setdefault((operand.value.shape, operand.value.dtype, operand.value.device), []).append(index)
    groups = [pair for indices in alike.values() for pair in combinations(indices[:4], 2)]
    groups += [tuple(indices) for indices in alike.values() if len(indices) > 2]  # type: ignore[misc]
    if not groups:
        raise Skip("no two arguments of one shape take a gradient")

    def test(group: tuple[int, ...]) -> Fault | None:
        first, *others = group

        def copies(case: Case, same_as: int | None) -> Case:
            source = case.operands[first]
            replaced = {index: source.but(name=case.operands[index].name, same_as=same_as) for index in others}
            return case.varied("", replaced).but(cotangents=case.cotangents)

        def trial(case: Case) -> Result:
            names = " and ".join(case.operands[index].name for index in group)
            return copies(case, first).varied(f"one tensor as {names}").evaluate()

        def control(case: Case) -> Result:
            result = copies(case, None).evaluate()
            return result.but(gradients=result.gradients | {first: sum(result.gradients[index] for index in group)})

        return exam.contrast(Contrast(trial, control, outputs=True), point)

    yield from (fault.but(recipe="aliased", cause=_CAUSE) for fault in exam.each(groups, test, cost=10))
