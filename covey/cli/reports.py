"""Defines the command that writes a run's report."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.cli.options import (
    PATH_TYPE,
    json_option,
    overrides_option,
    print_written_file,
    project_directory_argument,
    run_option,
)

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


@click.command()
@project_directory_argument
@click.option("-o", "--output", type=PATH_TYPE, help="An .html or .csv.  [default: report.html, or TABLE.csv]")
@click.option(
    "--table",
    metavar="TABLE",
    help="For a .csv: metrics, devices, jobs, absences, refusals, temperatures or traffic.  [default: metrics]",
)
@run_option
@overrides_option
@json_option
def report(
    project_directory: Path,
    output: Path | None,
    table: str | None,
    run_number: int | None,
    overrides: SettingOverrides,
    as_json: bool,
) -> None:
    """Write the run as one self-contained page, or as CSV."""
    from covey.reports import write_run_report

    output = output or Path(f"{table}.csv" if table else "report.html")
    label = write_run_report(project_directory, output, run_number, table, overrides)
    print_written_file(output, label, as_json)
