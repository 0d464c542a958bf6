"""Defines an array that stays in its file and is read with `pread`.

The file is never memory-mapped, because accessing a mapped page after another process truncated it raises SIGBUS.
"""

import errno
import os
from abc import abstractmethod
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from model_runtime.digests import Digests, compute_digests
from model_runtime.lazy_array import Array, LazyArray
from model_runtime.readers.files import create_data_changed_error

_DIGEST_CHUNK_BYTES = 1 << 20


class FileArray(LazyArray):
    """Rows that are stored contiguously from byte `offset`. `path` names the file in error messages."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype)
        self._path = path
        self._offset = offset
        self._row_bytes = self.nbytes // len(self)

    @abstractmethod
    def open_descriptor(self) -> AbstractContextManager[int]:
        """Yield the file's descriptor. On exit, raise `DataError` if the file has been modified."""

    def fetch_rows(self, row_indices: Array) -> Array:
        return self.read_rows(row_indices)

    def read_rows(self, row_indices: Array) -> Array:
        """Return the rows at `row_indices` without validating their values."""
        row_bytes = self._row_bytes
        with self.open_descriptor() as descriptor:
            if len(row_indices) > 1 and (np.diff(row_indices) == 1).all():
                content = bytearray(len(row_indices) * row_bytes)
                read_into(descriptor, content, self._offset + int(row_indices[0]) * row_bytes, self._path)
            else:
                offsets = (self._offset + row_indices * row_bytes).tolist()
                content = bytearray().join([os.pread(descriptor, row_bytes, offset) for offset in offsets])
        if len(content) != len(row_indices) * row_bytes:
            raise create_data_changed_error(self._path)
        return np.frombuffer(content, self.dtype).reshape(len(row_indices), *self.shape[1:])

    @cached_property
    def digests(self) -> Digests:
        """The digest of each row.

        Rows in a hole of a sparse file, as `open_memmap` creates, are zero and are not read.
        """
        zero_digest = compute_digests(np.zeros((1, *self.shape[1:]), self.dtype))[0]
        digests = np.full(len(self), zero_digest, np.uint32)
        chunk_row_count = max(1, _DIGEST_CHUNK_BYTES // self._row_bytes)
        stop = 0
        while (start := self._find_allocated_row(stop)) < len(self):
            stop = min(start + chunk_row_count, len(self))
            digests[start:stop] = compute_digests(self.read_rows(np.arange(start, stop)))
        return digests

    def _find_allocated_row(self, start: int) -> int:
        """Return the first row from `start` that is not wholly in a hole, or at least `len(self)` if there is none."""
        with self.open_descriptor() as descriptor:
            try:
                offset = os.lseek(descriptor, self._offset + start * self._row_bytes, os.SEEK_DATA)
            except OSError as error:
                return len(self) if error.errno == errno.ENXIO else start
        return (offset - self._offset) // self._row_bytes


def read_into(descriptor: int, buffer: bytearray | memoryview, offset: int, path: Path) -> None:
    """Fill `buffer` from `offset`. Raise `DataError` if the file at `path` ends first."""
    remaining = memoryview(buffer)
    while remaining:
        byte_count = os.preadv(descriptor, [remaining], offset)
        if not byte_count:
            raise create_data_changed_error(path)
        remaining = remaining[byte_count:]
        offset += byte_count
