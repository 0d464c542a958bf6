"""Atomic, durable file writes, and a directory lock that is released when its process exits."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fleet_protocol.errors import CoveyError


def write_atomically(
    path: Path, content: bytes | memoryview, *, is_secret: bool = False, mode: int | None = None
) -> None:
    """Replace `path` atomically and durably. With `is_secret`, the file is never readable by other users."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        write_and_fsync(temporary_path, content, is_secret=is_secret)
        if mode is not None:
            temporary_path.chmod(mode)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    fsync_directory(path.parent)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. The caller must hold the lock on `directory`."""
    for temporary_path in directory.glob(".*.tmp"):
        # A temporary file that remains on a read-only file system is harmless.
        with suppress(OSError):
            temporary_path.unlink()


def write_and_fsync(path: Path, *buffers: bytes | memoryview, is_secret: bool = False) -> None:
    """Write a new file, not atomically. Its directory entry is durable only after `fsync_directory`."""
    mode = 0o600 if is_secret else 0o666
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.writelines(buffers)
        file.flush()
        os.fsync(file.fileno())


def fsync_directory(directory: Path) -> None:
    with _open_directory(directory) as descriptor:
        os.fsync(descriptor)


@contextmanager
def acquire_directory_lock(directory: Path, error_message: str, timeout_s: float = 1.0) -> Iterator[None]:
    """Lock `directory` exclusively, or raise `CoveyError(error_message)` after `timeout_s`.

    The timeout allows for a lock holder that is exiting, or that is only calling `is_directory_locked`.
    """
    with _open_directory(directory) as descriptor:
        deadline = time.monotonic() + timeout_s
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                raise CoveyError(error_message)
            time.sleep(0.02)
        yield


def is_directory_locked(directory: Path) -> bool:
    with _open_directory(directory) as descriptor:
        return not _try_lock(descriptor, fcntl.LOCK_SH)


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
