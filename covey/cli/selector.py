"""Defines the command that trains the network of the method `favor`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import covey
from covey.cli.options import data_dir_option, json_option, overrides_option, print_result, project_directory_argument

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


@click.command("train-selector")
@project_directory_argument
@click.option("--episodes", default=30, show_default=True, type=click.IntRange(1), help="How many simulated runs.")
@click.option("--rounds", default=100, show_default=True, type=click.IntRange(3), help="The maximum per episode.")
@data_dir_option
@overrides_option
@json_option
def train_selector(
    project_directory: Path,
    episodes: int,
    rounds: int,
    data_dir: Path | None,
    overrides: SettingOverrides,
    as_json: bool,
) -> None:
    """Train favor's device selector, in virtual time."""
    from covey.terminal_view import show_progress

    with show_progress(use_stderr=as_json):
        result = covey.train_selector(
            project_directory, data_dir, episodes=episodes, rounds=rounds, overrides=overrides
        )
    reached_count = sum(episode.reached for episode in result.episodes)
    text = (
        f"Wrote {result.file}; {reached_count} of {episodes} episodes reached {result.target:.1%}. Set [method] name = "
        '"favor" to use it, and see with `covey compare` whether it beats fedavg at the same fraction.'
    )
    print_result(result.model_dump(mode="json"), text, as_json)
