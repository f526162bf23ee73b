"""`gradwright audit`."""

import runpy
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from gradwright.cli.output import FILE, Outputs, with_outputs
from gradwright.report.files import write_atomically


class _Enough(BaseException):
    """It is no Exception, so that the script's own handlers let it through."""


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
@click.option(
    "--steps", type=click.IntRange(1), default=3, show_default=True, help="Stop after this many calls of backward()."
)
@click.option("--ignore", multiple=True, metavar="NAME", help="Excuse a module, a class or a custom function.")
@click.option("--operators", help="Write the operators that ran as CSV.", **FILE)  # type: ignore[arg-type]
@with_outputs
def audit(
    outputs: Outputs,
    script: str,
    arguments: tuple[str, ...],
    steps: int,
    ignore: tuple[str, ...],
    operators: Path | None,
) -> None:
    """Watch the first steps of a training script, unchanged.

    Options go before SCRIPT. Everything after it goes to the script.
    """
    import torch

    import gradwright
    from gradwright import _torch

    backward, done = torch.autograd.backward, 0

    def counted(*args: Any, **kwargs: Any) -> None:
        nonlocal done
        backward(*args, **kwargs)
        done += _torch.current_node() is None  # A reentrant checkpoint calls it from inside backward.
        if done >= steps:
            raise _Enough

    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    failure = None
    with (
        gradwright.audit(ignore=ignore, raise_exception=False) as report,
        patch("torch.autograd.backward", counted),
        suppress(_Enough),
    ):
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            failure = f"exited with {ending.code!r}" if ending.code else None
        except Exception as error:
            traceback.print_exception(error)
            failure = f"raised {type(error).__name__}"
    report.subject = script
    if failure and not report.findings:
        report.undecided = f"the script {failure} after {done} of {steps} steps. Make it run by itself first."
    if operators is not None:
        write_atomically(operators, report.operators_to_csv().encode())
    outputs.finish(report)
