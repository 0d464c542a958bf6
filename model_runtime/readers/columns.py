"""Previews a table's columns, to distinguish features from labels, timestamps and row numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from model_runtime.names import casefold_class_name, normalise_column_name
from model_runtime.readers.class_lookup import MISSING_MARKERS
from model_runtime.readers.files import FileStat, create_open_error
from model_runtime.readers.header import TableHeader, create_encoding_error, infer_header
from model_runtime.readers.lines import decode_lines, is_corrupt, iterate_records, read_block
from model_runtime.readers.number_parsing import is_boolean_literal, is_number
from model_runtime.readers.timestamps import is_timestamp

_MIN_PREVIEW_ROW_COUNT = 20
_MAX_PREVIEW_ROW_COUNT = 2000
_MAX_PREVIEW_CELL_COUNT = 200_000
_TIME_UNIT_PATTERN = r"( (s|ms|us|ns|sec|secs|seconds|utc|unix|iso|local))?"
_TIME_NAME_PATTERN = re.compile(
    rf"((unix|utc|epoch|date|local) ?)?(time ?stamp|time|date|ts|t|epoch|millis|micros|seconds){_TIME_UNIT_PATTERN}"
)
_ID_NAME_PATTERN = re.compile(
    r"(.* )?(id|uuid)|index|idx|row|no|nr|seq|(row|sample|line) (no|nr|number|index)|unnamed \d+|"
)


@dataclass(frozen=True)
class ColumnPreview:
    name: str
    cells: list[str]
    """The first values of the column, without the missing ones."""

    @cached_property
    def normalised_name(self) -> str:
        """The name as lower-case words: `SensorID` becomes `sensor id`, and `time (ms)` becomes `time ms`."""
        return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).casefold()))

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the cells are numbers, apart from a few such as `ERR`."""
        number_count = sum(is_number(cell) or is_boolean_literal(cell) for cell in self.cells)
        return number_count > 0 and len(self.cells) - number_count <= max(len(self.cells) // 10, number_count > 1)

    @cached_property
    def is_time(self) -> bool:
        has_time_name = bool(_TIME_NAME_PATTERN.fullmatch(self.normalised_name))
        if not self.is_numeric:
            return has_time_name or 2 * sum(map(is_timestamp, self.cells)) > len(self.cells)
        # A column named "T" may be a temperature, and one named "time" a duration.
        return has_time_name and (self._is_mostly_increasing or "stamp" in self.normalised_name)

    @property
    def has_id_name(self) -> bool:
        return bool(_ID_NAME_PATTERN.fullmatch(self.normalised_name))

    @property
    def is_counter(self) -> bool:
        """Whether the values look like row numbers, or like Unix time in seconds or milliseconds."""
        if len(self._numbers) < 5:
            return False
        steps = {current - previous for previous, current in pairwise(self._numbers)}
        return steps == {1} or (min(steps) >= 0 < max(steps) and self._numbers[0] > 1e9)

    @cached_property
    def _numbers(self) -> list[float]:
        cells = (cell.replace(",", ".") for cell in self.cells)
        return [float(cell) for cell in cells if re.fullmatch(r"-?\d+(\.\d*)?([eE][+-]?\d+)?", cell)]

    @property
    def _is_mostly_increasing(self) -> bool:
        return 10 * sum(current < previous for previous, current in pairwise(self._numbers)) <= len(self._numbers)


class _TableRow(NamedTuple):
    header: TableHeader
    line_number: int
    cells: list[str]
    has_line_break: bool


def preview_first_table(paths: Sequence[Path], required_columns: Sequence[str]) -> tuple[Path, list[ColumnPreview]]:
    """Return the first of `paths` that has rows, with its columns. If none has, return `paths[0]` and no columns."""
    for path in paths:
        if columns := _preview_columns(path, required_columns):
            return path, columns
    return paths[0], []


def _preview_columns(path: Path, required_columns: Sequence[str]) -> list[ColumnPreview]:
    """Return a preview of each column of `path`, or an empty list if it has no rows."""
    rows = _iterate_rows(path, required_columns)
    preview_rows = list(islice(rows, _MIN_PREVIEW_ROW_COUNT))
    if not preview_rows:
        return []
    header = preview_rows[0].header
    preview_rows += islice(rows, min(_MAX_PREVIEW_ROW_COUNT, _MAX_PREVIEW_CELL_COUNT // len(header.column_names)))
    columns = []
    for index, name in enumerate(header.column_names):
        cells = (row.cells[index].strip() for row in preview_rows)
        columns.append(
            ColumnPreview(name, [cell for cell in cells if normalise_column_name(cell) not in MISSING_MARKERS])
        )
    return columns


def iterate_column_cells(
    path: Path, column_name: str, required_columns: Sequence[str]
) -> Iterator[tuple[int, str, bool]]:
    """Yield the line number and text of each cell of `column_name`, and whether the file ends within that cell."""
    column_index = None
    for header, line_number, cells, has_line_break in _iterate_rows(path, required_columns):
        column_index = header.get_column_indices(path, [column_name])[0] if column_index is None else column_index
        yield line_number, cells[column_index], not has_line_break and column_index == len(cells) - 1


def count_labels(path: Path, label_column: str, required_columns: Sequence[str]) -> Counter[str]:
    """Count each spelling in `label_column`, except a last cell that may be a truncated prefix of another label.

    A corrupt label is skipped. If it recurs, it is a class name in another encoding, and `DataError` is raised.
    """
    counts: Counter[str] = Counter()
    corrupt_labels = set()
    for line_number, cell, may_be_truncated in iterate_column_cells(path, label_column, required_columns):
        if cell in corrupt_labels:
            raise create_encoding_error(path, line_number)
        if is_corrupt(cell):
            corrupt_labels.add(cell)
        elif not (may_be_truncated and _is_prefix_of_any(cell, counts)):
            counts[cell] += 1
    return counts


def _is_prefix_of_any(cell: str, labels: Iterable[str]) -> bool:
    return any(casefold_class_name(label).startswith(casefold_class_name(cell)) for label in labels)


def _iterate_rows(path: Path, required_columns: Sequence[str]) -> Iterator[_TableRow]:
    """Yield the data rows of `path` that have a cell for each column."""
    header = None
    offset = 0
    first_line_number = 1
    is_end = False
    try:
        with path.open("rb") as file:
            file_size = FileStat.from_file(file.fileno()).size
            while not is_end:
                block, is_end = read_block(file, path, offset, file_size)
                lines = decode_lines(block)
                header_line_count = 0
                if header is None:
                    if sum(bool(line.strip()) for line in lines) < 2 and is_end:
                        return
                    header = infer_header(path, lines, required_columns)
                    header_line_count = header.line_number
                    column_count = len(header.column_names)
                for index, cells in iterate_records(lines[header_line_count:], header.delimiter, column_count):
                    if not cells or len(cells) < column_count or "".join(cells[column_count:]).strip():
                        continue
                    # A row of units or a repeated header contains no number.
                    if any(map(is_number, cells)) or any(map(is_boolean_literal, cells)):
                        yield _TableRow(
                            header,
                            first_line_number + header_line_count + index,
                            cells,
                            header_line_count + index < len(lines) - 1,
                        )
                offset += len(block)
                first_line_number += len(lines) - 1
    except OSError as error:
        raise create_open_error(path, error) from None
