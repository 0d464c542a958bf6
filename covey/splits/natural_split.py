"""Reads each sample's device ID for a natural split, which creates one device for each distinct ID in a column."""

from pathlib import Path

import numpy as np

from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples
from model_runtime.layout import Layout
from model_runtime.names import casefold_class_name
from model_runtime.readers.arrays import CORRUPT_FILE_ERRORS
from model_runtime.readers.columns import iterate_column_cells
from model_runtime.readers.directory_reader import DirectoryReader
from model_runtime.readers.table_parser import get_required_columns


def read_device_ids(pool: Samples, column: str | int, layout: Layout) -> Array:
    if isinstance(column, int):
        device_ids = _get_feature_column(pool, column)
    else:
        device_ids = _read_named_column(Path(pool.source), column, layout)
    if device_ids.size != len(pool) or device_ids.dtype.kind not in "biufSU":
        raise CoveyError(
            f"{column} in {pool.source} has type {device_ids.dtype} and shape {device_ids.shape}.",
            hint=f"Provide one string or number for each of the {len(pool)} samples.",
        )
    if device_ids.dtype.kind == "f" and np.isnan(device_ids).any():
        raise CoveyError(
            f"{column} in {pool.source} contains NaN, which is not a device ID.", hint="Drop or fill those rows."
        )
    return device_ids.ravel()


def format_device_id(value: np.generic) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return np.format_float_positional(value, trim="-") if isinstance(value, np.floating) else str(value)


def _get_feature_column(pool: Samples, column: int) -> Array:
    if pool.x.ndim != 2 or not 0 <= column < pool.x.shape[1]:
        raise CoveyError(
            f"x in {pool.source} has shape {pool.x.shape}, so it has no column {column}.",
            hint="Set [split] column to a zero-based column index of a 2-D x, or to the name of another array in "
            "the file.",
        )
    return pool.x[:, column]


def _read_named_column(source: Path, name: str, layout: Layout) -> Array:
    if layout.data_format not in ("arrays", "table"):
        raise CoveyError(
            "A natural split needs a column of a table or an array of an .npz, but the data format is "
            f"{layout.data_format!r}.",
            hint="Put each device's files in a separate subdirectory, and pass --data-dir.",
        )
    reader = DirectoryReader(source, layout, None, with_targets=True)
    first_spellings: dict[str, str] = {}
    device_ids = []
    for file, file_samples in reader.read(reader.scan_files(), skip_invalid=False).samples_by_file.items():
        if file_samples.line_numbers is None:
            device_ids.append(_read_npz_array(Path(file), name))
            continue
        required_columns = [*get_required_columns(layout), name]
        id_by_line = {
            line: first_spellings.setdefault(casefold_class_name(cell), cell.strip())
            for line, cell, _ in iterate_column_cells(Path(file), name, required_columns)
        }
        line_numbers = file_samples.line_numbers.tolist()
        if lines_without_id := [line for line in line_numbers if not id_by_line.get(line)]:
            raise CoveyError(f"{file}, line {lines_without_id[0]}, has no {name}.", hint="Fill in the device ID.")
        device_ids.append(np.array([id_by_line[line] for line in line_numbers]))
    return np.concatenate(device_ids)


def _read_npz_array(path: Path, name: str) -> Array:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if name not in archive.files:
                raise CoveyError(
                    f"{path} has no array {name!r}, only {', '.join(archive.files)}.",
                    hint="Check [split] column, or save the array alongside x and y.",
                )
            return np.ravel(archive[name])
    except CORRUPT_FILE_ERRORS as error:
        raise CoveyError(
            f"{name} in {path} cannot be read ({error}).",
            hint="Save it in an .npz, as numbers or as strings with .astype(str).",
        ) from None
