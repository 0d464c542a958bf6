"""Defines the `covey-agent` command, which imports no numerical library until a child process has tested it."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_agent.cli_options import ABSOLUTE_PATH, COMMAND_SETTINGS, add_device_options
from edge_agent.config.options import DEFAULT_WRITE_BUDGET_MB, SERVED_DIRECTORY_NAME, AgentOptions
from edge_agent.health import HEALTH_FILE_ENV_VAR
from edge_agent.system.memory import use_single_malloc_arena
from edge_agent.system.startup import verify_runtime
from edge_agent.system.systemd import notify_systemd
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.errors import CoveyError
from fleet_protocol.lazy_imports import configure_fast_startup

if TYPE_CHECKING:
    from edge_agent.service import Agent

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="covey")
def main() -> None:
    """Train a Covey project's model on this device's data, and make predictions with it."""
    # The agent multiplies no matrices in NumPy, and each idle BLAS thread costs memory and start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    configure_fast_startup()


@main.command(**COMMAND_SETTINGS)
@add_device_options
@click.option("--stay", is_flag=True, help="Wait indefinitely for the broker and data, and join every later run.")
@click.option("--quiet", is_flag=True, help="Log only warnings and errors, not each job.")
@click.option(
    "--share", multiple=True, type=click.Choice(DISCLOSURE_NAMES), help="Allow this disclosure. May be repeated."
)
@click.option(
    "--require",
    multiple=True,
    type=click.Choice(["masking", "noise"]),
    help="Decline jobs without this protection. May be repeated.",
)
@click.option(
    "--keyholder", metavar="KEY", help="Mask only for this key holder.  [default: the first that a job names]"
)
@click.option("--epsilon", type=float, help="With --require noise: this device's privacy budget, over all runs.")
@click.option("--delta", type=float, help="With --require noise: the delta of that budget.")
@click.option(
    "--served", type=ABSOLUTE_PATH, help="Directory of the model for other programs.  [default: STATE/served]"
)
@click.option(
    "--max-weights", type=click.IntRange(1), help="Train and send only the last layers, up to this many weights."
)
@click.option(
    "--write-budget-mb",
    default=DEFAULT_WRITE_BUDGET_MB,
    show_default=True,
    type=click.FloatRange(0),
    help="Limit on checkpoint writes, per hour.",
)
@click.option(
    "--step-seconds", default=0.0, type=click.FloatRange(0), help="Emulate a board whose step takes this long."
)
@click.option(
    "--health-file",
    envvar=HEALTH_FILE_ENV_VAR,
    type=ABSOLUTE_PATH,
    help="Touch this file regularly while connected, for a health check. Put it in memory, such as in /dev/shm.",
)
@click.pass_obj
def run(
    agent_factory: "Callable[..., Agent] | None",
    /,
    bundle: Path,
    data: Path,
    state: Path | None,
    quiet: bool,
    health_file: Path | None,
    **option_values: Any,
) -> None:
    """Join the fleet that BUNDLE belongs to, and train until its run is over."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level="WARNING" if quiet else "INFO")
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, lambda *_: sys.exit(0))
    notify_systemd("READY=1")
    use_single_malloc_arena()
    try:
        state = _get_state_directory(bundle, state)
        if option_values["stay"] and any(state.glob("releases.*")):
            from edge_agent.provisioning.upgrade_manager import exec_latest_release

            exec_latest_release(bundle, state)
        options = verify_runtime(AgentOptions(**option_values))
        from edge_agent.service import Agent
        from fleet_protocol.bundle import read_bundle

        # A program that embeds this command may pass `main` a replacement for `Agent` as the context object.
        agent = (agent_factory or Agent)(read_bundle(bundle), data, state, options)
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, lambda *_: agent.stop())
        agent.run(health_file)
    except CoveyError as error:
        raise click.ClickException(str(error)) from None


@main.command(**COMMAND_SETTINGS)
@add_device_options
@click.option("--json", "as_json", is_flag=True, envvar="COVEY_JSON", help="Print one JSON document.")
def doctor(bundle: Path, data: Path, state: Path | None, as_json: bool, **option_values: Any) -> None:
    """Check that this device can join and train, and suggest fixes. A running agent is not affected."""
    from edge_agent.doctor.checks import run_diagnostics

    report = run_diagnostics(bundle, data, _get_state_directory(bundle, state), AgentOptions(**option_values))
    click.echo(report.to_json() if as_json else report.to_text())
    sys.exit(0 if report.is_healthy else 1)


@main.command(**COMMAND_SETTINGS)
@click.argument("bundle", envvar="COVEY_BUNDLE", type=ABSOLUTE_PATH, required=False)
@click.option(
    "--data",
    required=True,
    type=ABSOLUTE_PATH,
    help="A file or directory in the format of the device's data. Labels are ignored.",
)
@click.option("--code", type=ABSOLUTE_PATH, help="The directory of the project's reader, if it names one.")
@click.option("--state", type=ABSOLUTE_PATH, help="The agent's state directory.  [default: BUNDLE.state]")
@click.option("--served", type=ABSOLUTE_PATH, help="The agent's served model directory.  [default: STATE/served]")
@click.option("--threads", default=1, show_default=True, type=click.IntRange(1, 256))
@click.option("--json", "as_json", is_flag=True, envvar="COVEY_JSON", help="Print one JSON document instead of CSV.")
def predict(
    bundle: Path | None,
    data: Path,
    code: Path | None,
    state: Path | None,
    served: Path | None,
    threads: int,
    as_json: bool,
) -> None:
    """Print a prediction for each sample from the newest served model on this device. This works offline."""
    from edge_agent.inference.output_formats import write_csv, write_json
    from edge_agent.inference.predictor import Predictor

    state = _get_state_directory(bundle, state) if bundle else state
    served = served or (state and state / SERVED_DIRECTORY_NAME)
    try:
        predictions = Predictor(served, threads=threads).predict_file(data, code=code)
        (write_json if as_json else write_csv)(predictions, sys.stdout)
    except CoveyError as error:
        raise click.ClickException(str(error)) from None
    for skip_reason, count in predictions.skipped.items():
        click.echo(f"{skip_reason}: {count}", err=True)


def _get_state_directory(bundle: Path, state_option: Path | None) -> Path:
    return state_option or Path(f"{bundle}.state")
