"""Stores a file in two copies, so that it survives the corruption of either."""

import contextlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import TypeVar

from fleet_protocol.filesystem import write_atomically

_T = TypeVar("_T")


class RedundantFile:
    def __init__(self, path: Path, copy_name: str | None = None, *, is_secret: bool = False) -> None:
        """The second copy is in the same directory. `copy_name` defaults to the name of `path` plus `.copy`."""
        self.paths = (path, path.with_name(copy_name or f"{path.name}.copy"))
        self._is_secret = is_secret

    def exists(self) -> bool:
        """Return whether either copy exists, even if it is corrupt."""
        return any(path.exists() for path in self.paths)

    def read_valid_copies(
        self, parse: Callable[[bytes], _T], ignored_error: type[OSError] = FileNotFoundError
    ) -> dict[Path, _T]:
        """Return the parsed copies in the order of `paths`.

        A copy is omitted if reading it raises `ignored_error`, or if `parse` raises `ValueError`.
        """
        copies = {}
        for path in self.paths:
            with contextlib.suppress(ignored_error, ValueError):
                copies[path] = parse(path.read_bytes())
        return copies

    def write(self, content: bytes, skipped_paths: Container[Path] = ()) -> None:
        """Replace each copy that is not in `skipped_paths`, atomically and durably."""
        for path in self.paths:
            if path not in skipped_paths:
                write_atomically(path, content, is_secret=self._is_secret)
