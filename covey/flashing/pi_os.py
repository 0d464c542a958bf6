"""Recognises the boot partition of a supported Raspberry Pi OS, and identifies unsupported systems."""

import gzip
import re
import zlib
from pathlib import Path

from covey.flashing.platforms import BoardPlatform
from fleet_protocol.errors import CoveyError

SSH_INSTALL_HINT = "Boot the board, and install with `covey flash DIR ssh://USER@HOST`."

_PYTHON_VERSIONS = ("3.11", "3.13")
"""The versions in Bookworm and Trixie. A boot partition does not state its release, so a card gets wheels for both."""
_GLIBC_VERSION = "2.36"
_BOOKWORM_RELEASE_DATE = "2023-10-10"
_KERNELS_32_BIT = ("kernel.img", "kernel7.img", "kernel7l.img")
_KERNELS_64_BIT = ("kernel8.img", "kernel_2712.img")
_IMAGER_HINT = "Write Raspberry Pi OS (64-bit), Bookworm or later, with Raspberry Pi Imager."


def get_platforms(python_version: str | None) -> list[BoardPlatform]:
    versions = [python_version] if python_version else _PYTHON_VERSIONS
    return [BoardPlatform("aarch64", version, _GLIBC_VERSION) for version in versions]


def check_boot_partition(boot_directory: Path, target_label: str) -> None:
    """Raise `CoveyError`, naming `target_label`, unless the system is 64-bit Raspberry Pi OS Bookworm or later."""
    issue = read_text_or_empty(boot_directory / "issue.txt")
    if not (boot_directory / "cmdline.txt").is_file() or not re.search("Raspberry Pi|pi-gen", issue):
        raise _build_unsupported_system_error(boot_directory, target_label)
    has_64_bit_kernel = any((boot_directory / name).exists() for name in _KERNELS_64_BIT)
    # The 32-bit system also includes a 64-bit kernel, so only its 32-bit kernels distinguish it.
    if not has_64_bit_kernel or any((boot_directory / name).exists() for name in _KERNELS_32_BIT):
        raise CoveyError(
            f"{target_label} contains a 32-bit Raspberry Pi OS, for which onnxruntime has no build.", hint=_IMAGER_HINT
        )
    build_date = re.search(r"\d{4}-\d\d-\d\d", issue)
    if (build_date and build_date[0] < _BOOKWORM_RELEASE_DATE) or _has_bullseye_kernel(boot_directory):
        raise CoveyError(
            f"{target_label} contains Raspberry Pi OS Bullseye or older, whose Python is too old.", hint=_IMAGER_HINT
        )


def read_text_or_empty(path: Path) -> str:
    """Return the text of `path`, or "" if it is missing. Invalid UTF-8 round-trips through `surrogateescape`."""
    return path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""


def _has_bullseye_kernel(boot_directory: Path) -> bool:
    """Detect Bullseye images built after Bookworm's release. They have no initramfs, and Linux 6.1.21 or older."""
    if (boot_directory / "initramfs8").exists():
        return False
    try:
        kernel = gzip.decompress((boot_directory / "kernel8.img").read_bytes())
    except OSError, EOFError, zlib.error:
        return False
    return re.search(rb"Linux version (5\.|6\.1\.21-)", kernel) is not None


def _build_unsupported_system_error(boot_directory: Path, target_label: str) -> CoveyError:
    limitation = "and only Raspberry Pi OS can be configured from its card."
    if (boot_directory / "vmlinuz").exists() or (boot_directory / "current" / "vmlinuz").exists():
        return CoveyError(f"{target_label} appears to contain Ubuntu, {limitation}", hint=SSH_INSTALL_HINT)
    if (boot_directory / "dietpi.txt").exists():
        return CoveyError(f"{target_label} contains DietPi, {limitation}", hint=SSH_INSTALL_HINT)
    for candidate in (boot_directory / "bootfs", boot_directory.parent / "bootfs"):
        if (candidate / "cmdline.txt").is_file() and not candidate.samefile(boot_directory):
            return CoveyError(f"{target_label} is not a boot partition.", hint=f"Name {candidate} instead.")
    return CoveyError(
        f"{target_label} is an unknown system: it lacks the cmdline.txt and issue.txt of Raspberry Pi OS.",
        hint=f"{_IMAGER_HINT} For a Jetson or another system: {SSH_INSTALL_HINT}",
    )
