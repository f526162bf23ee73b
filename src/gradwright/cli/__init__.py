"""The `gradwright` command. PyTorch is imported only once there is work for it, so help is instant."""

import click

from gradwright.cli.audit import audit
from gradwright.cli.check import check
from gradwright.cli.sweep import sweep


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="gradwright")
def main() -> None:
    """Find wrong gradients in a function, a training step or a device backend.

    The exit status is 0 for a pass, 1 for findings, 2 for bad usage and 3 for an inconclusive run.
    """


main.add_command(check)
main.add_command(audit)
main.add_command(sweep)
