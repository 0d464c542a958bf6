"""Defines the `covey` command. Each subcommand parses its arguments, calls the Python API and prints the result."""

from typing import Any

import click

from covey.cli import data, devices, emulation, flash, project, reports, run_control, selector, simulation, training
from covey.keyholder.cli import keyholder
from fleet_protocol.errors import CoveyError

_INTERRUPTED_EXIT_CODE = 130


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CoveyError as error:
            raise click.ClickException(" ".join(str(error).split())) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            location = f" on {error.filename}" if error.filename else ""
            raise click.ClickException(
                f"Operating system error{location}: {error.strerror or error}. Check the path, its permissions "
                "and the free disk space."
            ) from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)


@click.group(cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="covey")
def cli() -> None:
    """Train one model across a fleet of small, unequal, unreliable boards. Begin with `covey demo`."""


cli.add_command(keyholder)
for _module in (training, emulation, simulation, selector, project, reports, flash, devices, run_control, data):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            cli.add_command(_command)
