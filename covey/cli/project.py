"""Defines the commands that create and inspect a project."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import covey
from covey.cli.options import (
    PATH_TYPE,
    json_option,
    overrides_option,
    print_result,
    print_written_file,
    project_directory_argument,
    run_option,
)

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


@click.command()
@project_directory_argument
@click.option(
    "--from",
    "task",
    metavar="TASK",
    help="A built-in task: anomalies, digits, fashion-mnist, image-folders, sensors, spoken-digits or table.  "
    "[default: digits]",
)
@click.option("--download", is_flag=True, help="Fetch the task's data from the internet if this machine lacks it.")
@click.option(
    "--from-data",
    "sample",
    type=PATH_TYPE,
    help="Fit a project to this sample instead: a CSV or TSV file, arrays, images by class, or a directory of them.",
)
@click.option("--label", metavar="COLUMN", help="The sample's column to predict.  [default: guessed]")
@click.option("--no-label", "unlabelled", is_flag=True, help="Learn what is normal in the sample, to detect anomalies.")
@click.option("--window", type=click.IntRange(1), help="Rows of a log in a sample; 1 for a table.  [default: guessed]")
@overrides_option
@json_option
def init(project_directory: Path, task: str | None, sample: Path | None, as_json: bool, **options: Any) -> None:
    """Create a project from a built-in task, or for your own data."""
    from covey.project_init import DEFAULT_TASK, suggest_next_commands
    from covey.terminal_view import show_progress

    with show_progress(use_stderr=as_json):
        covey.init(project_directory, task, sample=sample, **options)
    commands = suggest_next_commands(project_directory, sample)
    key, origin = ("sample", str(sample)) if sample else ("task", task or DEFAULT_TASK)
    text = f"Created {project_directory} from the {key} {origin}. Read its covey.toml and model.py, and then try:"
    print_result(
        {"folder": str(project_directory), key: origin, "next": commands}, "\n  ".join([text, *commands]), as_json
    )


@click.command()
@project_directory_argument
@click.option("--data", type=PATH_TYPE, help="One device's file or directory.  [default: data.train]")
@overrides_option
@json_option
def check(project_directory: Path, data: Path | None, overrides: SettingOverrides, as_json: bool) -> None:
    """Test the model and data locally, and estimate their cost."""
    from covey.terminal_view import show_progress

    with show_progress(use_stderr=as_json):
        findings = covey.check(project_directory, data, overrides=overrides)
    print_result(findings.model_dump(mode="json"), findings.to_text(), as_json)


@click.command()
@project_directory_argument
@run_option
@overrides_option
@json_option
def status(project_directory: Path, run_number: int | None, overrides: SettingOverrides, as_json: bool) -> None:
    """Show the run and its fleet."""
    summary = covey.status(project_directory, run=run_number, overrides=overrides)
    if as_json:
        click.echo(summary.model_dump_json(indent=2))
    else:
        from covey.terminal_view import print_status

        print_status(summary)


@click.command()
@json_option
def methods(as_json: bool) -> None:
    """List the methods and their options."""
    descriptions = covey.methods()
    paragraphs = [
        f"{click.style(method.name, bold=True)}\n  {method.summary}\n  "
        + ", ".join(f"{option} = {json.dumps(default)}" for option, default in method.options.items())
        for method in descriptions
    ]
    print_result([dataclasses.asdict(method) for method in descriptions], "\n\n".join(paragraphs), as_json)


@click.command()
@project_directory_argument
@click.option(
    "-o", "--output", default="model.onnx", show_default=True, type=PATH_TYPE, help="An .onnx or .safetensors."
)
@run_option
@overrides_option
@json_option
def export(
    project_directory: Path, output: Path, run_number: int | None, overrides: SettingOverrides, as_json: bool
) -> None:
    """Write the served model to a file."""
    from covey.stored_runs import write_served_model

    label = write_served_model(project_directory, output, run_number, overrides)
    print_written_file(output, label, as_json)
