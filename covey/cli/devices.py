"""Defines the commands that enrol, revoke and upgrade devices."""

import dataclasses
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

import covey
from covey.cli.options import PATH_TYPE, json_option, overrides_option, print_result, project_directory_argument

if TYPE_CHECKING:
    from coordinator.project import SettingOverrides

_PENDING_STATUSES = ("waiting", "offered", "fetching", "trying")
_STATUS_DESCRIPTIONS = {
    "waiting": "queued",
    "offered": "fetching",
    "trying": "on trial",
    "not allowed": "upgrades not allowed",
    "newer": "set up or upgraded since this was signed",
}


@click.command()
@project_directory_argument
@click.argument("name", required=False)
@click.option("-o", "--output", type=PATH_TYPE, help="The bundle to write.  [default: NAME.bundle]")
@click.option("--replace", is_flag=True, help="Enrol the name again, which invalidates its old bundle.")
@click.option("--fleet", is_flag=True, help="Write one bundle for many boards, which join as NAME-xxxxxx.")
@click.option(
    "--keyholder", is_flag=True, help="Write the key holder's bundle, for [privacy] masking. It takes no NAME."
)
@click.option("--uses", type=click.IntRange(1), help="With --fleet, how many boards may join.  [default: 50]")
@click.option("--days", type=float, help="With --fleet, for how many days they may join.  [default: 30]")
@click.option("--allow-upgrades", is_flag=True, help="Let `covey upgrade` replace the device's agent.")
@overrides_option
@json_option
def enroll(
    project_directory: Path,
    name: str | None,
    output: Path | None,
    replace: bool,
    fleet: bool,
    keyholder: bool,
    allow_upgrades: bool,
    overrides: SettingOverrides,
    as_json: bool,
    **limits: int | None,
) -> None:
    """Write a device's credentials as one bundle file."""
    token_limits = {option: value for option, value in limits.items() if value is not None}
    if (fleet and replace) or (token_limits and not fleet):
        raise click.UsageError("--uses and --days require --fleet, and --replace cannot be combined with it.")
    if keyholder:
        if name or fleet or allow_upgrades:
            raise click.UsageError("--keyholder cannot be combined with NAME, --fleet or --allow-upgrades.")
        bundle_path = covey.enroll_keyholder(project_directory, output, replace=replace, overrides=overrides)
        hint = f"Give it to the key holder's operator, for `covey keyholder run {shlex.quote(bundle_path.name)}`."
        print_result({"keyholder": True, "file": str(bundle_path)}, f"Wrote {bundle_path}. {hint}", as_json)
        return
    if name is None:
        raise click.UsageError("Missing argument 'NAME'.")
    if fleet:
        bundle_path = covey.enroll_fleet(
            project_directory, name, output, allow_upgrades=allow_upgrades, overrides=overrides, **token_limits
        )
    else:
        bundle_path = covey.enroll(
            project_directory, name, output, replace=replace, allow_upgrades=allow_upgrades, overrides=overrides
        )
    destination = "each board" if fleet else "the device"
    hint = f"Keep it secret, and on {destination} run `covey-agent run {shlex.quote(bundle_path.name)} --data PATH`."
    print_result(
        {"fleet" if fleet else "device": name, "file": str(bundle_path)}, f"Wrote {bundle_path}. {hint}", as_json
    )


@click.command()
@project_directory_argument
@click.argument("name")
@click.option("--token", is_flag=True, help="Revoke the token of the fleet NAME. Enrolled boards stay enrolled.")
@click.option("--keep-token", is_flag=True, help="Keep the token that this device enrolled with valid.")
@overrides_option
@json_option
def revoke(
    project_directory: Path, name: str, token: bool, keep_token: bool, overrides: SettingOverrides, as_json: bool
) -> None:
    """Revoke a device's access, immediately and permanently."""
    revoked = covey.revoke(project_directory, name, token=token, keep_token=keep_token, overrides=overrides)
    lines = [f"Revoked {device}." for device in revoked.devices]
    if revoked.tokens:
        lines.append(f"No more boards can join as {revoked.tokens[0]}-xxxxxx. Those that have joined are not affected.")
    if not revoked.broker_follows:
        lines.append(
            "The coordinator refuses it now. To block it at your broker too, apply `covey broker-config` again."
        )
    print_result(dataclasses.asdict(revoked), " ".join(lines), as_json)


@click.command("broker-config")
@project_directory_argument
@click.option("-o", "--output", type=PATH_TYPE, help="Write Mosquitto's files to this directory.")
@overrides_option
@json_option
def broker_config(project_directory: Path, output: Path | None, overrides: SettingOverrides, as_json: bool) -> None:
    """Print the configuration for your own broker."""
    config = covey.broker_config(project_directory, output, overrides=overrides)
    print_result(config.model_dump(mode="json"), config.to_text(), as_json)


@click.command()
@project_directory_argument
@click.argument("wheel", required=False, type=PATH_TYPE)
@click.option("--key", type=PATH_TYPE, help="The release key.  [default: WHEEL.release, or the key in ~/.config/covey]")
@click.option("--first", default=2, show_default=True, type=click.IntRange(1), help="How many devices try it first.")
@click.option("--wait-seconds", default=900.0, show_default=True, help="How long to monitor the rollout.")
@click.option("--cancel", is_flag=True, help="Offer the last upgrade to no more devices.")
@overrides_option
@json_option
def upgrade(
    project_directory: Path,
    wheel: Path | None,
    key: Path | None,
    first: int,
    wait_seconds: float,
    cancel: bool,
    overrides: SettingOverrides,
    as_json: bool,
) -> None:
    """Send the fleet an agent wheel.

    By default, WHEEL is built from this installation.
    """
    from covey.terminal_view import show_progress

    if cancel:
        covey.cancel_upgrade(project_directory, overrides=overrides)
        print_result(
            {"cancelled": True},
            "The upgrade will be offered to no more devices. Those that installed it keep it.",
            as_json,
        )
        return
    with show_progress(use_stderr=True):
        report = covey.upgrade(
            project_directory, wheel, key=key, first=first, wait_seconds=wait_seconds, overrides=overrides
        )
    names_by_outcome: dict[str, list[str]] = {}
    for name, device in report.devices.items():
        outcome = (
            f"rolled back ({device.reason})"
            if device.reason
            else _STATUS_DESCRIPTIONS.get(device.standing, device.standing)
        )
        names_by_outcome.setdefault(outcome, []).append(name)
    names_by_outcome["no response"] = report.unheard
    lines = [f"  {outcome}: {', '.join(names)}" for outcome, names in names_by_outcome.items() if names]
    if report.has_failed:
        lines.append("The rollout has stopped. Fix the wheel, and run this command again.")
    elif report.unheard or any(device.standing in _PENDING_STATUSES for device in report.devices.values()):
        lines.append("`covey run` continues the rollout to the remaining devices.")
    print_result(report.model_dump(), "\n".join([f"Agent {report.version}", *lines]), as_json)
    sys.exit(report.has_failed)


@click.command()
@click.argument("wheel", type=PATH_TYPE)
@click.option("--key", required=True, type=PATH_TYPE, help="The project's release key.")
@json_option
def sign(wheel: Path, key: Path, as_json: bool) -> None:
    """Sign an agent wheel, on a machine other than the coordinator."""
    output = covey.sign(wheel, key)
    print_result({"file": str(output)}, f"Wrote {output}. Keep it beside the wheel, for `covey upgrade`.", as_json)
