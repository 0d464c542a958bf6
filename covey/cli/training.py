"""Defines the commands that run the demo or a real fleet."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

import covey
from covey.cli.options import json_option, overrides_option, project_directory_argument

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides
    from coordinator.state.summary import SummaryCallback


@click.command()
@overrides_option
@json_option
def demo(overrides: SettingOverrides, as_json: bool) -> None:
    """Train on digits across eight agents, locally and offline."""
    run_with_progress(lambda watch: covey.demo(overrides=overrides, watch=watch), as_json)
    if not as_json:
        click.echo("Create your own project with `covey init DIR`.")


@click.command()
@project_directory_argument
@click.option("--fresh", is_flag=True, help="Begin a new run even if the last is unfinished.")
@overrides_option
@json_option
def run(project_directory: Path, fresh: bool, overrides: SettingOverrides, as_json: bool) -> None:
    """Coordinate the enrolled devices, or resume doing so."""
    run_with_progress(
        lambda watch: covey.run(project_directory, overrides=overrides, fresh=fresh, watch=watch), as_json
    )


def run_with_progress(start_run: Callable[[SummaryCallback], covey.RunSummary], as_json: bool) -> None:
    from covey.terminal_view import format_final_summary, show_progress

    with show_progress(use_stderr=as_json) as watch:
        summary = start_run(watch)
        watch(summary)
    click.echo(summary.model_dump_json(indent=2) if as_json else format_final_summary(summary))
