"""Parses a table's lines into numbers: with NumPy if all lines are valid, and otherwise cell by cell."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from model_runtime.data import Array, DataError
from model_runtime.layout import Layout
from model_runtime.names import casefold_class_name
from model_runtime.readers import timestamps
from model_runtime.readers.class_lookup import MISSING_MARKERS, UNKNOWN_INDEX, ClassLookup, is_missing_marker
from model_runtime.readers.file_samples import FLOAT32_MAX, MAX_UNKNOWN_LABEL_COUNT, SkipReason
from model_runtime.readers.files import abbreviate_file_name
from model_runtime.readers.header import TableHeader, create_encoding_error
from model_runtime.readers.lines import MAX_CELL_LINE_COUNT, is_corrupt, iterate_records
from model_runtime.readers.number_parsing import AmbiguousCellError, InvalidCellError, NumberFormat, is_number
from model_runtime.readers.one_hot_columns import find_label_columns, select_class_indices
from model_runtime.spec import IGNORE_INDEX

_SWAP_DECIMAL_MARKS = str.maketrans(",.", ".,")
_UNITS_PER_SECOND = {None: 1, "s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def get_required_columns(layout: Layout) -> list[str]:
    """Return the feature columns, the label column unless it is one-hot, and the time column if there are windows."""
    label = None if layout.label_encoding == "one-hot" else layout.label
    return [name for name in (*layout.columns, label, layout.time if layout.window else None) if name]


@dataclass
class ParsedRows:
    values: Array
    """One row for each valid line, with the required columns."""
    line_numbers: Array
    dropped_line_numbers: Array
    """The line numbers of dropped rows, which no window may span."""
    consumed_line_count: int
    """The number of input lines that were processed."""
    skipped: Counter[str] = field(default_factory=Counter)
    first_errors: dict[str, DataError] = field(default_factory=dict)
    """The first error for each reason in `skipped`."""
    unknown_label_counts: Counter[str] = field(default_factory=Counter)


class TableParser:
    def __init__(self, path: Path, layout: Layout, header: TableHeader) -> None:
        self._path = path
        self._layout = layout
        self.header = header
        self._column_names = get_required_columns(layout)
        self.one_hot_classes = self._find_one_hot_classes()
        self._column_names[len(layout.columns) : len(layout.columns)] = self.one_hot_classes
        self.column_indices = header.get_column_indices(path, self._column_names)
        self.number_format = NumberFormat(layout.decimal or ("," if header.delimiter == ";" else "."), layout.decimal)
        self.class_keys = set(map(casefold_class_name, layout.classes))
        self._lookup = ClassLookup(layout)
        self._has_numeric_classes = all(map(is_number, layout.classes))
        self.class_column_index = (
            len(layout.columns) if layout.classes and layout.label and not self.one_hot_classes else None
        )
        self._time_column = len(self._column_names) - 1 if layout.window and layout.time else None
        self._cached_parse_class_index = lru_cache(4096)(self._parse_class_index)

    def parse(self, lines: Sequence[str], first_line_number: int, *, is_last: bool) -> ParsedRows:
        """Parse `lines`. Unless `is_last`, stop before an unclosed quoted cell, which later lines may complete."""
        result = self._parse_vectorised(lines)
        if result is not None:
            values, line_indices = result
            return ParsedRows(values, line_indices + first_line_number, np.empty(0, np.int64), len(lines))
        return self._parse_by_cell(lines, first_line_number, is_last)

    def _find_one_hot_classes(self) -> dict[str, str]:
        """Return the class name of each one-hot label column in the header."""
        label = self._layout.label
        classes = find_label_columns(self.header.column_names, self._layout)
        if label and self._layout.label_encoding == "one-hot" and not classes:
            raise DataError(
                f"{self._path}, line {self.header.line_number}, has no one-hot column of the label {label!r}.",
                f"{abbreviate_file_name(self._path)} has no one-hot column of {label}",
                hint=f"Name each as in {label}_{self._layout.classes[0]}, or remove [data] label_encoding.",
            )
        return classes

    def _merge_one_hot_columns(self, values: Array) -> Array:
        """Return `values` with one column of class indices in place of any one-hot columns."""
        if not self.one_hot_classes:
            return values
        start = len(self._layout.columns)
        stop = start + len(self.one_hot_classes)
        indices = np.array([self._parse_class_index(name) for name in self.one_hot_classes.values()])
        labels = select_class_indices(values[:, start:stop], indices)
        return np.column_stack([values[:, :start], labels, values[:, stop:]])

    def _find_valid_rows(self, values: Array) -> Array:
        """Return a mask of the rows that are finite and, if there are classes, have a class index.

        `values` is a result of `_merge_one_hot_columns`.
        """
        is_valid: Array = (np.abs(values) <= FLOAT32_MAX).all(1)
        if self._layout.label and self._layout.classes:
            is_valid &= values[:, len(self._layout.columns)] >= 0
        return is_valid

    def _parse_vectorised(self, lines: Sequence[str]) -> tuple[Array, Array] | None:
        """Return the values and each row's line index, or `None` if any line needs the rules of `_parse_by_cell`."""
        decimal_mark = self.number_format.detected_decimal_mark or self.number_format.default_decimal_mark
        delimiter = self.header.delimiter
        text = "\n".join(lines)
        if decimal_mark == delimiter or not text.strip() or is_corrupt(text):
            return None
        if '"' in text and (f'{delimiter} "' in text or any(line.count('"') % 2 for line in lines)):
            return None
        if decimal_mark == ",":
            lines = text.translate(_SWAP_DECIMAL_MARKS).split("\n")
        text_columns = [self.class_column_index, self._time_column if self._has_dates(lines) else None]
        dtypes = {
            cell_index: "O" if column in text_columns else "f8" for column, cell_index in enumerate(self.column_indices)
        }
        # Some loggers end every line with the delimiter.
        column_count = len(self.header.column_names)
        has_trailing_delimiter = lines[0].endswith(delimiter) and lines[0].count(delimiter) == column_count
        dtype = np.dtype(
            [
                (f"c{cell_index}", dtypes.get(cell_index, "U1"))
                for cell_index in range(column_count + has_trailing_delimiter)
            ]
        )
        try:
            table = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
            values = np.empty((len(table), len(self.column_indices)))
            for column, cell_index in enumerate(self.column_indices):
                cells = table[f"c{cell_index}"]
                values[:, column] = (
                    self._parse_text_column(column, cells.tolist(), decimal_mark) if column in text_columns else cells
                )
        except (ValueError, InvalidCellError, AmbiguousCellError):
            return None
        line_indices = np.arange(len(lines)) if len(table) == len(lines) else np.flatnonzero(list(map(bool, lines)))
        if has_trailing_delimiter and (table[f"c{column_count}"] != "").any():
            return None
        if len(line_indices) != len(table) or not self._find_valid_rows(self._merge_one_hot_columns(values)).all():
            return None
        is_numeric = [column not in text_columns for column in range(len(self.column_indices))]
        if self.number_format.detected_decimal_mark is None and (values[:, is_numeric] % 1).any():
            self.number_format.detected_decimal_mark = decimal_mark
        if self._time_column is not None and self._time_column not in text_columns:
            values[:, self._time_column] /= _UNITS_PER_SECOND[self._layout.time_unit]
        return self._merge_one_hot_columns(values), line_indices

    def _has_dates(self, lines: Sequence[str]) -> bool:
        if self._time_column is None or self._layout.time_format:
            return self._time_column is not None
        cells = lines[0].split(self.header.delimiter)
        cell_index = self.column_indices[self._time_column]
        return cell_index >= len(cells) or not is_number(cells[cell_index])

    def _parse_text_column(self, column: int, cells: list[str], decimal_mark: str) -> Any:
        if decimal_mark == ",":
            cells = "\n".join(cells).translate(_SWAP_DECIMAL_MARKS).split("\n")
        if column == self._time_column and not self._layout.time_format:
            seconds = timestamps.parse_iso_timestamps(cells)
            if seconds is not None:
                return seconds
        return np.fromiter(map(self._get_cell_parser(column), cells), float, len(cells))

    def _parse_by_cell(self, lines: Sequence[str], first_line_number: int, is_last: bool) -> ParsedRows:
        empty = np.empty(0, np.int64)
        column_count = len(self.header.column_names)
        parsed = ParsedRows(empty, empty, empty, len(lines))
        rows = []
        line_numbers = []
        dropped_line_numbers = []
        for index, cells in iterate_records(lines, self.header.delimiter, column_count):
            if cells is None and not is_last and len(lines) - index < MAX_CELL_LINE_COUNT:
                parsed.consumed_line_count = index
                break
            if cells is not None and not "".join(cells).strip():
                continue
            # A corrupt line may have the right cell count, if NUL bytes replaced parts of two lines.
            if cells and len(cells) >= column_count and not "".join(cells[column_count:]).strip():
                if not is_corrupt(lines[index]):
                    rows.append(cells)
                    line_numbers.append(first_line_number + index)
                    continue
            elif lines[index].lstrip().startswith("#"):
                continue
            dropped_line_numbers.append(first_line_number + index)
            if not (cells and self._is_header(cells, dropped_line_numbers[-1])):
                self._record_corrupt_line(parsed, dropped_line_numbers[-1], lines[index], cells)
        columns = [[cells[cell_index] for cells in rows] for cell_index in self.column_indices]
        values = self._parse_columns(columns, line_numbers)
        merged = self._merge_one_hot_columns(values)
        is_valid = self._find_valid_rows(merged)
        for row in np.flatnonzero(~is_valid):
            dropped_line_numbers.append(line_numbers[row])
            self._record_invalid_row(parsed, line_numbers[row], rows[row], values[row])
        parsed.values = merged[is_valid]
        parsed.line_numbers = np.array(line_numbers, np.int64)[is_valid]
        parsed.dropped_line_numbers = np.sort(np.array(dropped_line_numbers, np.int64))
        return parsed

    def _parse_columns(self, columns: list[list[str]], line_numbers: list[int]) -> Array:
        """Return the values of `columns`, with NaN for a missing cell and infinity for an invalid one."""
        values = np.empty((len(line_numbers), len(columns)))
        remaining_columns = {}
        for column, cells in enumerate(columns):
            plain_values = (
                None if column in (self.class_column_index, self._time_column) else self._parse_plain_numbers(cells)
            )
            if plain_values is None:
                remaining_columns[column] = cells
            else:
                values[:, column] = plain_values
        self.number_format.detect_separators(
            chain(*(cells for column, cells in remaining_columns.items() if column != self.class_column_index))
        )
        for column, cells in remaining_columns.items():
            parse_cell = self._get_cell_parser(column)
            column_values = []
            for line_number, cell in zip(line_numbers, cells, strict=True):
                try:
                    column_values.append(parse_cell(cell))
                except InvalidCellError:
                    column_values.append(math.inf)
                except AmbiguousCellError as error:
                    cause = f"{cell.strip()!r:.60} {error.message}"
                    raise self._create_cell_error(line_number, column, "ambiguous", cause, error.hint) from None
            values[:, column] = column_values
        return values

    def _parse_plain_numbers(self, cells: list[str]) -> list[float] | None:
        """Return the values of `cells` if each is a plain number or empty, and otherwise `None`.

        This is a fast path.
        """
        text = "\n".join(cells)
        decimal_mark = self.number_format.detected_decimal_mark
        if "_" in text or not text.isascii() or any(other in text for other in ".," if other != decimal_mark):
            return None
        with suppress(ValueError):
            return [float(cell.replace(",", ".") or "nan") for cell in cells]
        return None

    def _get_cell_parser(self, column: int) -> Callable[[str], float]:
        if column == self.class_column_index:
            return self._cached_parse_class_index
        return self._parse_seconds if column == self._time_column else self.number_format.parse_number

    def _parse_class_index(self, cell: str) -> float:
        if (index := self._lookup.find_index(cell)) is not None:
            return index
        is_missing = (
            casefold_class_name(cell) in MISSING_MARKERS if self._has_numeric_classes else is_missing_marker(cell)
        )
        return math.nan if is_missing else UNKNOWN_INDEX

    def _parse_seconds(self, cell: str) -> float:
        time_format = self._layout.time_format
        if time_format and (seconds := timestamps.parse_formatted_timestamp(cell, time_format)) is not None:
            return seconds
        if ":" not in cell and (is_number(cell) or not any(map(str.isdigit, cell))):
            return self.number_format.parse_number(cell) / _UNITS_PER_SECOND[self._layout.time_unit]
        return timestamps.parse_timestamp(cell)

    def _is_header(self, cells: list[str], line_number: int) -> bool:
        """Return whether `cells` repeat the header, as a restarted logger does.

        Raise `DataError` for a different header.
        """
        candidate = TableHeader.from_cells(line_number, self.header.delimiter, cells)
        if candidate.find_missing_columns(self._column_names):
            return False
        if candidate.column_keys != self.header.column_keys:
            raise DataError(
                f"{self._path}, line {line_number}, is a second header, which differs from that on line "
                f"{self.header.line_number}.",
                f"{abbreviate_file_name(self._path)}, line {line_number}: a second, different header",
                hint="Put the rows from that line onwards in a separate file.",
            )
        return True

    def _record_corrupt_line(self, parsed: ParsedRows, line_number: int, line: str, cells: list[str] | None) -> None:
        parsed.skipped[SkipReason.CORRUPT_LINES] += 1
        if SkipReason.CORRUPT_LINES not in parsed.first_errors:
            parsed.first_errors[SkipReason.CORRUPT_LINES] = self._create_line_error(line_number, line, cells)

    def _create_line_error(self, line_number: int, line: str, cells: list[str] | None) -> DataError:
        if is_corrupt(line):
            return create_encoding_error(self._path, line_number)
        column_count = len(self.header.column_names)
        cause = f"has {len(cells)} cells for the header's {column_count}" if cells else "has an unclosed quote"
        return DataError(
            f"{self._path}, line {line_number}, {cause}.",
            f"{abbreviate_file_name(self._path)}, line {line_number}: not the header's number of cells",
            hint=f"Give each row a cell for every column, and quote any cell that contains {self.header.delimiter!r}.",
        )

    def _record_invalid_row(self, parsed: ParsedRows, line_number: int, cells: list[str], values: Array) -> None:
        is_finite = np.abs(values) <= FLOAT32_MAX
        might_be_header = not is_finite[: len(self._layout.columns)].any() or any(map(is_number, self._column_names))
        if might_be_header and self._is_header(cells, line_number):
            return
        if is_finite.all():
            self._record_invalid_label(parsed, line_number, cells, values)
            return
        column = int(is_finite.argmin())
        cell = cells[self.column_indices[column]].strip()
        if math.isnan(values[column]) or not any(map(str.isdigit, cell)):
            reason = SkipReason.MISSING_CELLS
            cause = "is a missing value, so its row is skipped."
            hint = "Fill in such cells."
            if self._column_names[column] == self._layout.label:
                hint += " For a label that is a name, set [data] classes."
        elif column == self._time_column:
            reason = SkipReason.INVALID_CELLS
            cause = "is not a time."
            hint = "Write it as 2024-01-31 23:59:59, or set [data] time_format."
        else:
            reason = SkipReason.INVALID_CELLS
            cause = "is not a number."
            hint = "Write plain numbers, with any unit in the header. For a label that is a name, set [data] classes."
        self._record_skipped_row(parsed, line_number, column, reason, f"{cell!r:.60} {cause}", hint)

    def _record_invalid_label(self, parsed: ParsedRows, line_number: int, cells: list[str], values: Array) -> None:
        """Count a row whose cells are all readable, but whose label is not a class."""
        column = len(self._layout.columns)
        index = self._merge_one_hot_columns(values[None])[0, column]
        label = cells[self.column_indices[column]].strip()
        if self.one_hot_classes:
            offset = int(values[column : column + len(self.one_hot_classes)].argmax())
            label = list(self.one_hot_classes.values())[offset]
            column += offset
        if not math.isfinite(index):
            reason = SkipReason.MISSING_CELLS if math.isnan(index) else SkipReason.INVALID_CELLS
            cause = "the label is not one-hot."
            hint = "Put 1 in one of its columns, and 0 in the others."
        elif index == IGNORE_INDEX:
            reason = SkipReason.IGNORED_LABELS
            cause = f"{label!r:.60} is an ignored label."
            hint = "Add rows of the classes."
        else:
            reason = SkipReason.UNKNOWN_LABELS
            cause = f"{label!r:.60} is none of the classes {', '.join(self._layout.classes):.200}."
            hint = "Correct it, or add it to [data] classes."
            if label in parsed.unknown_label_counts or len(parsed.unknown_label_counts) < MAX_UNKNOWN_LABEL_COUNT:
                parsed.unknown_label_counts[label] += 1
        self._record_skipped_row(parsed, line_number, column, reason, cause, hint)

    def _record_skipped_row(
        self, parsed: ParsedRows, line_number: int, column: int, reason: str, cause: str, hint: str
    ) -> None:
        parsed.skipped[reason] += 1
        if reason not in parsed.first_errors:
            parsed.first_errors[reason] = self._create_cell_error(line_number, column, reason, cause, hint)

    def _create_cell_error(self, line_number: int, column: int, reason: str, cause: str, hint: str | None) -> DataError:
        name = self._column_names[column]
        return DataError(
            f"{self._path}, line {line_number}, column {name!r}: {cause}",
            f"{abbreviate_file_name(self._path)}, line {line_number}, {name:.18}: {reason}",
            hint=hint,
        )
