"""Writes the installer to a Raspberry Pi's boot partition, which is either mounted or extracted from an image."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covey.flashing import pi_os
from covey.flashing.first_boot import INSTALLER_DIRECTORY, plan_first_boot
from covey.flashing.flash_request import FlashRequest, FlashResult
from covey.flashing.installer_payload import (
    BOARD_FILES_DIRECTORY,
    BUNDLE_PATH,
    InstallerFiles,
    InstallerPayload,
    compute_total_bytes,
)
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import fsync_directory, write_and_fsync, write_atomically

logger = logging.getLogger("covey")

_RESERVED_BYTES = 4_000_000
"""The space reserved for FAT's rounding to whole clusters, the bundle, and the first boot's log."""


class CardFlasher:
    """Plans and applies the changes to one boot partition."""

    def __init__(self, boot_directory: Path, target_label: str, request: FlashRequest) -> None:
        """Validate `boot_directory` and choose the board's identity, without modifying anything."""
        pi_os.check_boot_partition(boot_directory, target_label)
        self._boot_directory = boot_directory
        self._installer_directory = boot_directory / INSTALLER_DIRECTORY
        self._target_label = target_label
        self._request = request
        self._first_boot = plan_first_boot(boot_directory, target_label, request.os_config.hostname)
        self._os_files = request.os_config.build_files(self._first_boot.wifi_country)
        self._payload = InstallerPayload(
            request.service_config, pi_os.get_platforms(request.python_version), request.service_config.extras
        )
        if self._installer_directory.exists() and not (self._installer_directory / "install.sh").is_file():
            raise CoveyError(
                f"{target_label} contains `{INSTALLER_DIRECTORY}`, which `covey flash` did not write.",
                hint="Move or rename it.",
            )
        host_name = request.os_config.hostname or self._first_boot.host_name
        existing_bundle_text = pi_os.read_text_or_empty(self._installer_directory / BUNDLE_PATH)
        self.identity = request.enroller.choose_identity(host_name, existing_bundle_text)
        self.edited_files = list(self._first_boot.edits)

    def build_result(self, image_path: Path | None = None) -> FlashResult:
        """Describe the planned changes. Call this before `flash_with_rollback`, because it inspects the card."""
        first_boot_changes = [*self._request.os_config.describe_changes(), *self._payload.describe_changes()]
        was_flashed = self._installer_directory.exists()
        changes = [
            *self._request.project_changes,
            *self._request.enroller.describe_changes(self.identity),
            *([f"write {image_path} with mode 0600, as a copy of {self._target_label}"] if image_path else []),
            *(["delete the files of the previous flash from the boot partition"] if was_flashed else []),
            f"write the installer, the wheels and the bundle to {INSTALLER_DIRECTORY}/ on the boot partition",
            *(f"in {name}, {edit.description}" for name, edit in self._first_boot.edits.items()),
            *(f"at first boot, {change}" for change in first_boot_changes),
            f"at first boot, move the secrets off the boot partition, remove {INSTALLER_DIRECTORY}/ and keep covey.log",
        ]
        return FlashResult(
            self._target_label, self.identity.name, self.identity.is_fleet, self._first_boot.kind, changes, image_path
        )

    @contextmanager
    def flash_with_rollback(self, free_bytes: int) -> Iterator[None]:
        """Flash the card. If this or the block raises, restore the card and revoke any new bundle."""
        staging_directory = self._installer_directory.with_suffix(".new")
        with tempfile.TemporaryDirectory(prefix="covey-") as temporary_directory, contextlib.ExitStack() as rollback:
            files = self._payload.build_files(Path(temporary_directory)) | self._os_files
            files |= {name: BOARD_FILES_DIRECTORY / name for name in ("first-boot.sh", "covey-first-boot.service")}
            total_bytes = compute_total_bytes(files)
            if total_bytes + _RESERVED_BYTES > free_bytes:
                raise CoveyError(
                    f"The boot partition of {self._target_label} has {free_bytes / 1e6:.0f} MB free, and the "
                    f"installer needs {(total_bytes + _RESERVED_BYTES) / 1e6:.0f} MB.",
                    hint="Select one Python with --python, or omit --copy and --extra and add them over SSH later.",
                )
            logger.info("writing %.0f MB to the boot partition", total_bytes / 1e6)
            _erase_installer(staging_directory)
            rollback.callback(_erase_installer, staging_directory)
            _write_files(files, staging_directory)
            self._request.set_broker_network_address()
            bundle = rollback.enter_context(self._request.enroller.enrol_with_rollback(self.identity))
            _write_files({BUNDLE_PATH: bundle}, staging_directory)
            rollback.enter_context(_replace_installer_with_rollback(staging_directory, self._installer_directory))
            for name, edit in self._first_boot.edits.items():
                content = edit.new_content.encode(errors="surrogateescape")
                rollback.enter_context(_write_file_with_rollback(self._boot_directory / name, content))
            yield


def flash_card(boot_directory: Path, request: FlashRequest) -> FlashResult:
    flasher = CardFlasher(boot_directory, str(boot_directory), request)
    result = flasher.build_result()
    if not os.access(boot_directory, os.W_OK):
        raise CoveyError(
            f"{boot_directory} is not writable.", hint="Check the card's lock switch, and mount it as your own user."
        )
    if not request.dry_run:
        with flasher.flash_with_rollback(shutil.disk_usage(boot_directory).free):
            fsync_directory(boot_directory)
    return result


def _write_files(files: InstallerFiles, directory: Path) -> None:
    for name, source in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = source if isinstance(source, bytes) else source.read_bytes()
        write_and_fsync(path, content, is_secret=name.startswith("secrets/"))
        fsync_directory(path.parent)


def _erase_installer(directory: Path) -> None:
    """Delete `directory`. Its secrets are overwritten first, because a deleted file can be recovered."""
    for path in directory.glob("secrets/*"):
        with contextlib.suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
            file.write(bytes(path.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
    shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _replace_installer_with_rollback(staging_directory: Path, installer_directory: Path) -> Iterator[None]:
    backup_directory = installer_directory.with_suffix(".old")
    _erase_installer(backup_directory)
    if installer_directory.exists():
        installer_directory.rename(backup_directory)
    try:
        staging_directory.rename(installer_directory)
        yield
    except BaseException:
        _erase_installer(installer_directory)
        if backup_directory.exists():
            backup_directory.rename(installer_directory)
        raise
    _erase_installer(backup_directory)
    fsync_directory(installer_directory.parent)


@contextmanager
def _write_file_with_rollback(path: Path, new_content: bytes) -> Iterator[None]:
    original_content = path.read_bytes() if path.exists() else None
    mode = path.stat().st_mode if path.exists() else 0o755

    def write_content(content: bytes) -> None:
        write_atomically(path, content)
        # FAT has no file modes, so chmod may fail.
        with contextlib.suppress(OSError):
            path.chmod(mode)

    write_content(new_content)
    try:
        yield
    except BaseException:
        if original_content is None:
            path.unlink()
        else:
            write_content(original_content)
        raise
