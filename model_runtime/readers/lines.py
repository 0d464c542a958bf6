"""Splits a table's bytes into lines, and its lines into cells."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from model_runtime.data import DataError
from model_runtime.readers.files import abbreviate_file_name

BLOCK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 20
MAX_CELL_LINE_COUNT = 20
_NON_ASCII_TO_NUL = bytes(range(128)) + bytes(128)


def decode_lines(block: bytes) -> list[str]:
    """Return the lines of `block`, without any BOM. The last item is the text after the last line break.

    A line that is not UTF-8 is returned as a corrupt line, with NUL in place of each non-ASCII byte.
    """
    try:
        text = block.decode()
    except UnicodeDecodeError:
        text = "".join(map(_decode_line, block.splitlines(keepends=True)))
    text = text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).split("\n")


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.translate(_NON_ASCII_TO_NUL).decode()


def is_corrupt(text: str) -> bool:
    """Return whether `text` contains NUL, which comes from a power failure or from an encoding other than UTF-8."""
    return "\0" in text


def read_block(file: BinaryIO, path: Path, offset: int, file_size: int) -> tuple[bytes, bool]:
    """Return a block of complete lines from `offset`, or else the rest of the file, and whether the file ends there."""
    file.seek(offset)
    target_size = min(BLOCK_BYTES, file_size - offset)
    block = file.read(target_size)
    # Read enough lines that a quoted cell that starts in the first line also ends in this block.
    while len(block) == target_size < file_size - offset and not _has_lines(block, MAX_CELL_LINE_COUNT + 2):
        if len(block) - max(block.rfind(b"\n"), block.rfind(b"\r")) > MAX_LINE_BYTES:
            raise DataError(
                f"{path} has a line of over 1 MiB.",
                f"{abbreviate_file_name(path)} has a line of over 1 MiB",
                hint="Check that it is a table, or save such wide data as .npy.",
            )
        target_size = min(target_size + BLOCK_BYTES, file_size - offset)
        block += file.read(target_size - len(block))
    if len(block) < target_size or target_size == file_size - offset:
        return block, True
    # A CR at the very end may be half of a CRLF.
    return block[: max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1], False


def count_line_bytes(block: bytes, line_count: int) -> int:
    """Return the length in bytes of the first `line_count` lines of `block`."""
    return sum(map(len, block.splitlines(keepends=True)[:line_count]))


def split_cells(line: str, delimiter: str) -> list[str]:
    """Return the cells of `line`. If a quote is unclosed, the last cell ends with a line break."""
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line + "\n"], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


def iterate_records(lines: Sequence[str], delimiter: str, column_count: int) -> Iterator[tuple[int, list[str] | None]]:
    """Yield the index of each record's first line and its cells, or `None` in place of the cells for an unclosed quote.

    With a single `csv.reader`, the unclosed quote of a truncated line would consume all following lines.
    """
    index = 0
    while index < len(lines):
        cells = split_cells(lines[index], delimiter)
        if cells[-1].endswith("\n"):
            record, line_count = _parse_multiline_record(
                lines[index : index + MAX_CELL_LINE_COUNT], delimiter, column_count
            )
            yield index, record
            index += line_count
        else:
            yield index, cells
            index += 1


def is_single_record(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether all `lines` belong to one record, whose last quote may be unclosed."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        return len(list(reader)) == 1
    except csv.Error:
        return False


def _parse_multiline_record(lines: Sequence[str], delimiter: str, column_count: int) -> tuple[list[str] | None, int]:
    """Return the cells and line count of the record that starts `lines`, or (None, 1) if it is malformed."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None, 1
    return (cells, reader.line_num) if len(cells) == column_count else (None, 1)


def _has_lines(block: bytes, line_count: int) -> bool:
    return block.count(b"\n") >= line_count or block.count(b"\r") >= line_count
