"""Lists data files and detects changes to them. Paths are plain strings, because there may be very many."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from model_runtime.data import DataError, NoDataError
from model_runtime.layout import DataFormat

MAX_FILE_COUNT = 200_000
MIN_STABLE_AGE_S = 10
"""A file that has been unmodified for this long is considered complete."""
_MAX_DEPTH = 8
_PATTERNS_BY_FORMAT: dict[DataFormat, re.Pattern[str]] = {
    "arrays": re.compile(r"\.np[yz]$", re.IGNORECASE),
    # Log rotation creates log.csv.1, log.csv-20240131 and log.csv.2024-01-31.
    "table": re.compile(r"\.[ct]sv([.-][\d_-]+)?$", re.IGNORECASE),
    "images": re.compile(r"\.(jpe?g|png|bmp|gif|webp|tiff?|p[bgp]m)$", re.IGNORECASE),
}
_INPUTS_MARKER = re.compile(r"(?:^|(?<=[._-]))x(?=\.npy$)", re.IGNORECASE)
_TARGETS_MARKER = re.compile(r"(?:^|(?<=[._-]))y(?=\.npy$)", re.IGNORECASE)


class FileStat(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @classmethod
    def from_file(cls, file: str | int | Path) -> "FileStat":
        stat_result = os.stat(file)  # noqa: PTH116
        return cls(stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns, stat_result.st_ino)

    @property
    def is_recently_modified(self) -> bool:
        """Whether `mtime_ns` is within `MIN_STABLE_AGE_S` of now. A time far in the future comes from a wrong clock."""
        return abs(time.time() - self.mtime_ns / 1e9) < MIN_STABLE_AGE_S

    def is_modified_since(self, previous: "FileStat") -> bool:
        """Return whether the content has changed. Unlike `!=`, this ignores renaming and deletion."""
        return (self.size, self.mtime_ns) != (previous.size, previous.mtime_ns)


def detect_data_format(file: str | Path) -> DataFormat | None:
    suffix = str(file)[-32:]
    return next((data_format for data_format, pattern in _PATTERNS_BY_FORMAT.items() if pattern.search(suffix)), None)


def get_targets_path(inputs_path: Path) -> Path | None:
    """Return `y.npy` for `x.npy`, `NAME.y.npy` for `NAME.x.npy`, and `None` for any other name."""
    name, match_count = _INPUTS_MARKER.subn(lambda match: "y" if match[0] == "x" else "Y", inputs_path.name)
    if not match_count:
        return None
    # By convention, an upper-case X is paired with a lower-case y.
    lower_case_path = inputs_path.with_name(_TARGETS_MARKER.sub("y", name))
    return lower_case_path if lower_case_path.exists() else inputs_path.with_name(name)


def find_inputs_path(targets_path: Path) -> Path | None:
    """Return the existing inputs file that is paired with `targets_path`, or `None`."""
    names = (_TARGETS_MARKER.sub(letter, targets_path.name) for letter in "xX")
    candidates = (targets_path.with_name(name) for name in names if name != targets_path.name)
    return next((candidate for candidate in candidates if candidate.exists()), None)


def list_data_files(directory: Path) -> list[Path]:
    """Return the array, table and image files in `directory` and its immediate subdirectories."""
    files = list(_iterate_files(str(directory), 0, frozenset()))
    for subdirectory in directory.iterdir():
        with suppress(OSError):
            files += _iterate_files(str(subdirectory), 0, frozenset()) if is_visible(subdirectory.name) else ()
    return sorted(Path(file) for file in files if detect_data_format(file))


def is_visible(name: str) -> bool:
    # macOS leaves a hidden `._name` beside each file that it copies, and Excel a `~$name` beside an open one.
    return not name.startswith((".", "__", "~$")) and name not in ("lost+found", "Thumbs.db", "desktop.ini")


def list_files(path: Path) -> dict[str, FileStat]:
    """Return the `FileStat` of every visible file at or under `path`, in sorted order."""
    files: dict[str, FileStat] = {}
    try:
        if not path.is_dir():
            if path.exists() and not path.is_file():
                raise DataError(
                    f"{path} is a pipe or a device.", "its data is not a file", hint="Save its data to a file."
                )
            pair = [path, get_targets_path(path)]
            return {str(path): FileStat.from_file(path)} | {
                str(file): FileStat.from_file(file) for file in pair if file and file.exists()
            }
        for file in _iterate_files(str(path), _MAX_DEPTH, frozenset()):
            try:
                files[file] = FileStat.from_file(file)
            except FileNotFoundError:
                continue
            if len(files) > MAX_FILE_COUNT:
                raise DataError(
                    f"{path} contains over {MAX_FILE_COUNT:,} files.",
                    f"its data is over {MAX_FILE_COUNT:,} files",
                    hint="Delete old ones, or pack them into .npy files.",
                )
    except (FileNotFoundError, NotADirectoryError):
        raise NoDataError(
            f"The data file {path} does not exist.", "its data path does not exist", hint="Check the path."
        ) from None
    except OSError as error:
        raise create_open_error(Path(error.filename or path), error) from None
    return files


def create_open_error(path: Path, error: OSError) -> DataError:
    return DataError(
        f"{path} cannot be opened: {error.strerror}.",
        f"{abbreviate_file_name(path)} cannot be opened: {error.strerror}",
        hint="Check that it exists, and that this user may read it.",
    )


def create_empty_file_error(path: Path) -> NoDataError:
    return NoDataError(f"{path} is empty.", f"{abbreviate_file_name(path)} is empty")


class DataChangedError(DataError):
    """A file was modified while it was being read. Reading it again may succeed."""


def create_data_changed_error(path: Path) -> DataChangedError:
    return DataChangedError(
        f"{path} changed while it was in use.",
        f"{abbreviate_file_name(path)} changed while it was in use",
        hint="Try again once it is saved, or save new data under a new name.",
    )


def abbreviate_file_name(path: Path) -> str:
    """Return the name of `path` in at most 28 characters, to leave space for the cause in an error summary."""
    return path.name if len(path.name) <= 28 else f"{path.name[:10]}...{path.name[-15:]}"


def _iterate_files(directory: str, max_depth: int, ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
    """Yield the visible files down to `max_depth`.

    `ancestors` holds (device, inode) pairs, to stop at a symlink cycle.
    """
    stat_result = Path(directory).stat()
    identity = (stat_result.st_dev, stat_result.st_ino)
    if identity in ancestors:
        return
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if not is_visible(entry.name):
            continue
        if entry.is_file():
            yield entry.path
        elif max_depth and entry.is_dir():
            with suppress(FileNotFoundError):
                yield from _iterate_files(entry.path, max_depth - 1, ancestors | {identity})
