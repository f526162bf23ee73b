"""What a run found, as plain data. These fields are the JSON format, so a change here is a new format version."""

import csv
import dataclasses
import io
import json
import math
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from gradwright.errors import UsageError

FORMAT_VERSION = 1
Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["pass", "fail", "skipped"]


@dataclass
class Heatmap:
    """A tensor seen as a matrix with its last dimension as the columns, cut into blocks."""

    shape: list[int]
    row_edges: list[int]
    column_edges: list[int]
    errors: list[list[float]]  # relative, capped at 1, and 0 where the block is right


@dataclass
class Finding:
    check: str
    symptom: str
    summary: str
    cause: str
    input: str | None = None
    variation: str = ""  # empty on the example as given
    order: int = 1
    index: list[int] | None = None
    found: float | None = None
    expected: float | None = None
    error: float | None = None
    also: list[str] = field(default_factory=list)  # the other checks and variations that show the same fault
    heatmap: Heatmap | None = None
    repro: str = ""
    repro_data: str | None = None  # the file that the script loads, where tensors are too large to write out
    op: str | None = None
    module: str | None = None
    source: str | None = None
    dtype: str | None = None  # of a sweep's samples
    cpu_too: bool | None = None
    known: str | None = None  # the reason that a baseline gives for it

    @property
    def title(self) -> str:
        return f"{self.op}: {self.check}" if self.op else self.check


@dataclass
class CheckOutcome:
    name: str
    status: Status
    variations: int = 0
    note: str = ""  # why it was skipped, or what it left out


@dataclass
class OperatorOutcome:
    """One operator of an audit or a sweep."""

    name: str
    status: Literal["pass", "fail", "unjudged", "unsupported"]
    count: int = 0  # calls in an audit, samples in a sweep
    dtypes: list[str] = field(default_factory=list)
    layouts: list[str] = field(default_factory=list)
    checks: dict[str, Status] = field(default_factory=dict)
    note: str = ""


@dataclass(eq=False)
class Report:
    subject: str
    kind: Literal["check", "audit", "sweep"] = "check"
    findings: list[Finding] = field(default_factory=list)
    checks: list[CheckOutcome] = field(default_factory=list)
    operators: list[OperatorOutcome] = field(default_factory=list)
    resolution: float | None = None  # the smallest relative error in the gradient that would have been caught
    undecided: str = ""  # why there is no verdict, if nothing was found
    fixed: list[str] = field(default_factory=list)  # entries of a baseline that now pass
    notes: list[str] = field(default_factory=list)
    seed: int = 0
    torch_version: str = ""

    @property
    def verdict(self) -> Verdict:
        if self.fixed or any(finding.known is None for finding in self.findings):
            return "fail"
        return "inconclusive" if self.undecided else "pass"

    @property
    def ran(self) -> list[str]:
        return [check.name for check in self.checks if check.status != "skipped"]

    @property
    def skipped(self) -> dict[str, str]:
        """Each check that did not run, with the reason."""
        return {check.name: check.note for check in self.checks if check.status == "skipped"}

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "verdict": self.verdict} | _plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), allow_nan=False) + "\n"

    @staticmethod
    def from_dict(data: Any) -> "Report":
        from pydantic import TypeAdapter, ValidationError

        if not isinstance(data, dict) or not isinstance(data.get("format_version"), int):
            raise UsageError("This is no gradwright report: it has no format_version. Pass a file that --json wrote.")
        if data["format_version"] > FORMAT_VERSION:
            raise UsageError(f"The report has format {data['format_version']}, which is newer. Upgrade gradwright.")
        try:
            return TypeAdapter(Report).validate_python(data)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise UsageError(f"The report is damaged at {where}: {problem['msg']}. Write it again.") from None

    @staticmethod
    def load(path: str | PathLike[str]) -> "Report":
        try:
            return Report.from_dict(json.loads(Path(path).read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UsageError(f"{path} is not JSON ({error}). Pass a file that --json wrote.") from None

    def to_html(self) -> str:
        from gradwright.report.html import to_html

        return to_html(self)

    def to_junit(self) -> str:
        from gradwright.report.junit import to_junit

        return to_junit(self)

    def operators_to_csv(self) -> str:
        """The operators that ran, one to a row."""
        text = io.StringIO()
        rows = [(o.name, o.status, o.count, " ".join(o.dtypes), " ".join(o.layouts), o.note) for o in self.operators]
        csv.writer(text).writerows([("operator", "status", "count", "dtypes", "layouts", "note"), *rows])
        return text.getvalue()

    def save_repros(self, folder: str | PathLike[str]) -> list[Path]:
        """Write each finding's script into `folder`, with its tensors beside it."""
        from gradwright.report.files import save_repros

        return save_repros(self, Path(folder))

    def __str__(self) -> str:
        from gradwright.report.text import to_text

        return to_text(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self.to_dict() == other.to_dict()


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as the strings that `float` reads."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items()}
    return value
