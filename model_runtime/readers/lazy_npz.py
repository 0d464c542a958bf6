"""Reads an array from an uncompressed `.npz` one batch at a time."""

import math
import os
import struct
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from model_runtime.data import Array
from model_runtime.readers.file_array import FileArray
from model_runtime.readers.files import FileStat, create_data_changed_error, create_open_error

MIN_LAZY_ARRAY_BYTES = 2 << 20
"""A smaller array is loaded into memory, to avoid a system call for each sample."""
_VALIDATION_CHUNK_BYTES = 1 << 17
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A ZIP local file header. It ends with the lengths of the two fields that precede the member's content."""


def open_lazy_npz_array(
    path: Path, file: BinaryIO, archive: zipfile.ZipFile, name: str, validate_chunk: Callable[[Array, Array], None]
) -> Array | None:
    """Return the member `name` as a lazy array, or `None` unless it is large, uncompressed and row-major.

    `validate_chunk` is called with every chunk of rows and their indices.
    """
    entry = next((entry for entry in archive.infolist() if entry.filename == f"{name}.npy"), None)
    if entry is None or entry.compress_type != zipfile.ZIP_STORED or entry.file_size < MIN_LAZY_ARRAY_BYTES:
        return None
    file_stat = FileStat.from_file(file.fileno())
    with archive.open(entry) as member:
        if np.lib.format.read_magic(member) != (1, 0):
            return None
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
        header_bytes = member.tell()
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        is_supported = shape and min(shape) > 0 and dtype.kind in "biuf" and not is_fortran
        if not is_supported or header_bytes + shape[0] * row_bytes != entry.file_size:
            return None
        # Reading to the end also makes zipfile compare the checksum.
        chunk_row_count = max(1, _VALIDATION_CHUNK_BYTES // row_bytes)
        for first_row in range(0, shape[0], chunk_row_count):
            chunk = np.frombuffer(member.read(chunk_row_count * row_bytes), dtype).reshape(-1, *shape[1:])
            validate_chunk(chunk, np.arange(first_row, first_row + len(chunk)))
    field_lengths = _LOCAL_HEADER.unpack(os.pread(file.fileno(), _LOCAL_HEADER.size, entry.header_offset))
    offset = entry.header_offset + _LOCAL_HEADER.size + sum(field_lengths) + header_bytes
    return _NpzMemberArray(path, file, file_stat, offset, shape, dtype).as_array()


class _NpzMemberArray(FileArray):
    """Keeps the file open, so the array stays readable after a deletion or replacement, but not an overwrite."""

    def __init__(
        self, path: Path, file: BinaryIO, file_stat: FileStat, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        super().__init__(path, offset, shape, dtype)
        self._file_stat = file_stat
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    @contextmanager
    def open_descriptor(self) -> Iterator[int]:
        try:
            yield self._descriptor
            is_rewritten = FileStat.from_file(self._descriptor).is_modified_since(self._file_stat)
        except OSError as error:
            raise create_open_error(self._path, error) from None
        if is_rewritten:
            raise create_data_changed_error(self._path)
