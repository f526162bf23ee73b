"""Is the error within a small multiple of what rounding and forward's own error explain?"""

from collections.abc import Iterator

import torch

from gradwright.case.case import Broken, Case, Refused
from gradwright.case.tensors import dtype_name, epsilon
from gradwright.exam import Exam, Skip
from gradwright.fault import Fault

_SLACK = 4  # for a dtype that the user did not ask about
_LARGEST_IN_HALF = 10_000_000  # elements; on most CPUs, matrix products in a half type are very slow


def check(exam: Exam) -> Iterator[Fault]:
    oracle = exam.oracle
    twin = oracle.twin(oracle.example)
    if twin is None:
        raise Skip("it does not run in float64, so there is nothing to measure rounding against")
    if not twin.is_same(oracle.example):
        if fault := exam.attempt(lambda: oracle.imprecision(oracle.result)):
            yield fault
        # Rounding errors of one sign pile up, where those of random signs cancel.
        case = oracle.result.case.varied("a grad_output of ones")
        ones = tuple(c and c.but(value=(c.value != 0).to(c.value.dtype)) for c in case.cotangents or ())
        if fault := exam.attempt(lambda: oracle.imprecision(case.but(cotangents=ones).evaluate(), terms=oracle.result)):
            yield fault

    def in_dtype(dtype: torch.dtype) -> Fault | None:
        try:
            return oracle.imprecision(_cast(exam.small, dtype).evaluate(), slack=_SLACK)
        except Broken as broken:
            if broken.symptom == "raises":  # Backward does not offer this dtype, and says so.
                raise Refused(str(broken)) from broken
            raise

    floats = {operand.value.dtype for operand in exam.small.operands if operand.requires_grad}
    if exam.small.size > _LARGEST_IN_HALF:
        exam.note = f"other dtypes are tried on up to {_LARGEST_IN_HALF:,} elements"
    elif all(dtype.is_floating_point for dtype in floats):
        narrower = [d for d in (torch.float32, torch.bfloat16, torch.float16) if epsilon(d) > max(map(epsilon, floats))]
        if exam.example.subject.traits.is_interpreted:  # Its bfloat16 arithmetic is garbage, whatever the kernel.
            narrower = [dtype for dtype in narrower if dtype != torch.bfloat16]
        yield from exam.each(narrower, in_dtype, cost=50)


def _cast(case: Case, dtype: torch.dtype) -> Case:
    cast = case.mapped(lambda value: value.to(dtype) if value.is_floating_point() else value)
    return cast.varied(f"in {dtype_name(dtype)}").but(exact=True)
