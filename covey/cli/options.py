"""Defines the arguments, options and output helpers that commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides
    from coordinator.state.summary import RunLabel, RunSummary


def _parse_overrides(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> SettingOverrides:
    if not texts:
        return {}
    from coordinator.project import parse_override

    return dict(map(parse_override, texts))


PATH_TYPE = click.Path(path_type=Path)
project_directory_argument = click.argument("project_directory", metavar="DIR", type=PATH_TYPE)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output.")
run_option = click.option(
    "--run",
    "run_number",
    type=click.IntRange(1),
    help="A run's number.  [default: the real fleet's latest, or else the latest]",
)
overrides_option = click.option(
    "--set",
    "overrides",
    metavar="SECTION.KEY=VALUE",
    multiple=True,
    callback=_parse_overrides,
    help="Override a setting of covey.toml; with no value, remove it.",
)


data_dir_option = click.option(
    "--data-dir", type=PATH_TYPE, help="One device for each file or subdirectory.  [default: split data.train]"
)


def describe_run(summary: RunSummary) -> str:
    """Return the run's number and kind, such as `run 3 (fleet)`."""
    return f"run {summary.run} ({summary.kind})"


def print_written_file(path: Path, label: RunLabel, as_json: bool) -> None:
    """Print that `path` was written, and from which run."""
    document = {"file": str(path), "run": label.number, "kind": label.kind}
    print_result(document, f"Wrote {path} from run {label.number} ({label.kind}).", as_json)


def print_result(document: object, text: str, as_json: bool) -> None:
    click.echo(json.dumps(document, indent=2) if as_json else text)
