"""Defines the commands that pause, resume and roll back a live or stopped run."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import covey
from covey.cli.options import (
    describe_run,
    json_option,
    overrides_option,
    print_result,
    project_directory_argument,
    run_option,
)

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


@click.command()
@project_directory_argument
@run_option
@overrides_option
@json_option
def pause(project_directory: Path, run_number: int | None, overrides: SettingOverrides, as_json: bool) -> None:
    """Stop dispatching jobs, and stop the run's clock."""
    summary = covey.pause(project_directory, run=run_number, overrides=overrides)
    print_result(summary.model_dump(), f"Paused {describe_run(summary)}. `covey resume` continues it.", as_json)


@click.command()
@project_directory_argument
@run_option
@overrides_option
@json_option
def resume(project_directory: Path, run_number: int | None, overrides: SettingOverrides, as_json: bool) -> None:
    """Continue after a pause."""
    summary = covey.resume(project_directory, run=run_number, overrides=overrides)
    hint = "" if summary.running else " No coordinator is serving it: start one with `covey run`."
    print_result(summary.model_dump(), f"Resumed {describe_run(summary)}.{hint}", as_json)


@click.command()
@project_directory_argument
@click.option("--to", type=click.IntRange(0), metavar="VERSION", help="[default: the best scored]")
@click.option("--list", "only_list", is_flag=True, help="Only list the versions that are kept.")
@run_option
@overrides_option
@json_option
def rollback(
    project_directory: Path,
    to: int | None,
    only_list: bool,
    run_number: int | None,
    overrides: SettingOverrides,
    as_json: bool,
) -> None:
    """Publish and serve earlier weights as a new version."""
    from covey.score_formatting import format_scores

    if only_list:
        summary = covey.status(project_directory, run=run_number, overrides=overrides)
        records = covey.kept_versions(project_directory, run=summary.run)
        click.echo(f"The kept versions of {describe_run(summary)}:", err=True)
        lines = [
            ", ".join([f"version {record.version} at {record.seconds:.1f} s", *format_scores(record)])
            for record in records
        ]
        print_result([record.model_dump() for record in records], "\n".join(lines), as_json)
    else:
        summary = covey.rollback(project_directory, to, run=run_number, overrides=overrides)
        text = ", ".join(
            [f"Rolled back {describe_run(summary)}: serving version {summary.served_version}", *format_scores(summary)]
        )
        print_result(summary.model_dump(), f"{text}.", as_json)
