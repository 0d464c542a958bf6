"""Converts files or in-memory values to prediction inputs, with the same preprocessing as training data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from model_runtime.data import Array, DataError, PredictionInputs
from model_runtime.layout import Layout
from model_runtime.lazy_array import concatenate_rows
from model_runtime.names import normalise_column_name
from model_runtime.readers.directory_reader import DirectoryReader
from model_runtime.readers.file_samples import FLOAT32_MAX, FileSamples
from model_runtime.readers.files import detect_data_format
from model_runtime.readers.images import convert_image_to_array
from model_runtime.readers.number_parsing import AmbiguousCellError, InvalidCellError, NumberFormat


def read_inputs(path: Path, layout: Layout, code_directory: Path | None = None) -> PredictionInputs:
    """Return the inputs at `path`. Any labels are ignored."""
    reader = DirectoryReader(path, layout, code_directory, with_targets=False)
    read_result = reader.read(reader.scan_files(), skip_invalid=False)
    x = concatenate_rows(
        [file_samples.x for file_samples in read_result.samples_by_file.values() if file_samples.x is not None]
    )
    return PredictionInputs(x, _SourceLocations(path, read_result.samples_by_file, layout), read_result.skipped)


def convert_to_input_batch(values: Any, layout: Layout) -> Array:
    """Return a batch from an array, one row or image, or a list of them. For a window, pass its rows oldest first."""
    items = values if isinstance(values, list | tuple) else [values]
    if items and all(isinstance(item, Mapping) for item in items):
        return _convert_rows(items, layout)
    if items and all(hasattr(item, "getbands") for item in items):
        if layout.data_format != "images":
            raise DataError("The project does not set [data] image_size.", hint="Pass an array instead of an image.")
        return np.stack([convert_image_to_array(item, layout) for item in items])
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.empty(0)
    if array.dtype.kind not in "biuf" or not array.size:
        raise DataError(
            "The input is empty, or is not all numbers of one shape.",
            hint="Pass an array, an image, a mapping from column names to values, or a list of images or mappings.",
        )
    return array


def _convert_rows(rows: Sequence[Mapping[Any, Any]], layout: Layout) -> Array:
    if not layout.columns:
        raise DataError("The project does not set [data] columns.", hint="Pass an array instead of a mapping.")
    if layout.window and len(rows) < layout.window:
        raise DataError(
            f"The input has {len(rows)} rows; expected at least {layout.window} for a window.",
            hint="Pass the newest rows, oldest first.",
        )
    names_by_key = {normalise_column_name(name): name for name in layout.columns}
    table = np.array(
        [_convert_row(row, names_by_key, layout) for row in rows[-(layout.window or len(rows)) :]], np.float32
    )
    return np.ascontiguousarray(table.T)[None] if layout.window else table


def _convert_row(row: Mapping[Any, Any], names_by_key: dict[str, str], layout: Layout) -> list[float]:
    cells = {}
    for name, value in row.items():
        key = normalise_column_name(str(name))
        if key in cells and key in names_by_key:
            raise DataError(f"The input names {names_by_key[key]!r} twice.", hint="Remove one of them.")
        cells[key] = value
    if missing_names := [name for key, name in names_by_key.items() if key not in cells]:
        raise DataError(
            f"The input has no value for {missing_names[0]!r}.",
            hint=f"Give a value for each of {', '.join(layout.columns):.300}.",
        )
    return [_convert_value(name, cells[key], layout) for key, name in names_by_key.items()]


def _convert_value(name: str, value: Any, layout: Layout) -> float:
    try:
        if isinstance(value, str):
            number_format = NumberFormat(layout.decimal or ".", layout.decimal)
            number_format.detect_separators([value])
            number = number_format.parse_number(value)
        else:
            number = float(value)
    except (TypeError, ValueError, OverflowError, InvalidCellError, AmbiguousCellError):
        number = np.nan
    if not abs(number) <= FLOAT32_MAX:
        raise DataError(f"The input's {name!r} is {value!r:.60}.", hint="Give it a finite number.")
    return number


class _SourceLocations(Sequence[str]):
    """Formats each location on access, because a million strings would take more memory than their samples."""

    def __init__(self, root: Path, samples_by_file: dict[str, FileSamples], layout: Layout) -> None:
        self._root = root
        self._files = list(samples_by_file)
        self._line_numbers = [file_samples.line_numbers for file_samples in samples_by_file.values()]
        self._starts = np.cumsum(
            [0, *(len(file_samples.x) for file_samples in samples_by_file.values() if file_samples.x is not None)]
        )
        self._has_images = layout.data_format == "images"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        rows = range(len(self))[index]
        return [self._format_location(row) for row in rows] if isinstance(rows, range) else self._format_location(rows)

    def _format_location(self, row: int) -> str:
        file_index = int(self._starts.searchsorted(row, "right")) - 1
        file = self._files[file_index]
        line_numbers = self._line_numbers[file_index]
        row = row - self._starts[file_index]
        name = file.removeprefix(f"{self._root.absolute()}/") if file != str(self._root.absolute()) else self._root.name
        if line_numbers is not None:
            return f"{name}:{line_numbers[row]}"
        return name if self._has_images and detect_data_format(file) != "arrays" else f"{name}[{row}]"
