"""Known failures, in a TOML file that people edit."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from gradwright.errors import UsageError, misspelt
from gradwright.report.files import write_atomically
from gradwright.report.model import Finding, Report
from gradwright.report.text import printable

FORMAT_VERSION = 1
_KEYS = ("op", "check", "reason", "dtype")
_HEADER = re.compile(r"""\s*\[\[\s*["']?known["']?\s*\]\]""")


@dataclass(frozen=True)
class Entry:
    op: str
    check: str
    reason: str
    dtype: str | None = None  # all of them, if none is named

    def covers(self, finding: Finding) -> bool:
        return (self.op, self.check) == (finding.op, finding.check) and self.dtype in (None, finding.dtype)


class Baseline:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
            document = tomllib.loads(self._text)
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise UsageError(f"{path} is not TOML in UTF-8: {error}. Correct it there.") from None
        self._lines = re.findall(r".*\n|.+", self._text)
        self._starts = [number for number, line in enumerate(self._lines) if _HEADER.match(line)]
        for key in document.keys() - {"format_version", "known"}:
            raise self._error(None, key, misspelt("table or key", key, ["known", "format_version"]))
        if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            remedy = "Upgrade it" if isinstance(version, int) else "Write the number without quotes"
            raise self._error(None, "format_version", f"This gradwright reads format {FORMAT_VERSION}. {remedy}.")
        tables = document.get("known", [])
        if not isinstance(tables, list) or len(tables) != len(self._starts):
            raise self._error(None, "known", "Start each entry with a line that says [[known]].")
        self.entries = [self._entry(number, table) for number, table in enumerate(tables)]

    def _entry(self, number: int, table: dict[str, Any]) -> Entry:
        for key, value in table.items():
            if key not in _KEYS:
                raise self._error(number, key, misspelt("key", key, _KEYS))
            if not isinstance(value, str) or not value.strip():
                raise self._error(number, key, f"`{key}` must be some text in quotes.")
        for key in _KEYS[:3]:
            if key not in table:
                raise self._error(number, "known", f"The entry has no `{key}`. Add one.")
        return Entry(**table)

    def _error(self, entry: int | None, key: str, message: str) -> UsageError:
        start = 0 if entry is None else self._starts[entry]
        pattern = re.compile(rf"""[\s\["']*{re.escape(key)}\b""")
        number = next((n for n in range(start, len(self._lines)) if pattern.match(self._lines[n])), start)
        return UsageError(f"{self.path}, line {number + 1}: {message}")

    def require_names(self, operators: Collection[str], checks: Collection[str], dtypes: Collection[str]) -> None:
        for number, entry in enumerate(self.entries):
            for key, what, choices in (
                ("op", "operator", operators),
                ("check", "check", checks),
                ("dtype", "dtype", dtypes),
            ):
                if (name := getattr(entry, key)) is not None and name not in choices:
                    raise self._error(number, key, misspelt(what, name, choices))

    def apply(self, report: Report) -> None:
        for finding in report.findings:
            finding.known = next((entry.reason for entry in self.entries if entry.covers(finding)), None)
        fixed = [(self._starts[number] + 1, self.entries[number]) for number in self._fixed(report)]
        report.fixed = [f"{entry.op}: {entry.check} ({self.path}, line {line})" for line, entry in fixed]

    def _fixed(self, report: Report) -> list[int]:
        """An entry says nothing of an operator or a dtype that this sweep did not judge."""
        operators = {operator.name: operator for operator in report.operators}
        return [
            number
            for number, entry in enumerate(self.entries)
            if (operator := operators.get(entry.op)) and operator.checks.get(entry.check) == "pass"
            if entry.dtype is None or entry.dtype in operator.dtypes
        ]

    def update(self, report: Report) -> "Baseline":
        """Add the new failures and drop the entries that now pass. Every comment on a line of its own stays."""
        lines, bounds = list(self._lines), [*self._starts, len(self._lines)]
        for number in reversed(self._fixed(report)):
            span = slice(bounds[number], bounds[number + 1])
            lines[span] = [line for line in lines[span] if line.lstrip().startswith("#") or not line.strip()]
        text = "".join(lines) if self._text else f"format_version = {FORMAT_VERSION}\n"
        newline = "\r\n" if "\r\n" in text else "\n"
        text += "" if text.endswith("\n") or not text else newline
        new = {(f.op, f.check, f.dtype): f for f in report.findings if not any(e.covers(f) for e in self.entries)}
        for (op, check, dtype), finding in new.items():
            table = {"op": op, "check": check, "dtype": dtype, "reason": printable(finding.summary)}
            text += ("\n" + tomlkit.dumps({"known": [table]})).replace("\n", newline)
        write_atomically(self.path, text.encode())
        return Baseline(self.path)
