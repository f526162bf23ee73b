"""`gradwright sweep`."""

import os
import signal
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gradwright.cli.output import Outputs, names, with_outputs, writable
from gradwright.errors import UsageError
from gradwright.report.model import Report
from gradwright.sweep.baseline import Baseline
from gradwright.sweep.journal import Journal
from gradwright.sweep.plan import DTYPES, Plan, Task
from gradwright.sweep.summary import summarise
from gradwright.sweep.workers import Pool, cluster_pool, local_pool


@click.command()
@click.option(
    "--device", default="cpu", show_default=True, help="Off the CPU, results are compared with the CPU's too."
)
@click.option(
    "--import", "imports", multiple=True, metavar="MODULE", help="Import this in each worker, such as a backend."
)
@click.option("--ops", callback=names, metavar="A,B", help="OpInfo or module names, or globs.  [default: all]")
@click.option("--dtypes", callback=names, metavar="A,B", help="[default: float32, and off the CPU int64 too]")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="When one pass is a hang.",
)
@click.option(
    "--baseline",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=writable,
    metavar="FILE",
    help="A TOML file of known failures.",
)
@click.option("--update-baseline", is_flag=True, help="Add the new failures to it, and drop those that now pass.")
@click.option("--workers", type=click.IntRange(1, 1024), help="Local processes.  [default: one for each core]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option("--fresh", is_flag=True, help="Do not resume an interrupted sweep.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, metavar="INTEGER")
@with_outputs
def sweep(
    outputs: Outputs,
    device: str,
    imports: tuple[str, ...],
    ops: list[str] | None,
    dtypes: list[str] | None,
    timeout: float,
    baseline: Path | None,
    update_baseline: bool,
    workers: int | None,
    scheduler: str | None,
    fresh: bool,
    seed: int,
) -> None:
    """Check every PyTorch operator on one device."""
    if baseline is None and update_baseline:
        raise UsageError("--update-baseline has no file to write. Name one with --baseline.")
    if baseline is not None and not baseline.exists() and not update_baseline:
        raise UsageError(f"There is no file {baseline}. Add --update-baseline to create it.")
    if ops == [] or dtypes == []:
        raise UsageError("--ops and --dtypes need at least one name. Leave the option out for the default.")
    known = baseline and Baseline(baseline)
    plan = Plan(device, imports, tuple(ops or ["*"]), dtypes and tuple(dtypes), timeout, seed, os.getcwd())  # type: ignore[arg-type]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with cluster_pool(scheduler) if scheduler else local_pool(workers) as pool:
        catalogue = pool.catalogue(plan)
        if known:
            known.require_names(catalogue.names, catalogue.checks, DTYPES)
        journal = Journal(plan, catalogue)
        if fresh:
            journal.discard()
        done = journal.read()
        try:
            _run(pool, plan, catalogue.tasks, journal, done)
        except KeyboardInterrupt:
            partial = summarise(plan, catalogue, done)
            outputs.write(partial)
            click.echo(f"Interrupted: {partial.undecided}", err=True)
            raise
    report = summarise(plan, catalogue, done)
    if known:
        (known.update(report) if update_baseline else known).apply(report)
    outputs.finish(report, then=journal.discard)


def _run(pool: Pool, plan: Plan, tasks: list[Task], journal: Journal, done: dict[Task, Report]) -> None:
    console = Console(stderr=True)
    if done:
        click.echo(f"Resuming: {len(done)} of {len(tasks)} tasks are done.", err=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.description}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, speed_estimate_period=600, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=len(tasks), completed=len(done))
        for task, report in pool.run(plan, [task for task in tasks if task not in done]):
            if not report.undecided:
                journal.add(task, report)
            done[task] = report
            progress.update(bar, advance=1, description=task.op)
            if not console.is_terminal and len(done) % 25 == 0:  # A log gets a line now and then.
                click.echo(
                    f"{len(done)} of {len(tasks)} tasks, {progress.tasks[0].time_remaining or 0:.0f} s left", err=True
                )
