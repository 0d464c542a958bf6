"""Defines the commands that train in virtual time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

import covey
from covey.cli.options import PATH_TYPE, data_dir_option, json_option, overrides_option, project_directory_argument
from covey.cli.training import run_with_progress
from fleet_protocol.errors import CoveyError

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides


@click.command()
@project_directory_argument
@data_dir_option
@overrides_option
@json_option
def simulate(project_directory: Path, data_dir: Path | None, overrides: SettingOverrides, as_json: bool) -> None:
    """Train in virtual time, in one process."""
    run_with_progress(
        lambda watch: covey.simulate(project_directory, data_dir, overrides=overrides, watch=watch), as_json
    )


@click.command()
@project_directory_argument
@click.option("--methods", required=True, metavar="A,B", help="Each may have settings: fedbuff:buffer_size=5.")
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1, 1000), help="How many for each method.")
@click.option("--mark", type=click.FloatRange(0, 1, min_open=True), help="Target accuracy.  [default: stop.accuracy]")
@click.option("-o", "--output", type=PATH_TYPE, help="The directory for tables and plots.  [default: DIR/comparison]")
@click.option("--jobs", type=click.IntRange(1), help="Parallel trials.  [default: one for each core]")
@click.option("--dask", metavar="ADDRESS", help="Send the trials to this Dask scheduler.")
@data_dir_option
@overrides_option
@json_option
def compare(
    project_directory: Path,
    methods: str,
    seeds: int,
    mark: float | None,
    output: Path | None,
    jobs: int | None,
    dask: str | None,
    data_dir: Path | None,
    overrides: SettingOverrides,
    as_json: bool,
) -> None:
    """Simulate methods and seeds, and tabulate and plot them."""
    from covey.simulation.report import build_table_note, build_table_rows
    from covey.terminal_view import print_table, show_progress

    names = [name.strip() for name in methods.split(",") if name.strip()]
    with show_progress(use_stderr=as_json), _use_dask_cluster(dask) if dask else contextlib.nullcontext():
        comparison = covey.compare(
            project_directory,
            names,
            seeds=seeds,
            data_dir=data_dir,
            mark=mark,
            output=output,
            jobs=jobs or -1,
            overrides=overrides,
        )
    if as_json:
        click.echo(comparison.model_dump_json(indent=2))
    else:
        print_table(build_table_rows(comparison))
        if note := build_table_note(comparison):
            click.echo(note)
        click.echo(f"Wrote {', '.join(file.name for file in comparison.files)} to {comparison.files[0].parent}.")


@contextlib.contextmanager
def _use_dask_cluster(address: str) -> Iterator[None]:
    import joblib

    try:
        from distributed import Client

        client = Client(address, timeout=10)
    except ImportError:
        raise CoveyError(
            "--dask needs Dask.", hint='Install it with `pip install ".[dask]"` in a clone of Covey.'
        ) from None
    except (OSError, ValueError) as error:
        raise CoveyError(f"Cannot reach a Dask scheduler at {address} ({error}).", hint="Check the address.") from None
    with client, joblib.parallel_config(backend="dask"):
        yield
