"""What the commands share: where a report goes, and how a run ends."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import click
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from gradwright.errors import UsageError
from gradwright.report import text
from gradwright.report.files import write_atomically
from gradwright.report.model import Report

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


class Refusal(click.ClickException):
    exit_code = 2


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # Click ends quietly.
    except (UsageError, OSError) as error:
        raise Refusal(text.printable(str(error))) from None
    except KeyboardInterrupt:
        sys.exit(130)


def names(_context: click.Context, _option: click.Parameter, value: str | None) -> list[str] | None:
    """A list with commas."""
    return None if value is None else [name.strip() for name in value.split(",") if name.strip()]


def writable(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """A file that cannot be written is refused before the run, not after it."""
    if path is not None and not path.exists():
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise click.BadParameter(f"{str(folder)!r} is no folder that can be written to. Choose another place.")
    return path


FILE = {"type": click.Path(dir_okay=False, writable=True, path_type=Path), "callback": writable, "metavar": "FILE"}


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    html: Path | None
    junit: Path | None
    repro: Path | None

    def write(self, report: Report) -> None:
        for path, render in ((self.json, report.to_json), (self.html, report.to_html), (self.junit, report.to_junit)):
            if path is not None:
                write_atomically(path, render().encode())

    def finish(self, report: Report, then: Callable[[], None] = lambda: None) -> NoReturn:
        """`then` runs once every file is safely written."""
        self.write(report)
        scripts = report.save_repros(self.repro) if self.repro else []
        then()
        console = Console(highlight=False)
        for indent, line, style in text.lines(report):
            if console.is_terminal:
                console.print(Padding(Text(line, style), (0, 0, 0, indent), expand=False))
            else:
                click.echo(" " * indent + line)
        if scripts:
            click.echo(text.printable(f"Wrote {text.count(len(scripts), 'repro script')} to {self.repro}."))
        elif report.verdict == "fail" and report.findings:
            click.echo("Add --repro FOLDER for a script that shows each finding in plain PyTorch.")
        sys.exit(STATUS[report.verdict])


def with_outputs(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that write a report, and hands them to the command as `outputs`."""

    @click.option("--json", help="Write the report as JSON.", **FILE)  # type: ignore[arg-type]
    @click.option("--html", help="Write it as one self-contained page.", **FILE)  # type: ignore[arg-type]
    @click.option("--junit", help="Write it as JUnit XML.", **FILE)  # type: ignore[arg-type]
    @click.option(
        "--repro",
        type=click.Path(file_okay=False, path_type=Path),
        callback=writable,
        metavar="FOLDER",
        help="Write a script for each finding.",
    )
    @wraps(command)
    def run(json: Path | None, html: Path | None, junit: Path | None, repro: Path | None, **options: Any) -> None:
        sys.path.insert(0, os.getcwd())  # as under `python -m`
        with plain_errors():
            command(outputs=Outputs(json, html, junit, repro), **options)

    return run
