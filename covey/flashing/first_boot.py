"""Plans the edits that run the installer at the next boot, preserving the settings of Raspberry Pi Imager."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from covey.flashing.os_config import HOST_NAME_PATTERN
from covey.flashing.pi_os import SSH_INSTALL_HINT, read_text_or_empty
from fleet_protocol.errors import CoveyError

INSTALLER_DIRECTORY = "covey"

_SCRIPT_PATH = f"/boot/firmware/{INSTALLER_DIRECTORY}/first-boot.sh"
_FIRSTRUN_LINE = f"sh {_SCRIPT_PATH} || true\n"
_DEFAULT_FIRSTRUN = "#!/bin/sh\nrm -f /boot/firmware/firstrun.sh\nexit 0\n"
_FIRSTRUN_KERNEL_PARAMETERS = (
    "systemd.run=/boot/firmware/firstrun.sh systemd.run_success_action=reboot systemd.unit=kernel-command-line.target"
)
# This is a bootcmd because runcmd waits for the user name prompt, which never returns on a headless board.
_BOOT_COMMAND = ["sh", "-c", f"test ! -e {_SCRIPT_PATH} || sh {_SCRIPT_PATH} --later"]


class BootFileEdit(NamedTuple):
    new_content: str
    description: str
    """A summary to show instead of a diff, because the file may contain passwords."""


@dataclass(frozen=True)
class FirstBootPlan:
    kind: Literal["firstrun.sh", "cloud-init"]
    edits: dict[str, BootFileEdit]
    """The edits by file name, in an order that leaves the card bootable after each one."""
    host_name: str | None
    """The host name that Raspberry Pi Imager set."""
    wifi_country: str | None


def plan_first_boot(boot_directory: Path, target_label: str, hostname: str | None) -> FirstBootPlan:
    """Return the edits for `boot_directory`. `target_label` names it in errors, and `hostname` is a new host name."""
    cmdline = read_text_or_empty(boot_directory / "cmdline.txt")
    if len(cmdline.strip().splitlines()) != 1:
        raise CoveyError(
            f"cmdline.txt on {target_label} is not one line, so the board may not boot.", hint="Write the card again."
        )
    parameters = cmdline.split()
    run_scripts = [parameter.partition("=")[2] for parameter in parameters if parameter.startswith("systemd.run=")]
    if not set(run_scripts) <= {"/boot/firstrun.sh", "/boot/firmware/firstrun.sh"}:
        raise CoveyError(
            f"{target_label} has an unknown first-boot mechanism: cmdline.txt runs {run_scripts[0]}.",
            hint=SSH_INSTALL_HINT,
        )
    country_match = re.search(r"\bcfg80211\.ieee80211_regdom=([A-Z]{2})\b", cmdline)
    country = country_match[1] if country_match else None
    has_cloud_init = (boot_directory / "user-data").is_file() and (boot_directory / "meta-data").is_file()
    user_data = read_text_or_empty(boot_directory / "user-data")
    config = _parse_cloud_config(user_data, target_label) if has_cloud_init else {}
    imager_host_name = str(config.get("hostname") or "")
    # The first boot removes `resize`. After that, cloud-init rereads user-data only if no instance ID is pinned.
    is_user_data_cached = "resize" not in parameters and re.search(r"\bds=nocloud\S*;(i|instance-id)=", cmdline)
    if has_cloud_init and not run_scripts and not is_user_data_cached:
        description = f"add a bootcmd that runs {_SCRIPT_PATH}"
        if hostname:
            description += f", and set hostname to {hostname}"
        edits = {"user-data": BootFileEdit(_add_boot_command(user_data, config, hostname), description)}
        return FirstBootPlan("cloud-init", edits, _parse_host_name(imager_host_name), country)

    script = read_text_or_empty(boot_directory / "firstrun.sh") or _DEFAULT_FIRSTRUN
    if match := re.search(r"^\s*\S*imager_custom set_hostname (.*)$|^\s*echo (\S+) ?>/etc/hostname$", script, re.M):
        imager_host_name = (match[1] or match[2]).strip("'\" ")
    edits = {"firstrun.sh": BootFileEdit(_insert_firstrun_line(script), f"run {_SCRIPT_PATH}")}
    if hostname and "hostname" in config:
        edits["user-data"] = BootFileEdit(
            _update_cloud_config(user_data, config, {"hostname": hostname}), f"set hostname to {hostname}"
        )
    if not run_scripts:
        edits["cmdline.txt"] = BootFileEdit(
            f"{cmdline.strip()} {_FIRSTRUN_KERNEL_PARAMETERS}\n", f"add {_FIRSTRUN_KERNEL_PARAMETERS}"
        )
    return FirstBootPlan("firstrun.sh", edits, _parse_host_name(imager_host_name), country)


def _parse_host_name(host_name: str) -> str | None:
    """Return `host_name` if it is valid, and otherwise None."""
    return host_name if HOST_NAME_PATTERN.fullmatch(host_name) else None


def _insert_firstrun_line(script: str) -> str:
    """Insert the installer call before the line where `script` deletes itself. Raspberry Pi OS truncates it there."""
    if _FIRSTRUN_LINE in script:
        return script
    if match := re.search(r"^rm .*firstrun\.sh\b|^exit\b.*\s*\Z", script, re.M):
        return script[: match.start()] + _FIRSTRUN_LINE + script[match.start() :]
    return script.rstrip("\n") + "\n" + _FIRSTRUN_LINE


def _parse_cloud_config(user_data: str, target_label: str) -> dict[str, Any]:
    hint = "Correct the file, or boot the board and install with `covey flash DIR ssh://USER@HOST`."
    if user_data.strip() and not user_data.lstrip().startswith("#cloud-config"):
        raise CoveyError(f"user-data on {target_label} does not begin with #cloud-config.", hint=hint)
    try:
        config = yaml.safe_load(user_data)
    except yaml.YAMLError as error:
        # The parser's message is omitted because it quotes the line, which may contain a password.
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        raise CoveyError(f"user-data on {target_label} is not valid YAML{location}.", hint=hint) from None
    if config is not None and not (isinstance(config, dict) and isinstance(config.get("bootcmd") or [], list)):
        raise CoveyError(f"user-data on {target_label} is not a mapping in which bootcmd is a list.", hint=hint)
    return config or {}


def _add_boot_command(user_data: str, config: dict[str, Any], hostname: str | None) -> str:
    other_commands = [command for command in config.get("bootcmd") or [] if command != _BOOT_COMMAND]
    # Without `hostname` here, cloud-init would restore its previous host name in /etc/hosts at every boot.
    updates = {"bootcmd": [*other_commands, _BOOT_COMMAND]} | ({"hostname": hostname} if hostname else {})
    return _update_cloud_config(user_data if user_data.strip() else "#cloud-config\n", config, updates)


def _update_cloud_config(user_data: str, config: dict[str, Any], updates: dict[str, Any]) -> str:
    """Return `user_data`, whose parsed form is `config`, with `updates` applied.

    Where possible, only the lines of the updated keys change, so that comments are preserved.
    """
    for key, value in updates.items():
        if config.get(key) != value:
            user_data = re.sub(rf"^{key}:.*\n(?:[ -].*\n)*", "", user_data.rstrip("\n") + "\n", flags=re.M)
            user_data += f"{key}: {json.dumps(value, default=str)}\n"
    with contextlib.suppress(yaml.YAMLError):
        if yaml.safe_load(user_data) == config | updates:
            return user_data
    return "#cloud-config\n" + yaml.safe_dump(config | updates, sort_keys=False)
