"""Defines the commands that split a dataset and measure a split's skew."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

import covey
from covey.cli.options import (
    PATH_TYPE,
    data_dir_option,
    json_option,
    overrides_option,
    print_result,
    project_directory_argument,
)

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


@click.command()
@project_directory_argument
@click.option("-o", "--output", required=True, type=PATH_TYPE, metavar="PATH", help="A new or empty directory.")
@overrides_option
@json_option
def partition(project_directory: Path, output: Path, overrides: SettingOverrides, as_json: bool) -> None:
    """Split data.train into one file for each device."""
    files = covey.partition(project_directory, output, overrides=overrides)
    devices = [{"name": device.name, "file": str(device.file), "samples": device.samples} for device in files]
    noun = "files" if len(files) > 1 else "file"
    print_result(
        {"folder": str(output), "devices": devices},
        f"Wrote {sum(device.samples for device in files):,} samples to {len(files):,} device "
        f"{noun} in {output}. Use that split with `--data-dir {shlex.quote(str(output))}`.",
        as_json,
    )


@click.command()
@project_directory_argument
@data_dir_option
@click.option("-o", "--output", default="skew.png", show_default=True, type=PATH_TYPE, help="The image to write.")
@overrides_option
@json_option
def skew(
    project_directory: Path, data_dir: Path | None, output: Path, overrides: SettingOverrides, as_json: bool
) -> None:
    """Plot and measure the skew between the devices' data."""
    from covey.splits import skew_tables

    report = covey.skew(project_directory, data_dir, output=output, overrides=overrides)
    if as_json:
        click.echo(report.model_dump_json(indent=2))
    else:
        skew_tables.print_skew_report(report)
