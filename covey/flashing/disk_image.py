"""Flashes a copy of a disk image. mtools edits the boot partition inside the file, so root access is not needed."""

import io
import logging
import lzma
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from covey.flashing.first_boot import INSTALLER_DIRECTORY
from covey.flashing.flash_request import FlashRequest, FlashResult
from covey.flashing.sd_card import CardFlasher
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import fsync_directory

logger = logging.getLogger("covey")

IMAGE_SUFFIXES = (".img", ".img.xz")

_SECTOR_BYTES = 512
_BLOCK_BYTES = 1 << 20
_FAT_PARTITION_TYPES = {0x01, 0x04, 0x06, 0x0B, 0x0C, 0x0E}
_DOWNLOAD_HINT = "Download the image again."


def flash_image(source_path: Path, output_path: Path | None, request: FlashRequest) -> FlashResult:
    """Write a flashed copy of `source_path` to `output_path`, which defaults to `IMAGE-NAME.img`."""
    if not shutil.which("mcopy"):
        raise CoveyError("Editing an image needs mtools.", hint="Run `apt install mtools` or `brew install mtools`.")
    if output_path and not output_path.name.lower().endswith(IMAGE_SUFFIXES):
        raise CoveyError(f"-o is {output_path.name}; expected a name that ends in .img or .img.xz.")
    output_directory = output_path.parent if output_path else Path()
    if not output_directory.is_dir():
        raise CoveyError(f"The directory {output_directory} does not exist.", hint="Create it, or change -o.")
    # The temporary directory is private, and is beside the output so that the final step can be a rename.
    with (
        tempfile.TemporaryDirectory(prefix=".covey-", dir=None if request.dry_run else output_directory) as directory,
        _open_image(source_path) as reader,
    ):
        copy_path = Path(directory).resolve() / "copy.img"
        partition, disk_bytes = _copy_boot_partition(reader, copy_path, source_path)
        boot_directory = copy_path.with_name("boot")
        boot_directory.mkdir()
        partition.run_mtools("mcopy", "-s", "-n", "::/", "boot")
        if (boot_directory / INSTALLER_DIRECTORY).exists():
            raise CoveyError(
                f"{source_path} is already flashed, and a copy would retain its keys and passwords in free blocks.",
                hint="Flash the original image.",
            )
        flasher = CardFlasher(boot_directory, str(source_path), request)
        stem = source_path.name[: source_path.name.lower().rindex(".img")]
        output_path = output_path or Path(f"{stem}-{flasher.identity.name}.img")
        if os.path.lexists(output_path):
            raise CoveyError(f"{output_path} already exists.", hint="Name a new file with -o.")
        result = flasher.build_result(output_path)
        if request.dry_run:
            return result
        logger.info("copying %s", source_path)
        if _append_sparse(reader, copy_path) < disk_bytes:
            raise CoveyError(f"{source_path} is truncated within its last partition.", hint=_DOWNLOAD_HINT)
        with flasher.flash_with_rollback(partition.get_free_bytes()):
            edited_paths = [f"boot/{name}" for name in (INSTALLER_DIRECTORY, *flasher.edited_files)]
            partition.run_mtools("mcopy", "-s", "-o", "-Q", *edited_paths, "::/")
            _commit_image(copy_path, output_path)
    return result


@dataclass(frozen=True)
class _FatPartition:
    image_path: Path
    offset_bytes: int
    source_path: Path
    """The original image, which error messages name."""

    def run_mtools(self, program: str, *arguments: str) -> str:
        """Run `program` on this partition from the image's directory, and return its standard output."""
        result = subprocess.run(
            [program, "-i", f"{self.image_path.name}@@{self.offset_bytes}", *arguments],
            cwd=self.image_path.parent,
            env=os.environ | {"MTOOLS_SKIP_CHECK": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            # Without a controlling terminal, mtools fails instead of prompting.
            start_new_session=True,
        )
        if result.returncode:
            raise CoveyError(
                f"mtools failed on the boot partition of {self.source_path} ({result.stderr.strip()[-200:]}).",
                hint="Check the free disk space and the image's checksum.",
            )
        return result.stdout

    def get_free_bytes(self) -> int:
        match = re.search(r"([\d ]+) bytes free", self.run_mtools("mdir", "::/"))
        return int(match[1].replace(" ", "")) if match else 0


@contextmanager
def _open_image(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with lzma.open(path) if path.suffix.lower() == ".xz" else path.open("rb") as reader:
            yield reader
    except (lzma.LZMAError, EOFError) as error:
        raise CoveyError(f"{path} is a truncated or corrupt .xz file ({error}).", hint=_DOWNLOAD_HINT) from None


def _copy_boot_partition(reader: io.BufferedIOBase, copy_path: Path, source_path: Path) -> tuple[_FatPartition, int]:
    """Copy the image up to the end of its boot partition, and return that partition and the disk size in bytes.

    The remainder is copied later, so that an unsupported image is rejected within seconds.
    """
    mbr = reader.read(_SECTOR_BYTES)
    # Each partition entry is unpacked as (type, first sector, sector count).
    entries = list(struct.iter_unpack("<4xB3xII", mbr[446:510])) if mbr[510:] == b"\x55\xaa" else []
    if not entries or entries[0][0] not in _FAT_PARTITION_TYPES or not entries[0][1]:
        raise CoveyError(
            f"{source_path} is an unknown image: unlike Raspberry Pi OS, it does not begin with a FAT boot partition.",
            hint="For a Jetson or another system, boot it and install with `covey flash DIR ssh://USER@HOST`.",
        )
    end_offsets = [(first_sector + sector_count) * _SECTOR_BYTES for _, first_sector, sector_count in entries]
    copy_path.touch(0o600)
    copy_path.write_bytes(mbr)
    if _append_sparse(reader, copy_path, end_offsets[0]) < end_offsets[0]:
        raise CoveyError(f"{source_path} is truncated within its boot partition.", hint=_DOWNLOAD_HINT)
    return _FatPartition(copy_path, entries[0][1] * _SECTOR_BYTES, source_path), max(end_offsets)


def _append_sparse(reader: io.BufferedIOBase, path: Path, end_offset: int | None = None) -> int:
    """Append `reader` to `path`, up to `end_offset` if given, and return the new file size in bytes.

    Blocks of zeros, of which an image has gigabytes, become holes.
    """
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        while block := reader.read(_BLOCK_BYTES if end_offset is None else min(_BLOCK_BYTES, end_offset - file.tell())):
            if block == bytes(len(block)):
                file.seek(len(block), os.SEEK_CUR)
            else:
                file.write(block)
        return file.truncate()


def _commit_image(copy_path: Path, output_path: Path) -> None:
    """Durably move `copy_path` to `output_path`, compressing it first if `output_path` ends in `.xz`."""
    if output_path.suffix.lower() == ".xz":
        logger.info("compressing %s", output_path)
        compressed_path = copy_path.with_suffix(".xz")
        compressed_path.touch(0o600)
        with copy_path.open("rb") as reader, lzma.open(compressed_path, "wb", preset=1) as writer:
            shutil.copyfileobj(reader, writer, _BLOCK_BYTES)
        copy_path = compressed_path
    with copy_path.open("rb") as file:
        os.fsync(file.fileno())
    copy_path.rename(output_path)
    fsync_directory(output_path.parent)
