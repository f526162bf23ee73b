"""Is the gradient finite wherever the function is finite and smooth?"""

from collections.abc import Iterator
from itertools import chain

import torch

from gradwright.exam import Exam
from gradwright.fault import Fault
from gradwright.variations.values import scaled, with_zeros


def check(exam: Exam) -> Iterator[Fault]:
    if fault := exam.attempt(lambda: exam.nonfinite(exam.result)):
        yield fault
    small = exam.small
    # Right code overflows float16 at modest scales.
    has_range = all(operand.value.dtype != torch.float16 for operand in small.operands)
    extremes = chain(*(scaled(small, factor) for factor in (100, -100, 1000) if has_range))
    yield from exam.each(chain(with_zeros(small), extremes), lambda case: exam.nonfinite(case.evaluate()), cost=10)
