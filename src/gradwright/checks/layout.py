"""Do the same values give the same result in any memory layout?"""

from collections.abc import Iterator, Sequence

from gradwright.case.case import Broken, Case, Refused, Result
from gradwright.case.undefined import FOLLOW_MEMORY, UNSPECIFIED
from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast
from gradwright.variations import layouts, sizes
from gradwright.variations.layouts import Arrangement


def check(exam: Exam) -> Iterator[Fault]:
    faults = list(_at_its_own_rank(exam))
    yield from faults or _as_images(exam)


def _at_its_own_rank(exam: Exam) -> Iterator[Fault]:
    yield from layout_faults(exam, exam.small)
    # Kernels choose their path by size, and `is_contiguous` misleads where a dimension is 1.
    for size in sizes.free_sizes(exam.small)[: 5 if exam.small.size < 1_000_000 else 1]:
        if (single := sizes.moved(exam.small, {size: 1})) is not None and exam.fits(single):
            yield from layout_faults(exam, single, (*layouts.MAIN_KINDS, layouts.ODD_STRIDES))
    if exam.small is not exam.example and exam.example.size < 30_000_000:
        yield from layout_faults(exam, exam.example, layouts.MAIN_KINDS)


def _as_images(exam: Exam) -> Iterator[Fault]:
    """Kernels have a path for channels_last that fewer dimensions never reach."""
    subject = exam.small.subject
    try:
        images = None if subject.members else sizes.as_images(exam.small, exam.small.forward().outputs)
        # A backward of the user's need not be meant for four dimensions.
        if images is None or (subject.traits.has_custom_function and exam.judge(images)):
            return
    except (Refused, Broken):
        return
    yield from layout_faults(exam, images, (layouts.CHANNELS_LAST,))


def layout_faults(exam: Exam, case: Case, kinds: Sequence[str] | None = None, cost: int = 10) -> Iterator[Fault]:
    results: list[Result] = []

    def prepare() -> None:
        try:
            results.append(layouts.plain(case).evaluate())
        except Refused:  # It needs the layout that it was given.
            results.append(case.evaluate())

    judged = exam.judged
    fault = exam.attempt(prepare)
    exam.judged = judged
    if not results:
        # At a size of ours, a backward that breaks in the plain layout is for `sizes` to report.
        yield from [fault] if fault and case in (exam.small, exam.example) else []
        return
    (plain,) = results

    def test(arrangement: Arrangement) -> Fault | None:
        contrast = Contrast(
            lambda point: arrangement.trial(point).evaluate(),
            lambda point: arrangement.control(point).evaluate(),
            outputs=True,
            indices=arrangement.keeps_values,
        )
        try:
            expected = plain if arrangement.keeps_values else contrast.control(plain.case)
        except Broken as broken:  # Repeated values are singular here, in any layout.
            raise Refused(str(broken)) from broken
        fault = exam.contrast(contrast, plain.case, expected)
        traits = case.subject.traits
        if fault and (traits.is_random or traits.operators & (FOLLOW_MEMORY | UNSPECIFIED)):
            # Dropout's mask follows memory order too, so the variation is held to its own forward.
            return exam.judge(arrangement.trial(plain.case)) if arrangement.keeps_values else None
        return fault

    given = tuple(
        ((False, i), o.layout) for i, o in enumerate(case.operands) if o.layout is not plain.case.operands[i].layout
    )
    as_given = [Arrangement("", given)] if given else []  # type: ignore[arg-type]
    yield from exam.each([*as_given, *layouts.arrangements(plain.case, kinds)], test, cost)
