"""What a sweep has been asked to do."""

from dataclasses import dataclass
from typing import NamedTuple

DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "complex128",
    "complex64",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]


class Task(NamedTuple):
    op: str
    dtype: str


@dataclass(frozen=True)
class Plan:
    device: str = "cpu"
    imports: tuple[str, ...] = ()
    ops: tuple[str, ...] = ("*",)
    dtypes: tuple[str, ...] | None = None  # float32, and off the CPU int64 too
    timeout: float = 60.0
    seed: int = 0
    folder: str = "."  # where `imports` are looked for first


@dataclass(frozen=True)
class Catalogue:
    tasks: list[Task]
    names: list[str]  # of every operator, chosen or not
    checks: list[str]
    torch_version: str
    sources: list[tuple[str, float]]  # the files behind the imports, with their times of change
