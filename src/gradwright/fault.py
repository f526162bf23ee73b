"""What a check has observed, with all that is needed to show it again. Reports turn it into a Finding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from gradwright.case.case import Broken, Case
from gradwright.case.operand import Operand, Record

Symptom = Literal[
    "wrong",  # not the derivative of forward
    "imprecise",  # not what float64 gives
    "differs",  # not what another way of running it gives
    "nonfinite",
    "overwrites",
    "raises",
    "crash",
    "hang",
]


@dataclass(frozen=True)
class Sample:
    """The gradient in one part of a tensor."""

    found: float
    expected: float
    is_wrong: bool


@dataclass(frozen=True)
class Sampler:
    """Looks at a block of a tensor that is seen as a matrix, with its last dimension as the columns."""

    sample: Callable[[slice, slice], Sample]
    budget: int  # how many blocks are affordable


@dataclass(eq=False)
class Fault(Record):
    symptom: Symptom
    case: Case
    operand: int | None = None  # whose gradient is at fault
    output: int | None = None  # or which output
    like: Tensor | None = None  # has the shape and dtype of the tensor at fault
    element: int | None = None  # its position in `reals(like)`
    found: float | None = None
    expected: float | None = None
    error: float | None = None  # relative
    message: str = ""  # what was raised, or how the process ended
    cause: str = ""  # where the check knows better than the numbers tell
    sampler: Sampler | None = None

    # How to show it again: the name of a recipe in `report.repro`, and what that needs.
    recipe: str = "runs"
    control: Case | None = None
    step: float = 0.0
    direction: Tensor | None = None  # of the difference, where no single element could be singled out
    factor: float = 1.0  # of grad_output
    victim: Operand | None = None  # what was overwritten
    batch_dims: dict[int, int] | None = None

    @staticmethod
    def of(broken: Broken) -> "Fault":
        return Fault(broken.symptom, broken.case, message=str(broken))


def as_matrix(row: Tensor, like: Tensor) -> Tensor:
    """A view of `reals(like)` by row, column and real or imaginary part."""
    return row.view(-1, like.shape[-1] if like.ndim else 1, 2 if like.is_complex() else 1)
