"""The command line of `scripts/benchmark`: one subcommand for each suite, and `render`."""

import datetime
import logging
import os
import shlex
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from scripts.benchmarks import machine
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.paths import CACHE_DIRECTORY, PAGE_FILE, RESULTS_DIRECTORY
from scripts.benchmarks.registry import SUITES
from scripts.benchmarks.results import Measurement, SuiteResult, merge_measurements
from scripts.benchmarks.tables import format_number, render_page, render_result

logger = logging.getLogger("benchmark")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
def main() -> None:
    """Run one suite, print its tables and write them as JSON. docs/benchmarks.md describes each suite."""


@main.command("render")
def update_page() -> None:
    """Regenerate the tables of docs/benchmarks.md from docs/benchmarks/*.json."""
    PAGE_FILE.write_text(render_page(PAGE_FILE.read_text(), RESULTS_DIRECTORY))


def run_suite(
    name: str, output: Path | None, keep: Path | None, seeds: int = 0, case: tuple[str, ...] = (), **options: object
) -> None:
    """Run the suite `name`. The rows measured before a failure or an interrupt are still printed and written."""
    suite = SUITES[name]
    if suite.function_path.startswith("simulated."):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logger.setLevel(logging.INFO)
    # SIGTERM then unwinds the stack as Ctrl-C does, which stops child processes and frees directories on tmpfs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    output = output or RESULTS_DIRECTORY / f"{name}.json"
    # The system's temporary directory may be on tmpfs, where fsync costs nothing.
    parent_directory = (keep or CACHE_DIRECTORY).resolve()
    for directory in (parent_directory, output.parent):
        directory.mkdir(parents=True, exist_ok=True)
    work_directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=parent_directory))
    context = SuiteContext(work_directory, range(suite.first_seed, suite.first_seed + seeds), case, bool(keep))
    result = SuiteResult(
        suite=name,
        command=shlex.join(["scripts/benchmark", *sys.argv[1:]]),
        date=datetime.date.today().isoformat(),
        commit=machine.describe_commit(),
        machine=machine.describe_machine(work_directory),
        versions=machine.get_library_versions(),
        seeds=list(context.seeds),
        case_patterns=list(case),
    )
    result.rows = merge_measurements(_collect_measurements(name, context, options))
    result.versions |= context.versions
    result.failures = context.failures
    if result.rows:
        click.echo(render_result(result))
        output.write_text(result.model_dump_json(indent=1, exclude_defaults=True) + "\n")
    if result.failures:
        raise click.ClickException(f"{'; '.join(result.failures)}\nThe logs are in {work_directory}.")
    if not keep:
        shutil.rmtree(work_directory)


def _collect_measurements(name: str, context: SuiteContext, options: dict[str, object]) -> list[Measurement]:
    suite = SUITES[name]
    measurements = []
    try:
        for measurement in suite.load_function()(context, **suite.arguments, **options):
            measurements.append(measurement)
            values = "; ".join(f"{column}: {format_number(value)}" for column, value in measurement.values.items())
            logger.info("%s | %s", measurement.label, values)
    except (Exception, KeyboardInterrupt) as error:
        logger.exception("Suite %s stopped early", name)
        context.failures.append(repr(error))
    return measurements


def _build_command(name: str) -> click.Command:
    suite = SUITES[name]
    options = list(suite.options)
    if suite.seed_count:
        description = f"The number of seeds, counted from {suite.first_seed}.  [default: {suite.seed_count}]"
        options.append(click.Option(["--seeds"], default=suite.seed_count, type=click.IntRange(1), help=description))
    if suite.has_cases:
        description = "Run only the cases that match this glob; may be repeated. A wrong one lists the cases."
        options.append(click.Option(["--case"], multiple=True, help=description))
    file_type = click.Path(dir_okay=False, path_type=Path)
    directory_type = click.Path(file_okay=False, path_type=Path)
    options.append(click.Option(["--output"], type=file_type, help=f"[default: docs/benchmarks/{name}.json]"))
    options.append(click.Option(["--keep"], type=directory_type, help="Work here, and keep the logs and runs."))
    return click.Command(name, callback=partial(run_suite, name), params=options, help=suite.summary)


if __name__ == "__main__":
    for suite_name in SUITES:
        main.add_command(_build_command(suite_name))
    main(prog_name="scripts/benchmark")
