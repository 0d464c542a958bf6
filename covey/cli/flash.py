"""Defines `covey flash`, which installs the agent on a board."""

import dataclasses
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from covey.cli.options import PATH_TYPE, json_option, overrides_option, print_result, project_directory_argument
from fleet_protocol.errors import CoveyError

if TYPE_CHECKING:
    from covey.flashing import FlashResult

_WIFI_PASSWORD_VARIABLE = "COVEY_WIFI_PASSWORD"
_SUDO_PASSWORD_VARIABLE = "COVEY_SUDO_PASSWORD"


@click.command()
@project_directory_argument
@click.argument("targets", metavar="TARGET...", nargs=-1)
@click.option("--name", help="The device name, or a fleet's prefix.  [default: the host name, or an unused name]")
@click.option("--replace", is_flag=True, help="Reuse an enrolled name, and revoke its previous bundle.")
@click.option(
    "--fleet/--no-fleet",
    default=None,
    help="Install a token with which many boards enrol themselves.  [default: for an image with no name]",
)
@click.option("--uses", default=50, show_default=True, type=click.IntRange(1, 10_000), help="The token's board limit.")
@click.option("--days", default=30, show_default=True, type=click.IntRange(1, 3650), help="The token's lifetime.")
@click.option("--allow-upgrades", is_flag=True, help="Let `covey upgrade` replace the agent.")
@click.option("--data", metavar="PATH", help="The data path on the board.  [default: as copied, or /srv/covey]")
@click.option("--copy", multiple=True, type=PATH_TYPE, help="Copy a file or directory to /srv/covey. Repeatable.")
@click.option("--extra", "extras", multiple=True, help="A Covey extra, a pip requirement or a wheel. Repeatable.")
@click.option("--torch-model", type=PATH_TYPE, help="Copy this model file, and train it with torch.")
@click.option("--threads", type=int, help="The number of training threads.")
@click.option("--max-memory-mb", type=int, help="Decline a job that would exceed this memory limit.")
@click.option("--max-weights", type=int, help="Train and send only the last layers, up to this many weights.")
@click.option("--min-samples", type=int, help="Send no update or score computed from fewer samples.")
@click.option("--hours", metavar="HH:MM-HH:MM", help="Train only in these hours of the board's local time.")
@click.option("--share", multiple=True, help="Allow a disclosure, such as class-scores; `nothing` clears all.")
@click.option("--require", multiple=True, help="Reject jobs without `masking` or `noise`; `nothing` clears both.")
@click.option("--keyholder", metavar="KEY", help="Mask updates only for the key holder with this public key.")
@click.option("--epsilon", type=float, help="With --require noise: the board's epsilon budget over all runs.")
@click.option("--delta", type=float, help="With --require noise: the delta of that budget.")
@click.option("--python", metavar="3.N", help="The board's Python version.  [default: 3.11 and 3.13; a host's python3]")
@click.option("--hostname", help="For a card or image: the board's host name.")
@click.option(
    "--wifi",
    metavar="NETWORK",
    help=f"For a card or image: the network to join. The password is read from {_WIFI_PASSWORD_VARIABLE} or a prompt.",
)
@click.option("--wifi-country", metavar="XX", help="A country code, such as GB.  [default: Raspberry Pi Imager's]")
@click.option("--ssh-key", type=PATH_TYPE, help="For a card or image: enable SSH for this public key.")
@click.option("-o", "--output", type=PATH_TYPE, help="The path of the new image.  [default: IMAGE-NAME.img]")
@click.option("--hosts", type=PATH_TYPE, help="A file with one USER@HOST on each line.")
@click.option("--ssh-option", "ssh_options", multiple=True, metavar="KEY=VALUE", help="An option for ssh -o.")
@click.option("--dry-run", is_flag=True, help="List the changes without applying them.")
@overrides_option
@json_option
def flash(
    project_directory: Path,
    targets: tuple[str, ...],
    hosts: Path | None,
    wifi: str | None,
    wifi_country: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Enrol a board and install the agent on it.

    TARGET is the mounted boot partition of a Raspberry Pi's card, an .img or .img.xz file, or any number of
    ssh://USER@HOST. No disk is ever formatted.
    """
    from covey import flashing
    from covey.flashing.hosts import read_hosts
    from covey.terminal_view import show_progress

    if wifi_country and wifi is None:
        raise CoveyError("--wifi-country requires --wifi.", hint="Add --wifi NETWORK.")
    get_source = click.get_current_context().get_parameter_source
    if any(get_source(name) is not ParameterSource.DEFAULT for name in ("uses", "days")):
        if options["fleet"] is False:
            raise CoveyError("--uses and --days apply only to a fleet's token.", hint="Omit them, or use --fleet.")
        options["fleet"] = True
    if wifi is not None:
        password = _read_secret(_WIFI_PASSWORD_VARIABLE, f"Password for {wifi} (none if it is open)")
        if password is None:
            raise CoveyError(
                "--wifi needs a password.",
                hint=f"Run this in a terminal, or set {_WIFI_PASSWORD_VARIABLE} (to '' for an open network).",
            )
        options["wifi"] = flashing.Wifi(wifi, password, wifi_country)
    try:
        with show_progress(use_stderr=True):
            results = flashing.flash(
                project_directory,
                [*targets, *(read_hosts(hosts) if hosts else ())],
                sudo_password=lambda host: _read_secret(_SUDO_PASSWORD_VARIABLE, f"Password for sudo on {host}"),
                **options,
            )
    except flashing.PartialFlashError as error:
        if error.flashed:
            _print_results(project_directory, error.flashed, error.failures, options, as_json)
        raise
    _print_results(project_directory, results, {}, options, as_json)


def _read_secret(variable: str, prompt: str) -> str | None:
    """Return the environment variable `variable`, or else prompt on the terminal. Return None if neither exists."""
    if variable in os.environ or not sys.stdin.isatty():
        return os.environ.get(variable)
    return str(click.prompt(prompt, default="", show_default=False, hide_input=True, err=True))


def _print_results(
    project_directory: Path,
    results: list[FlashResult],
    failures: dict[str, str],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    dry_run = options["dry_run"]
    lines = []
    for result in results:
        target = f"{result.target} ({result.method})"
        lines.append(f"Flashing {target} would:" if dry_run else f"Flashed {target}:")
        lines += [f"  - {change}" for change in result.changes]
    lines.append("Nothing was changed." if dry_run else _describe_next_steps(project_directory, results[0]))
    if options["keyholder"] and not dry_run:
        lines.append("The key holder must approve each board. `sudo covey-agent doctor` there shows its fingerprint.")
    targets = [dataclasses.asdict(result) | {"image": result.image and str(result.image)} for result in results]
    print_result({"dry_run": dry_run, "targets": targets, "failures": failures}, "\n".join(lines), as_json)


def _describe_next_steps(project_directory: Path, result: FlashResult) -> str:
    command = f"`covey run {shlex.quote(str(project_directory))}`"
    if result.image:
        cards = "each card" if result.is_fleet else "one card"
        return f"{result.image} contains secrets, so keep it private. Write it to {cards}, boot, and start {command}."
    if result.method == "ssh":
        return f"The agent is running, and joins when you start {command}."
    return f"Eject the card, boot the board, and start {command}. The first boot takes a few minutes."
