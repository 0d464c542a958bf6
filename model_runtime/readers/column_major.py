"""Copies a Fortran-order `.npy` into row-major order. Otherwise each value of a batch would need a system call."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from model_runtime.data import Array, DataError
from model_runtime.readers.file_array import read_into
from model_runtime.readers.files import abbreviate_file_name

CHUNK_BYTES = 8 << 20
_DISK_TEMPORARY_DIRECTORY = "/var/tmp"
"""Unlike `/tmp`, this directory is not a tmpfs, whose files occupy memory."""


def read_row_chunks(
    path: Path, descriptor: int, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Array]:
    """Yield the column-major array at byte `offset` as C-order chunks of about `CHUNK_BYTES`."""
    row_count = shape[0]
    column_count = math.prod(shape[1:])
    chunk_row_count = max(1, CHUNK_BYTES // (column_count * dtype.itemsize))
    for start in range(0, row_count, chunk_row_count):
        column_bytes = min(chunk_row_count, row_count - start) * dtype.itemsize
        content = memoryview(bytearray(column_count * column_bytes))
        for column in range(column_count):
            buffer = content[column * column_bytes : (column + 1) * column_bytes]
            read_into(descriptor, buffer, offset + (column * row_count + start) * dtype.itemsize, path)
        yield np.ascontiguousarray(np.frombuffer(content, dtype).reshape((-1, *shape[1:]), order="F"))


class TemporaryCopy:
    """An unlinked file that holds `chunks`, which come from `path`, until this object is collected."""

    def __init__(self, path: Path, chunks: Iterator[Array]) -> None:
        use_default = "TMPDIR" in os.environ or not os.access(_DISK_TEMPORARY_DIRECTORY, os.W_OK)
        try:
            with tempfile.TemporaryFile(dir=None if use_default else _DISK_TEMPORARY_DIRECTORY) as file:
                file.writelines(chunk.data for chunk in chunks)
                file.flush()
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise DataError(
                f"{path} is in Fortran order, and cannot be copied into row order: {error.strerror}.",
                f"{abbreviate_file_name(path)} cannot be copied into row order",
                hint="Save it with numpy.save(file, numpy.ascontiguousarray(array)), or set TMPDIR to a directory "
                "with free space.",
            ) from None
        weakref.finalize(self, os.close, self._descriptor)

    def open_descriptor(self) -> AbstractContextManager[int]:
        return nullcontext(self._descriptor)
