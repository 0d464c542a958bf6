"""Decides whether a last line without a line break is complete, as an editor saves it, or truncated by a logger.

The line is complete unless its last cell could be a prefix of a cell like those above it.
"""

import re
from collections.abc import Sequence

from model_runtime.names import casefold_class_name
from model_runtime.readers.files import FileStat
from model_runtime.readers.lines import split_cells
from model_runtime.readers.number_parsing import is_boolean_literal, is_number
from model_runtime.readers.table_parser import TableParser

CONTEXT_LINE_COUNT = 100
"""The number of preceding lines with which a cell is compared."""
MIN_PATTERN_ROW_COUNT = 10
_BUFFER_BYTES = 4096
_FLOAT32_DIGITS = 8
_INTEGER_PART = re.compile(r"[+-]?\d*", re.ASCII)


def is_complete_line(line: str, preceding_lines: Sequence[str], parser: TableParser, file_stat: FileStat) -> bool:
    """Return whether `line` is complete. If it has a cell for every column, only the last cell can be truncated."""
    cells = split_cells(line, parser.header.delimiter)
    last_index = len(cells) - 1
    if len(cells) < len(parser.header.column_names) or cells[last_index].endswith("\n"):
        return False
    if last_index not in parser.column_indices or line.endswith('"'):
        return True
    # A logger that writes through a buffer can pause indefinitely at a multiple of the buffer size.
    is_file_complete = not file_stat.is_recently_modified and file_stat.size % _BUFFER_BYTES != 0
    cell = cells[last_index].strip()
    column = _get_column(preceding_lines, last_index, parser.header.delimiter)
    if parser.column_indices.index(last_index) == parser.class_column_index:
        key = casefold_class_name(cell)
        longer_classes = {name for name in parser.class_keys if name != key and name.startswith(key)}
        recent_classes = set(map(casefold_class_name, column))
        return not longer_classes or (
            is_file_complete and key in recent_classes and not longer_classes & recent_classes
        )
    if is_boolean_literal(cell) or (
        parser.header.column_names[last_index] in parser.one_hot_classes and cell in ("0", "1")
    ):
        return True
    if not any(map(str.isdigit, cell)):
        return is_file_complete
    column = _select_numeric_cells(column)
    if _get_fixed_suffix_length(column) == len(_get_suffix(cell)) > 0:
        return True
    return is_file_complete and bool(column) and not _could_be_prefix(cell, column)


def has_truncated_decimals(line: str, preceding_lines: Sequence[str], parser: TableParser) -> bool:
    """Return whether `line` ends in a number with fewer decimals than the fixed count in `preceding_lines`."""
    cells = split_cells(line, parser.header.delimiter)
    last_index = len(cells) - 1
    if last_index not in parser.column_indices or parser.column_indices.index(last_index) == parser.class_column_index:
        return False
    column = _select_numeric_cells(_get_column(preceding_lines, last_index, parser.header.delimiter))
    return len(_get_suffix(cells[last_index].strip())) < _get_fixed_suffix_length(column)


def _could_be_prefix(cell: str, column: Sequence[str]) -> bool:
    """Return whether more characters would make `cell` at least as similar to the cells of `column` as it is now."""
    suffix = _get_suffix(cell)
    suffixes = [_get_suffix(other) for other in column]
    if suffix or any(suffixes):
        has_exponents = "e" in "".join([suffix, *suffixes]).lower()
        is_precise = len(re.sub(r"\D", "", cell).lstrip("0")) >= _FLOAT32_DIGITS
        if suffix and is_precise and is_number(cell) and not has_exponents:
            return False  # Further decimals would not change its value as a float32.
        return len(suffix) < max(map(len, suffixes)) or (suffix not in suffixes and not cell[-1].isdigit())
    if any(other.startswith("0") and len(other) > 1 for other in column):
        return len(cell) < max(map(len, column))
    magnitudes = [abs(float(other)) for other in column]
    magnitude = abs(float(cell))
    if not magnitude:
        return False
    # One more digit multiplies it by about 10. Compare the ratios by which each value misses the column's range.
    return max(1, 10 * magnitude / max(1, *magnitudes)) <= max(1, min(magnitudes) / magnitude)


def _get_column(lines: Sequence[str], index: int, delimiter: str) -> list[str]:
    rows = (split_cells(line, delimiter) for line in lines if not line.startswith("#"))
    return [cells[index].strip() for cells in rows if len(cells) > index]


def _select_numeric_cells(column: Sequence[str]) -> list[str]:
    """Return the numbers and times in `column`, without missing values and repeated headers."""
    return [cell for cell in column if is_number(cell) or cell[:1].isdigit() or ":" in cell]


def _get_suffix(cell: str) -> str:
    """Return what follows the integer part: the decimals and exponent of a number, or the rest of a date."""
    return _INTEGER_PART.sub("", cell, count=1)


def _get_fixed_suffix_length(column: Sequence[str]) -> int:
    """Return the suffix length that the last `MIN_PATTERN_ROW_COUNT` cells share with the longest, or else 0."""
    lengths = [len(_get_suffix(cell)) for cell in column]
    is_fixed = len(lengths) >= MIN_PATTERN_ROW_COUNT and min(lengths[-MIN_PATTERN_ROW_COUNT:]) == max(lengths)
    return lengths[-1] if is_fixed else 0
