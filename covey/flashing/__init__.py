"""Installs the agent on a board through its SD card, a disk image, or SSH."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from covey.installation import check_coordinator_installation

# Users import this package directly, which bypasses the check in `covey.__getattr__`.
check_coordinator_installation()

from covey.flashing.disk_image import IMAGE_SUFFIXES, flash_image
from covey.flashing.flash_request import FlashRequest, FlashResult
from covey.flashing.hosts import PartialFlashError, flash_hosts
from covey.flashing.options import FlashOptions
from covey.flashing.sd_card import flash_card
from covey.flashing.ssh import SshHost
from covey.flashing.wifi import Wifi
from fleet_protocol.errors import CoveyError

__all__ = ["FlashOptions", "FlashResult", "PartialFlashError", "Wifi", "flash"]

_TARGET_HINT = "Name a mounted boot partition, an .img or .img.xz file, or ssh://USER@HOST."


def flash(folder: str | Path, target: str | Path | Sequence[str], **options: Unpack[FlashOptions]) -> list[FlashResult]:
    """Enrol a board in the project at `folder`, install the agent on it, and return one result for each target.

    `target` is a mounted boot partition, a disk image, `ssh://user@host`, or a list of such hosts. `FlashOptions`
    declares the keywords, which mirror the flags of `covey flash`. An image without `name` or `hostname` defaults to
    `fleet=True`, so that each board that boots a copy enrols itself.
    """
    if unknown_keywords := options.keys() - FlashOptions.__optional_keys__:
        raise TypeError(f"flash() got an unexpected keyword argument {min(unknown_keywords)!r}")
    targets = [str(target)] if isinstance(target, str | Path) else list(map(str, target))
    hosts = [SshHost.from_url(url) for url in targets if url.startswith("ssh://")]
    path = None if hosts and len(hosts) == len(targets) else _parse_local_target(targets)
    output = options.get("output")
    if output and (path is None or path.is_dir()):
        raise CoveyError("-o applies only to an image, and this target is modified in place.", hint="Omit -o.")
    if path is None:
        return flash_hosts(list(dict.fromkeys(hosts)), Path(folder), options)
    if path.is_dir():
        return [flash_card(path, FlashRequest(Path(folder), options))]
    if options.get("fleet") is None:
        options["fleet"] = not (options.get("name") or options.get("hostname"))
    return [flash_image(path, Path(output) if output else None, FlashRequest(Path(folder), options))]


def _parse_local_target(targets: list[str]) -> Path:
    """Return the boot directory or disk image named by the only element of `targets`."""
    if len(targets) != 1:
        raise CoveyError(f"Got {len(targets)} targets; expected one, or several SSH hosts.", hint=_TARGET_HINT)
    path = Path(targets[0]).expanduser()
    if path.is_block_device() or path.is_char_device():
        raise CoveyError(
            f"{path} is a device file, and Covey never writes or formats a disk.",
            hint="Write the system with Raspberry Pi Imager, reinsert the card, and name the directory where its boot "
            "partition is mounted.",
        )
    if not targets[0] or not path.exists():
        raise CoveyError(f"The target {targets[0]!r} does not exist.", hint=_TARGET_HINT)
    if not path.is_dir() and not path.name.lower().endswith(IMAGE_SUFFIXES):
        raise CoveyError(
            f"The target {path} has an unknown file type.", hint=f"{_TARGET_HINT} For a list of hosts, use --hosts."
        )
    return path
