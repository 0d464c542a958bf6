"""Reads one CSV or TSV file, which may be a log that is still growing."""

import copy
import os
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from model_runtime.data import Array, DataError, NoDataError
from model_runtime.file_index import compute_file_id
from model_runtime.layout import Layout
from model_runtime.readers import windowing
from model_runtime.readers.file_samples import MAX_UNKNOWN_LABEL_COUNT, FileSamples, SkipReason
from model_runtime.readers.files import (
    FileStat,
    abbreviate_file_name,
    create_data_changed_error,
    create_empty_file_error,
    create_open_error,
)
from model_runtime.readers.header import TableHeader, find_header
from model_runtime.readers.last_line import CONTEXT_LINE_COUNT, has_truncated_decimals, is_complete_line
from model_runtime.readers.lines import count_line_bytes, decode_lines, is_single_record, read_block, split_cells
from model_runtime.readers.table_parser import ParsedRows, TableParser, get_required_columns
from model_runtime.readers.truncated_numbers import find_concatenated_values, find_truncated_values
from model_runtime.sliding_windows import SlidingWindowArray

_CHECKSUM_SPAN_BYTES = 1 << 16
_MAX_CORRUPT_COUNT = 2
_MAX_CORRUPT_FRACTION = 0.05
"""Invalid rows beyond both limits indicate a systematic error, and skipping them would bias the remaining data."""


@dataclass
class _AccumulatedRows:
    """The rows parsed so far. Each list has one array per block until `merge_blocks` is called."""

    features: list[Array] = field(default_factory=list)
    labels_and_times: list[Array] = field(default_factory=list)
    """The label and time columns, which need float64 precision."""
    line_numbers: list[Array] = field(default_factory=list)
    dropped_line_numbers: list[Array] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    first_errors: dict[str, DataError] = field(default_factory=dict)
    unknown_label_counts: Counter[str] = field(default_factory=Counter)
    truncated_line_numbers: list[int] = field(default_factory=list)
    """The line numbers of rows that were parsed successfully, but are truncated."""

    def add(self, parsed: ParsedRows, feature_count: int) -> None:
        self.features.append(parsed.values[:, :feature_count].astype(np.float32))
        self.labels_and_times.append(parsed.values[:, feature_count:].copy())
        self.line_numbers.append(parsed.line_numbers.astype(np.int32))
        self.dropped_line_numbers.append(parsed.dropped_line_numbers)
        self.skipped += parsed.skipped
        label_counts = self.unknown_label_counts + parsed.unknown_label_counts
        self.unknown_label_counts = Counter(dict(label_counts.most_common(MAX_UNKNOWN_LABEL_COUNT)))
        self.first_errors = parsed.first_errors | self.first_errors

    def merge_blocks(self) -> None:
        for blocks in (self.features, self.labels_and_times, self.line_numbers, self.dropped_line_numbers):
            non_empty = [block for block in blocks if len(block)] or blocks[:1]
            blocks[:] = [np.concatenate(non_empty)] if len(non_empty) > 1 else non_empty

    def drop_truncated(self, indices: Array) -> None:
        """Remove and count the rows at `indices`. Call `merge_blocks` first."""
        if len(indices):
            self.dropped_line_numbers[0] = np.union1d(self.dropped_line_numbers[0], self.line_numbers[0][indices])
            self.skipped[SkipReason.TRUNCATED_LINES] += len(indices)
            for blocks in (self.features, self.labels_and_times, self.line_numbers):
                blocks[0] = np.delete(blocks[0], indices, 0)

    def shallow_copy(self) -> "_AccumulatedRows":
        return _AccumulatedRows(*map(copy.copy, vars(self).values()))


class _BlockChecksum(NamedTuple):
    offset: int
    size: int
    crc: int

    def matches(self, file: BinaryIO) -> bool:
        return zlib.crc32(os.pread(file.fileno(), self.size, self.offset)) == self.crc


class TableReader:
    """Parses only the appended lines if the file has only grown. After an error, create a new reader."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._layout = layout
        self._reset()

    def _reset(self) -> None:
        self._parser: TableParser | None = None
        self._last_file_state: tuple[FileStat, int] | None = None
        self._rows = _AccumulatedRows()
        self._offset = 0
        self._line_number = 1
        self._recent_lines: list[str] = []
        self._cached_result: tuple[tuple[FileStat, bool], FileSamples] | None = None

    def read(self) -> FileSamples:
        try:
            with self._path.open("rb") as file:
                file_stat = FileStat.from_file(file.fileno())
                if not self._has_only_grown(file, file_stat):
                    self._reset()
                blocks: list[_BlockChecksum] = []
                pending_lines = self._parse_new_lines(file, file_stat.size, blocks)
                self._last_file_state = file_stat, self._compute_checksum(file)
                # A logger may append during the read. Any other write could mix lines of two versions of the file.
                if FileStat.from_file(file.fileno()).is_modified_since(file_stat) and not all(
                    block.matches(file) for block in blocks
                ):
                    raise create_data_changed_error(self._path)
        except OSError as error:
            raise create_open_error(self._path, error) from None
        if self._parser is None:
            return FileSamples(no_samples_error=create_empty_file_error(self._path))
        is_truncated = self._is_last_line_truncated(self._parser, pending_lines, file_stat)
        if self._cached_result is None or self._cached_result[0] != (file_stat, is_truncated):
            self._cached_result = (
                (file_stat, is_truncated),
                self._build_file_samples(self._add_pending_lines(self._parser, pending_lines, is_truncated)),
            )
        return self._cached_result[1]

    def _build_file_samples(self, rows: _AccumulatedRows) -> FileSamples:
        invalid_counts = {
            reason: rows.skipped[reason]
            for reason in rows.first_errors
            if reason in (SkipReason.CORRUPT_LINES, SkipReason.INVALID_CELLS)
        }
        if sum(invalid_counts.values()) > max(_MAX_CORRUPT_COUNT, _MAX_CORRUPT_FRACTION * len(rows.line_numbers[0])):
            raise rows.first_errors[max(invalid_counts, key=invalid_counts.__getitem__)]
        if not len(rows.line_numbers[0]):
            return FileSamples(
                skipped=rows.skipped,
                no_samples_error=self._create_no_rows_error(rows),
                unknown_label_counts=rows.unknown_label_counts,
            )
        file_samples = (
            self._build_window_samples(rows, self._layout.window)
            if self._layout.window
            else self._build_row_samples(rows)
        )
        return replace(file_samples, unknown_label_counts=rows.unknown_label_counts)

    def _has_only_grown(self, file: BinaryIO, file_stat: FileStat) -> bool:
        if self._last_file_state is None:
            return False
        previous_stat, checksum = self._last_file_state
        is_longer = file_stat.inode == previous_stat.inode and file_stat.size > previous_stat.size
        return (file_stat == previous_stat or is_longer) and self._compute_checksum(file) == checksum

    def _compute_checksum(self, file: BinaryIO) -> int:
        """Return a CRC of the first and last `_CHECKSUM_SPAN_BYTES` of the content that has been parsed."""
        length = min(_CHECKSUM_SPAN_BYTES, self._offset)
        checksum = 0
        for start in (0, self._offset - length):
            file.seek(start)
            checksum = zlib.crc32(file.read(length), checksum)
        return checksum

    def _parse_new_lines(self, file: BinaryIO, file_size: int, blocks: list[_BlockChecksum]) -> list[str]:
        """Parse up to `file_size`, and append each block's checksum to `blocks`.

        Return the lines that may be incomplete.
        """
        while True:
            block, is_end = read_block(file, self._path, self._offset, file_size)
            blocks.append(_BlockChecksum(self._offset, len(block), zlib.crc32(block)))
            lines = decode_lines(block)
            # The line after the last break is incomplete, and so is one whose CR may be the first half of a CRLF.
            complete_lines = lines[: -2 if is_end and block.endswith(b"\r") else -1]
            if self._parser is None:
                if is_end and not any(line.strip() for line in complete_lines):
                    return []
                header = find_header(self._path, complete_lines, get_required_columns(self._layout))
                self._parser = TableParser(self._path, self._layout, header)
                self._offset = count_line_bytes(block, header.line_number)
                self._line_number = header.line_number + 1
                continue
            parsed = self._parser.parse(complete_lines, self._line_number, is_last=False)
            self._rows.add(parsed, len(self._layout.columns))
            consumed_lines = lines[: parsed.consumed_line_count]
            pending_lines = lines[parsed.consumed_line_count :]
            self._rows.truncated_line_numbers += self._find_truncated_lines_before_headers(
                self._parser, consumed_lines, parsed.dropped_line_numbers
            )
            self._recent_lines = (self._recent_lines + consumed_lines[-CONTEXT_LINE_COUNT:])[-CONTEXT_LINE_COUNT:]
            self._offset += (
                len(block) if pending_lines == [""] and not is_end else count_line_bytes(block, len(consumed_lines))
            )
            self._line_number += len(consumed_lines)
            if is_end:
                self._rows.merge_blocks()
                return pending_lines

    def _is_last_line_truncated(self, parser: TableParser, pending_lines: list[str], file_stat: FileStat) -> bool:
        last_line = pending_lines[-1]
        closes_quoted_cell = len(pending_lines) > 1 and last_line.count('"') % 2
        if (
            closes_quoted_cell
            or last_line.startswith("#")
            or not last_line.replace(parser.header.delimiter, "").strip()
        ):
            return False
        return not is_complete_line(last_line, self._recent_lines, parser, file_stat)

    def _add_pending_lines(self, parser: TableParser, pending_lines: list[str], is_truncated: bool) -> _AccumulatedRows:
        """Return a copy of the rows with `pending_lines` added.

        `pending_lines` are parsed again on each read, and do not affect the state of `parser`.
        """
        rows = self._rows.shallow_copy()
        number_format = copy.copy(parser.number_format)
        rows.skipped += Counter({SkipReason.TRUNCATED_LINES: int(is_truncated)})
        parsed = parser.parse(pending_lines[:-1] if is_truncated else pending_lines, self._line_number, is_last=True)
        # A partly written record counts once, or the lines of its quoted cell could exceed `_MAX_CORRUPT_COUNT`.
        has_only_corrupt_lines = parsed.skipped[SkipReason.CORRUPT_LINES] and not len(parsed.values)
        if has_only_corrupt_lines and is_single_record(pending_lines, parser.header.delimiter):
            parsed.skipped[SkipReason.CORRUPT_LINES] = 1
        rows.add(parsed, len(self._layout.columns))
        rows.merge_blocks()
        rows.drop_truncated(self._find_truncated_rows(parser, rows))
        parser.number_format = number_format
        return rows

    def _find_truncated_lines_before_headers(
        self, parser: TableParser, lines: list[str], dropped_lines: Array
    ) -> list[int]:
        """Return the line numbers of truncated lines that precede a header, which a logger repeats when it restarts."""
        header = parser.header
        line_numbers = []
        for line_number in dropped_lines.tolist():
            index = line_number - self._line_number
            if header.column_names[-1] not in lines[index]:
                continue
            cells = split_cells(lines[index], header.delimiter)
            if TableHeader.from_cells(line_number, header.delimiter, cells).column_keys == header.column_keys:
                preceding = (self._recent_lines + lines[max(0, index - CONTEXT_LINE_COUNT) : index])[
                    -CONTEXT_LINE_COUNT:
                ]
                if preceding and has_truncated_decimals(preceding[-1], preceding[:-1], parser):
                    line_numbers.append(line_number - 1)
        return line_numbers

    def _find_truncated_rows(self, parser: TableParser, rows: _AccumulatedRows) -> Array:
        """Return the indices of the `rows` that were truncated, and then followed or continued by later lines."""
        indices = (
            [np.flatnonzero(np.isin(rows.line_numbers[0], rows.truncated_line_numbers))]
            if rows.truncated_line_numbers
            else []
        )
        columns = list(rows.features[0].T)
        if self._layout.label and not self._layout.classes:
            columns.append(rows.labels_and_times[0][:, 0])
        for column_index, column in zip(parser.column_indices, columns, strict=False):
            if column_index == 0:
                indices.append(find_concatenated_values(column))
            if column_index == len(parser.header.column_names) - 1:
                indices.append(find_truncated_values(column))
        return np.unique(np.concatenate([np.empty(0, np.int64), *indices]))

    def _create_no_rows_error(self, rows: _AccumulatedRows) -> DataError:
        if rows.first_errors:
            first_error = rows.first_errors[max(rows.first_errors, key=rows.skipped.__getitem__)]
            return DataError(f"No row can be used. {first_error.message}", first_error.summary, hint=first_error.hint)
        hint = "Its last line has no line break, so it may be truncated. If it is complete, add one."
        summary = f"{abbreviate_file_name(self._path)} has no rows yet"
        return NoDataError(f"{self._path} has no rows yet.", summary, hint=hint if rows.skipped else None)

    def _get_labels(self, rows: _AccumulatedRows) -> Array | None:
        if self._layout.label is None:
            return None
        labels = rows.labels_and_times[0][:, 0]
        are_integers = self._layout.classes or ((labels % 1 == 0).all() and np.abs(labels).max() < 2**53)
        return labels.astype(np.int64 if are_integers else np.float32)

    def _build_row_samples(self, rows: _AccumulatedRows) -> FileSamples:
        x = rows.features[0]
        return FileSamples(x, self._get_labels(rows), compute_file_id(x[0]), rows.skipped, rows.line_numbers[0])

    def _build_window_samples(self, rows: _AccumulatedRows, window_length: int) -> FileSamples:
        layout = self._layout
        line_numbers = rows.line_numbers[0]
        labels = self._get_labels(rows)
        boundaries_by_cause = {"dropped rows": np.diff(np.searchsorted(rows.dropped_line_numbers[0], line_numbers)) > 0}
        if layout.time:
            boundaries_by_cause["gaps in time (see [data] gap_seconds)"] = windowing.find_time_gaps(
                rows.labels_and_times[0][:, -1], layout
            )
        if labels is not None and layout.window_label != "last":
            boundaries_by_cause["changes of label (see [data] window_label)"] = np.diff(labels) != 0
        is_boundary = np.any(list(boundaries_by_cause.values()), 0)
        starts, unused_row_count = windowing.compute_window_starts(is_boundary, window_length, layout.effective_stride)
        event_stats = windowing.compute_event_stats(labels, is_boundary, window_length)
        skipped = rows.skipped + Counter({SkipReason.ROWS_OUTSIDE_WINDOWS: unused_row_count})
        if not len(starts):
            details = "".join(
                f" It has {mask.sum():,} {cause}." for cause, mask in boundaries_by_cause.items() if mask.any()
            )
            error = NoDataError(
                f"{self._path} has {len(line_numbers):,} rows, but no {window_length} consecutive rows for a "
                f"window.{details}",
                f"{abbreviate_file_name(self._path)} has no run of {window_length} rows for a window yet",
                hint="Log more rows, or lower [data] window.",
            )
            return FileSamples(skipped=skipped, no_samples_error=error, event_stats=event_stats)
        timestamps_s = rows.labels_and_times[0][:, -1] if layout.time else None
        x = SlidingWindowArray(rows.features[0], starts, window_length, timestamps_s).as_array()
        ends = starts + window_length - 1
        return FileSamples(
            x,
            None if labels is None else labels[ends],
            compute_file_id(x[0]),
            skipped,
            line_numbers[ends],
            event_stats=event_stats,
        )
