"""Parses numbers in the locale-specific formats that people and spreadsheets write."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fleet_protocol.errors import CoveyError

_FULL_WIDTH_OFFSET = 0xFEE0
_ASCII_TRANSLATION = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-"}
    | {chr(ord(character) + _FULL_WIDTH_OFFSET): character for character in "0123456789+-.,"}
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}", " ")
)
_PLAIN_NUMBER = re.compile(r"[+-]?(?:\d+(?:([.,])\d*)?|([.,])\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([., ])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d*)?", re.ASCII)
_ACCOUNTING_NEGATIVE = re.compile(r"\(([\d., ]+)\)|([\d., ]+)-")
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_OPPOSITE_MARK = {".": ",", ",": "."}
_MAX_CELL_LENGTH = 400


class InvalidCellError(Exception):
    """A cell contains digits, but is not a valid value for its column."""


class AmbiguousCellError(CoveyError):
    """A cell has two possible values."""


def is_number(cell: str) -> bool:
    cell = _normalise_cell(cell)
    return bool(_PLAIN_NUMBER.fullmatch(cell) or _GROUPED_NUMBER.fullmatch(cell))


def is_boolean_literal(cell: str) -> bool:
    return cell.strip().lower() in _BOOLEAN_VALUES


@dataclass
class NumberFormat:
    """The number format of one file, detected from its unambiguous cells."""

    default_decimal_mark: str
    """The decimal mark to assume until one is detected."""
    configured_decimal_mark: str | None = None
    detected_decimal_mark: str | None = None
    has_thousands_separators: bool = False

    def detect_separators(self, cells: Iterable[str]) -> None:
        for cell in map(_normalise_cell, cells):
            plain = _PLAIN_NUMBER.fullmatch(cell)
            grouped = _GROUPED_NUMBER.fullmatch(cell)
            if plain and not grouped:
                self.detected_decimal_mark = self.detected_decimal_mark or plain[1] or plain[2]
            elif grouped and not plain:
                self.detected_decimal_mark = self.detected_decimal_mark or grouped[2] or _OPPOSITE_MARK.get(grouped[1])
                self.has_thousands_separators |= (
                    _OPPOSITE_MARK.get(grouped[1]) == self.detected_decimal_mark
                    and self.detected_decimal_mark is not None
                )

    def parse_number(self, cell: str) -> float:
        """Return the value of `cell`, or NaN if it contains no number, such as an empty cell or `n/a`."""
        cell = _normalise_cell(cell)
        decimal_mark = self.detected_decimal_mark or self.default_decimal_mark
        plain = _PLAIN_NUMBER.fullmatch(cell)
        grouped = _GROUPED_NUMBER.fullmatch(cell)
        if plain and (plain[1] or plain[2]) in (None, decimal_mark):
            self.detected_decimal_mark = self.detected_decimal_mark or plain[1] or plain[2]
            return float(cell.replace(",", "."))
        if grouped and grouped[1] != decimal_mark and grouped[2] in (None, decimal_mark):
            if plain and not self.has_thousands_separators and self.configured_decimal_mark != decimal_mark:
                raise AmbiguousCellError(
                    f"could be {cell.replace(',', '.')} or {cell.replace(grouped[1], '')}.",
                    hint="Save the file without thousands separators and with decimal points, or set [data] decimal "
                    'to "." or ",".',
                )
            return float(cell.replace(grouped[1], "").replace(",", "."))
        if plain or grouped:
            raise AmbiguousCellError(
                f"does not have the decimal mark {decimal_mark!r} of the file's other numbers.",
                hint="Use one throughout.",
            )
        if any(map(str.isdigit, cell)) and not cell.startswith("#"):  # `#DIV/0!` is a missing value.
            raise InvalidCellError
        return _BOOLEAN_VALUES.get(cell.lower(), math.nan)


def _normalise_cell(cell: str) -> str:
    if len(cell) > _MAX_CELL_LENGTH:
        return "0?"
    cell = (cell if cell.isascii() and "'" not in cell else cell.translate(_ASCII_TRANSLATION)).strip()
    if cell.endswith((")", "-")) and (negative := _ACCOUNTING_NEGATIVE.fullmatch(cell)):
        return f"-{negative[1] or negative[2]}"
    return cell
