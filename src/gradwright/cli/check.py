"""`gradwright check`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
from rich.console import Console

from gradwright.cli.output import Outputs, names, with_outputs
from gradwright.errors import UsageError, misspelt
from gradwright.isolation import Worker
from gradwright.report.model import Report


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("target")
@click.argument("arguments", nargs=-1, metavar="[ARG]...")
@click.option("--example", metavar="TARGET", help="A function that returns the arguments, in place of ARGs.")
@click.option("--reference", metavar="TARGET", help="Hold the gradients to this function's.")
@click.option("--only", callback=names, metavar="A,B", help="Run only these checks.")
@click.option("--skip", callback=names, metavar="A,B", help="Leave out these checks.")
@click.option("--order", type=int, default=2, show_default=True, help="The highest derivative to check.")
@click.option("--device", help="Move the example there, and compare with the CPU.")
@click.option("--import", "imports", multiple=True, metavar="MODULE", help="Import this first, such as a backend.")
@click.option("--compile", is_flag=True, help="Also compare torch.compile with eager.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="When one pass is a hang.")
@click.option("--seed", type=int, default=0, show_default=True, help="For the example and the checks.")
@with_outputs
def check(outputs: Outputs, timeout: float | None, imports: tuple[str, ...], **options: Any) -> None:
    """Check one function or module.

    TARGET is package.module:name or file.py:name. A module class takes its arguments there, as in
    'torch.nn:Linear(4, 3)'. Each ARG is one argument of the example:

    \b
      2x3x4            a random float32 tensor that takes a gradient
      8x, scalar       the same with one dimension, or none
      2x3:bfloat16     in another dtype
      2x3:nograd       with no gradient
      2x3:0..1         drawn evenly from a range
      8:int64:0..5     integers from 0 to 4
      1e-5, None, sum  a Python constant, or else a string
      eps=1e-5         any of these as a keyword
    """
    # Unknown options are let through as ARGs so that -1 is a number.
    for argument in options["arguments"]:
        if argument.startswith("--"):
            known = [name for option in check.params for name in option.opts if name.startswith("--")]
            raise UsageError(misspelt("option", argument, known))
    with Worker(imports) as worker, Console(stderr=True).status("Starting") as status:
        report = worker.run(
            partial(_work, imports=imports, **options), timeout, lambda name: status.update(f"Checking {name}")
        )
    outputs.finish(report)


def _work(
    tell: Callable[[str], None],
    target: str,
    arguments: tuple[str, ...],
    example: str | None,
    reference: str | None,
    only: list[str] | None,
    skip: list[str] | None,
    order: int,
    device: str | None,
    imports: tuple[str, ...],
    compile: bool,
    seed: int,
) -> Report:
    import torch

    from gradwright.cli.example import build_example, load_target
    from gradwright.exam import Settings
    from gradwright.request import Request, chosen_checks

    chosen = chosen_checks(only, skip)
    torch.manual_seed(seed % 2**63)
    function = load_target(target)
    args, kwargs = build_example(arguments, example)
    settings = Settings(order, load_target(reference) if reference else None, compile)
    report = Request(function, args, kwargs, settings, chosen, device, seed, imports).run(tell)
    report.subject = target
    return report
