"""Reads arrays that need no conversion, from an `.npz` file or from `.npy` files, which stay on disk."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from model_runtime.data import Array, DataError, NoDataError
from model_runtime.file_index import compute_file_id
from model_runtime.holdout import HOLDOUT_KEYS_ARRAY_NAME
from model_runtime.lazy_array import LazyArray, iterate_chunks
from model_runtime.readers.column_major import CHUNK_BYTES, TemporaryCopy, read_row_chunks
from model_runtime.readers.file_array import FileArray
from model_runtime.readers.file_samples import FLOAT32_MAX, FileSamples
from model_runtime.readers.files import (
    FileStat,
    abbreviate_file_name,
    create_data_changed_error,
    create_open_error,
    get_targets_path,
)
from model_runtime.readers.lazy_npz import open_lazy_npz_array

# A corrupt archive may appear to be encrypted or of a later format, which zipfile reports as a RuntimeError.
CORRUPT_FILE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_NPZ_HINT = "Save it with numpy.savez(file, x=inputs, y=targets), both arrays of numbers."
_NPY_HINT = "Save the inputs as NAME.x.npy and the targets as NAME.y.npy, both arrays of numbers, with numpy.save."
MAX_NPZ_BYTES = 4 << 30


def read_arrays(path: Path, *, with_targets: bool, low_memory: bool = False) -> FileSamples:
    """Return the samples in `path`. With `low_memory`, a large, uncompressed `x` in an `.npz` is read lazily."""
    if path.suffix.lower() != ".npy":
        arrays = _read_npz(path, ["x", "y"] if with_targets else ["x"], low_memory=low_memory)
        file_samples = create_validated_file_samples(path, arrays["x"], arrays.get("y"), _NPZ_HINT)
        keys = arrays.get(HOLDOUT_KEYS_ARRAY_NAME)
        if keys is not None and (keys.dtype.kind != "f" or keys.shape != (len(arrays["x"]), 2)):
            raise DataError(
                f"{HOLDOUT_KEYS_ARRAY_NAME} in {path} has type {keys.dtype} and shape {keys.shape}; expected two "
                "floats for each row of x.",
                f"{abbreviate_file_name(path)}: {HOLDOUT_KEYS_ARRAY_NAME} does not match x",
                hint="Keep the rows of that array that belong to x, or run `covey partition` again.",
            )
        return replace(file_samples, holdout_keys=keys)
    x = _open_npy(path, "x")
    targets_path = get_targets_path(path)
    if not with_targets:
        return create_validated_file_samples(path, x, None, _NPY_HINT)
    if targets_path is None or not targets_path.exists():
        raise DataError(
            f"{path} has no targets file in the same directory.",
            f"{abbreviate_file_name(path)} has no y.npy beside it",
            hint=_NPY_HINT,
        )
    stored_y = _open_npy(targets_path, "y")
    # Labels are small and are scanned often, so they are loaded into memory.
    y = np.concatenate(list(iterate_chunks(stored_y))) if stored_y.size == len(stored_y) else stored_y
    return create_validated_file_samples(path, x, y, _NPY_HINT)


def is_xy_array_file(path: Path) -> bool:
    """Return whether `path` follows the naming convention for `x` and `y`, and so bypasses a custom reader."""
    if path.suffix.lower() == ".npy":
        return (targets_path := get_targets_path(path)) is not None and targets_path.exists()
    try:
        with zipfile.ZipFile(path) as archive:
            return {"x.npy", "y.npy"} <= set(archive.namelist())
    except CORRUPT_FILE_ERRORS:
        return False


def create_validated_file_samples(path: Path, x: Array, y: Array | None, hint: str) -> FileSamples:
    for name, array in {"x": x, **({} if y is None or y is x else {"y": y})}.items():
        _validate_dtype_and_shape(path, name, array, hint)
        # An .npy file is validated as its rows are read, because it may be too large to scan.
        if isinstance(array, _NpyArray):
            next(iterate_chunks(array))
        elif not isinstance(array, LazyArray):
            _validate_finite(path, name, array)
    if y is not None and len(x) != len(y):
        raise DataError(
            f"{path} has {len(x)} rows of x but {len(y)} of y.",
            f"{abbreviate_file_name(path)}: x and y differ in length",
            hint="Give each input one target.",
        )
    return FileSamples(x, y, compute_file_id(x[0]))


def _validate_dtype_and_shape(path: Path, name: str, array: Array, hint: str) -> None:
    if name == "x" and array.shape[:1] == (0,):
        raise NoDataError(
            f"{path} holds no samples: x has shape {array.shape}.",
            f"{abbreviate_file_name(path)} holds no samples",
            hint="Save at least one.",
        )
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise DataError(
            f"{name} in {path} has type {array.dtype} and shape {array.shape}.",
            f"{abbreviate_file_name(path)}: {name} is empty, or is not numbers",
            hint=hint,
        )


def _validate_finite(path: Path, name: str, array: Array, row_indices: Array | None = None) -> None:
    # NaN fails these comparisons too, and min and max need no copy of the array.
    if (
        array.dtype.kind != "f"
        or not array.size
        or -FLOAT32_MAX <= float(array.min()) <= float(array.max()) <= FLOAT32_MAX
    ):
        return
    row = np.argmin((np.abs(array, dtype=np.float64) <= FLOAT32_MAX).reshape(len(array), -1).all(1))
    row = row if row_indices is None else row_indices[row]
    raise DataError(
        f"{name} in {path} has a NaN or infinite value in row {row}.",
        f"{abbreviate_file_name(path)}: {name} is not finite in row {row}",
        hint="Drop or fill such rows.",
    )


def _read_npz(path: Path, names: list[str], *, low_memory: bool) -> dict[str, Array]:
    size_error = DataError(
        f"{path} is too large to load into memory.",
        f"{abbreviate_file_name(path)} is too large to hold in memory",
        hint=f"{_NPY_HINT} Those files are read from disk on demand.",
    )
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if not set(names) <= set(archive.files):
                hint = _NPZ_HINT
                if archive.files == ["x"]:
                    hint += " If each sample is its own target, set [data] own_target."
                raise DataError(
                    f"{path} contains {', '.join(archive.files) or 'no arrays'}; expected {' and '.join(names)}.",
                    f"{abbreviate_file_name(path)} does not hold {' and '.join(names)}",
                    hint=hint,
                )
            if archive.zip and sum(entry.file_size for entry in archive.zip.infolist()) > MAX_NPZ_BYTES:
                raise size_error
            validate_chunk = partial(_validate_finite, path, "x")
            x = (
                open_lazy_npz_array(path, file, archive.zip, "x", validate_chunk)
                if low_memory and archive.zip
                else None
            )
            if HOLDOUT_KEYS_ARRAY_NAME in archive.files:
                names = [*names, HOLDOUT_KEYS_ARRAY_NAME]
            return {name: x if name == "x" and x is not None else np.asarray(archive[name]) for name in names}
    except MemoryError:
        raise size_error from None
    except (FileNotFoundError, PermissionError) as error:
        raise create_open_error(path, error) from None
    except CORRUPT_FILE_ERRORS as error:
        raise DataError(
            f"{path} cannot be read as an .npz file ({error}).",
            f"{abbreviate_file_name(path)} is not a valid .npz",
            hint=_NPZ_HINT,
        ) from None


def _open_npy(path: Path, name: str) -> Array:
    """Return the array in `path`, which error messages call `name`."""
    try:
        file_stat = FileStat.from_file(path)
        # This parses the header and checks the file's size. No mapped page is accessed.
        header = np.lib.format.open_memmap(path, mode="r")
    except (FileNotFoundError, PermissionError) as error:
        raise create_open_error(path, error) from None
    except (*CORRUPT_FILE_ERRORS, OverflowError) as error:
        raise DataError(
            f"{path} cannot be read as an .npy file ({error}).",
            f"{abbreviate_file_name(path)} is not a valid .npy",
            hint=_NPY_HINT,
        ) from None
    _validate_dtype_and_shape(path, name, header, _NPY_HINT)
    if header.flags.c_contiguous:
        return _NpyArray(path, name, header, file_stat).as_array()
    with _open_unmodified(path, file_stat) as descriptor:
        chunks = read_row_chunks(path, descriptor, header.offset, header.shape, header.dtype)
        if header.nbytes <= CHUNK_BYTES:
            return next(chunks)
        return _NpyArray(path, name, header, TemporaryCopy(path, chunks)).as_array()


@contextmanager
def _open_unmodified(path: Path, file_stat: FileStat) -> Iterator[int]:
    """Yield a descriptor of `path`. On exit, raise `DataError` unless the file still matches `file_stat`."""
    try:
        with path.open("rb", buffering=0) as file:
            yield file.fileno()
            current_stat = FileStat.from_file(file.fileno())
    except OSError as error:
        raise create_open_error(path, error) from None
    if current_stat.is_modified_since(file_stat) or current_stat.inode != file_stat.inode:
        raise create_data_changed_error(path)


class _NpyArray(FileArray):
    """An `.npy` file that is reopened for each batch, because a device may have more files than descriptors."""

    def __init__(self, path: Path, name: str, header: "np.memmap[Any, Any]", source: FileStat | TemporaryCopy) -> None:
        """`source` is the `FileStat` of `path`, or a row-major copy to read instead of `path`."""
        super().__init__(path, header.offset if isinstance(source, FileStat) else 0, header.shape, header.dtype)
        self._name = name
        self._source = source

    def open_descriptor(self) -> AbstractContextManager[int]:
        if isinstance(self._source, FileStat):
            return _open_unmodified(self._path, self._source)
        return self._source.open_descriptor()

    def fetch_rows(self, row_indices: Array) -> Array:
        values = self.read_rows(row_indices)
        _validate_finite(self._path, self._name, values, row_indices)
        return values
