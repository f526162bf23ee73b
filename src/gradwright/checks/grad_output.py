"""Is backward linear in grad_output?"""

from collections.abc import Iterator

from gradwright.case.case import Case, Result
from gradwright.case.draws import Draws
from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.oracle.contrast import Contrast

_CAUSES = {
    0: "Backward returns a gradient though grad_output is zero: it ignores grad_output, or adds a term of its own. "
    "Multiply every term by grad_output, and put a penalty into the loss instead.",
    -1: "Negating grad_output does not negate the gradient. Backward must not depend on its sign.",
}
_NONLINEAR = (
    "Backward is not linear in grad_output. It must not clip it, normalise it or branch on it. If it runs a solver, "
    "an absolute tolerance has this effect: tighten it, or make it relative."
)


def check(exam: Exam) -> Iterator[Fault]:
    result = exam.small_result
    # Powers of two scale without rounding. float16 has no room for large ones.
    factors = (0, -1, 4, 1 / 4) if result.case.epsilon > 1e-4 else (0, -1, 1024, 1 / 1024)

    def scaled(factor: float) -> Fault | None:
        def trial(case: Case) -> Result:
            cotangents = tuple(c and c.but(value=c.value * factor) for c in case.cotangents or ())
            return case.varied(f"grad_output times {factor:g}").but(cotangents=cotangents).evaluate()

        def control(case: Case) -> Result:
            plain = result if case is result.case else case.evaluate()
            return plain.but(gradients={index: gradient * factor for index, gradient in plain.gradients.items()})

        fault = exam.contrast(Contrast(trial, control, "scaled", nonfinite="neither", factor=factor), result.case)
        return fault and fault.but(cause=_CAUSES.get(factor, _NONLINEAR))  # type: ignore[call-overload]

    yield from exam.each(factors, scaled)
    if fault := exam.attempt(lambda: _reads_each_element(exam, result)):
        yield fault


def _reads_each_element(exam: Exam, result: Result) -> Fault | None:
    """A backward that is right for a grad_output of ones, as `sum().backward()` gives, and wrong for others."""
    if all(cotangent is None or cotangent.value.numel() < 2 for cotangent in result.case.cotangents or ()):
        return None
    if (fault := exam.judgement.fault) is None or fault.symptom == "imprecise":
        return None
    case = exam.result.case
    level = Draws(case.seed, "level").row(1).item()
    uniform = tuple(c and c.but(value=(c.value != 0).to(c.value.dtype) * level) for c in case.cotangents or ())
    uniform_case = case.varied("a uniform grad_output").but(cotangents=uniform)
    # A normalisation has no gradient along a uniform grad_output, right or wrong, so that would show nothing.
    gradient = uniform_case.evaluate().gradients.get(fault.operand)  # type: ignore[arg-type]
    if gradient is None or fault.like is None or gradient.norm() < 1e-2 * fault.like.norm():
        return None
    if exam.settings.reference is not None:
        is_right = exam.judge(uniform_case) is None
    else:
        judgement = exam.oracle.judge(uniform_case.but(exact=True).evaluate(), thorough=True)
        is_right = judgement.fault is None and judgement.resolution < (fault.error or 0) / 10
    if not is_right:
        return None
    cause = "Backward is right only when all of grad_output is equal, so it reads the wrong elements of it."
    return fault.but(cause=cause)
