"""The `covey keyholder` commands. They are separate from the others, which need the coordinator's dependencies."""

import json
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fleet_protocol.errors import CoveyError

if TYPE_CHECKING:
    from covey.keyholder.service import Keyholder

_PATH_TYPE = click.Path(path_type=Path)
_bundle_argument = click.argument("bundle", type=_PATH_TYPE)
_state_option = click.option(
    "--state", type=_PATH_TYPE, help="The directory for its private key.  [default: BUNDLE.state]"
)


@contextmanager
def _open_keyholder(bundle: Path, state: Path | None) -> Iterator["Keyholder"]:
    from covey.keyholder.service import Keyholder

    try:
        yield Keyholder(bundle, state)
    except CoveyError as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"Cannot use {error.filename}: {error.strerror}. Pass another --state.") from None


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def keyholder() -> None:
    """Hold the keys to a masked run, on another party's host.

    BUNDLE comes from `covey enroll DIR --keyholder`.
    """


@keyholder.command()
@_bundle_argument
@_state_option
@click.option("--minimum", type=int, help="The minimum device count in a sum; it is saved.  [default: 3]")
@click.option("--broker", metavar="URL", help="Connect to this URL instead of the bundle's addresses.")
def run(bundle: Path, state: Path | None, minimum: int | None, broker: str | None) -> None:
    """Unmask sums for the project's runs, until stopped."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level="INFO")
    with _open_keyholder(bundle, state) as service:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: service.stop())
        service.run(minimum=minimum, broker=broker)


@keyholder.command()
@_bundle_argument
@_state_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output.")
def show(bundle: Path, state: Path | None, as_json: bool) -> None:
    """Print the public key for devices to pin, and the approved devices."""
    with _open_keyholder(bundle, state) as service:
        policy = service.terms()
    lines = [
        f"--keyholder {policy.key}",
        f"Sums of {policy.minimum} or more, of {len(policy.approved)} approved devices.",
    ]
    lines += [f"  {device} {fingerprint}" for device, fingerprint in policy.approved.items()]
    click.echo(json.dumps(policy.model_dump(), indent=2) if as_json else "\n".join(lines))


@keyholder.command()
@_bundle_argument
@click.argument("arguments", metavar="NAME FINGERPRINT...", nargs=-1, required=True)
@_state_option
def approve(bundle: Path, arguments: tuple[str, ...], state: Path | None) -> None:
    """Allow devices to contribute to sums. Get their fingerprints from their owners, never from the coordinator."""
    if len(arguments) % 2:
        raise click.UsageError("Give each device's name, and then its fingerprint.")
    with _open_keyholder(bundle, state) as service:
        service.approve(dict(zip(arguments[::2], arguments[1::2], strict=True)))
    click.echo(f"Approved {', '.join(arguments[::2])}.")


@keyholder.command()
@_bundle_argument
@click.argument("name")
@_state_option
def withdraw(bundle: Path, name: str, state: Path | None) -> None:
    """Withdraw a device's approval to contribute to sums."""
    with _open_keyholder(bundle, state) as service:
        service.withdraw(name)
    click.echo(f"Withdrew {name}.")
