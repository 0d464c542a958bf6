"""Defines the options that `covey-agent run` and `covey-agent doctor` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from edge_agent.config.options import DEFAULT_MIN_SAMPLES
from edge_agent.config.training_hours import TrainingHours

_Command = TypeVar("_Command", bound=Callable[..., None])

COMMAND_SETTINGS: dict[str, Any] = {
    "context_settings": {"auto_envvar_prefix": "COVEY"},
    "epilog": "Each option can also be set in the environment, as COVEY_BUNDLE, COVEY_MAX_MEMORY_MB and so on.",
}


class _AbsolutePath(click.Path):
    """Makes paths absolute, because the working directory changes while a torch model is built."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return Path(value).absolute()


ABSOLUTE_PATH = _AbsolutePath()


def _parse_hours(_context: click.Context, _option: click.Parameter, text: str | None) -> TrainingHours | None:
    try:
        return None if text is None else TrainingHours.from_string(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_DEVICE_OPTIONS = [
    click.argument("bundle", envvar="COVEY_BUNDLE", type=ABSOLUTE_PATH),
    click.option("--data", required=True, type=ABSOLUTE_PATH, help="A data file, or a directory of them."),
    click.option("--code", type=ABSOLUTE_PATH, help="The directory of the project's reader, if it names one."),
    click.option("--state", type=ABSOLUTE_PATH, help="The state directory.  [default: BUNDLE.state]"),
    click.option("--broker", metavar="URL", help="Connect to this URL instead of the bundle's addresses."),
    click.option(
        "--threads", default=1, show_default=True, type=click.IntRange(1, 256), help="Number of training threads."
    ),
    click.option("--max-memory-mb", type=click.IntRange(1), help="Decline a job that would exceed this memory limit."),
    click.option(
        "--min-samples",
        default=DEFAULT_MIN_SAMPLES,
        show_default=True,
        type=click.IntRange(1),
        help="Send no update or score that comes from fewer samples, since it could reveal them.",
    ),
    click.option(
        "--hours", metavar="HH:MM-HH:MM", callback=_parse_hours, help="Train only in these hours of local time."
    ),
    click.option(
        "--max-temperature", default=80.0, show_default=True, help="Stop a job at this CPU temperature, in C."
    ),
    click.option("--gpu/--no-gpu", default=True, show_default=True, help="Train on a CUDA GPU, if one works."),
    click.option(
        "--torch-model", type=ABSOLUTE_PATH, help="Train in torch, from this copy of the project's model file."
    ),
    click.option("--sysfs", default="/sys", type=ABSOLUTE_PATH, help="Mount point of sysfs, for the board's sensors."),
]


def add_device_options(command: _Command) -> _Command:
    for option in reversed(_DEVICE_OPTIONS):
        command = option(command)
    return command
