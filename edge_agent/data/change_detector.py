"""Tracks a device's era, which is the number of times that most of its data has been replaced.

At the start of an era, a few evenly spaced samples are fingerprinted. A later check reads only those, at their last
known positions. The whole dataset is searched only if most are missing, since they may just have moved.
"""

import json
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from model_runtime.data import DataError, Samples
from model_runtime.file_index import FileIndex

_FINGERPRINT_COUNT = 64
_SIGNIFICANT_GROWTH_RATIO = 1.25
_VALUE_CHUNK_SIZE = 1 << 16
_MAX_CANDIDATE_FILES = 4
"""The maximum number of files that are checked among those with the same ID, and so the same first sample."""


class _SampleFingerprint(NamedTuple):
    """Identifies one sample. The fields are stored by position."""

    checksum: int
    file_id: float
    """The ID of the sample's file, which does not change when other files are added or deleted."""
    row_offset: int


class DataChangeDetector:
    def __init__(self, saved_state: bytes = b"", save_state: Callable[[bytes], None] = lambda _: None) -> None:
        self.era = 0
        self._layout_checksum = 0
        self._sample_count = 0
        self._save_state = save_state
        self._fingerprints: list[_SampleFingerprint] = []
        if saved_state and saved_state[:4] == _compute_checksum(saved_state[4:]):
            self.era, self._layout_checksum, self._sample_count, saved_fingerprints = json.loads(saved_state[4:])
            self._fingerprints = [_SampleFingerprint(*fingerprint) for fingerprint in saved_fingerprints]

    def update_era(self, samples: Samples, layout_json: str = "") -> int:
        """Return the era of `samples`. A new `layout_json` only reinterprets the files, so it begins no era."""
        index = _FingerprintIndex(samples)
        layout_checksum = zlib.crc32(layout_json.encode())
        if self._fingerprints and layout_checksum == self._layout_checksum:
            match_count = sum(map(index.contains_fingerprint, self._fingerprints))
            if self._is_replaced(match_count, len(samples)):
                moved = index.find_fingerprints({fingerprint.checksum for fingerprint in self._fingerprints})
                self._fingerprints = [
                    moved.get(fingerprint.checksum, fingerprint) for fingerprint in self._fingerprints
                ]
                match_count = sum(map(index.contains_fingerprint, self._fingerprints))
            if self._is_replaced(match_count, len(samples)):
                self.era += 1
            # After significant growth, fingerprint the new samples too, so that their replacement is detected.
            elif match_count < len(self._fingerprints) or len(samples) < _SIGNIFICANT_GROWTH_RATIO * self._sample_count:
                return self.era
        self._layout_checksum = layout_checksum
        self._sample_count = len(samples)
        self._fingerprints = index.create_fingerprints()
        content = json.dumps([self.era, self._layout_checksum, self._sample_count, self._fingerprints]).encode()
        self._save_state(_compute_checksum(content) + content)
        return self.era

    def _is_replaced(self, match_count: int, sample_count: int) -> bool:
        """Return whether most of the old samples are gone and most of the current ones are new."""
        remaining_fraction = match_count / len(self._fingerprints)
        return remaining_fraction < 0.5 and remaining_fraction * self._sample_count < 0.5 * sample_count


class _FingerprintIndex:
    def __init__(self, samples: Samples) -> None:
        file_index = samples.file_index or FileIndex.from_sample_count(len(samples))
        self._samples = samples
        self._sample_counts = file_index.sample_counts
        self._file_ids = file_index.file_ids
        self._start_rows = np.cumsum(file_index.sample_counts) - file_index.sample_counts

    def create_fingerprints(self) -> list[_SampleFingerprint]:
        sample_count = len(self._samples)
        fingerprint_count = min(_FINGERPRINT_COUNT, sample_count)
        rows = [(2 * index + 1) * sample_count // (2 * fingerprint_count) for index in range(fingerprint_count)]
        return [
            self._create_fingerprint(checksum, row)
            for row in rows
            for checksum in self._compute_row_checksums(row, row + 1)
        ]

    def contains_fingerprint(self, fingerprint: _SampleFingerprint) -> bool:
        file_numbers = np.flatnonzero(self._file_ids == fingerprint.file_id)[:_MAX_CANDIDATE_FILES]
        rows = (
            int(self._start_rows[file_number]) + fingerprint.row_offset
            for file_number in file_numbers
            if fingerprint.row_offset < self._sample_counts[file_number]
        )
        return any(fingerprint.checksum in self._compute_row_checksums(row, row + 1) for row in rows)

    def find_fingerprints(self, checksums: set[int]) -> dict[int, _SampleFingerprint]:
        """Find the samples with `checksums`.

        A single-sample file, such as an image, is identified by its ID instead.
        """
        matches = {}
        for file_number in np.flatnonzero(self._sample_counts > 1):
            start = int(self._start_rows[file_number])
            for row, checksum in enumerate(
                self._compute_row_checksums(start, start + int(self._sample_counts[file_number])), start
            ):
                if checksum in checksums and checksum not in matches:
                    matches[checksum] = self._create_fingerprint(checksum, row)
        return matches

    def _create_fingerprint(self, checksum: int, row: int) -> _SampleFingerprint:
        file_number = np.searchsorted(self._start_rows, row, "right") - 1
        return _SampleFingerprint(
            checksum, float(self._file_ids[file_number]), row - int(self._start_rows[file_number])
        )

    def _compute_row_checksums(self, start: int, stop: int) -> Iterator[int]:
        x = self._samples.x
        y = self._samples.y
        rows_per_chunk = max(1, _VALUE_CHUNK_SIZE * len(x) // max(1, x.size))
        for chunk_start in range(start, stop, rows_per_chunk):
            rows = slice(chunk_start, min(chunk_start + rows_per_chunk, stop))
            try:
                # Hash as float32, because adding a file may widen the dtype of the whole dataset.
                parts = [
                    np.ascontiguousarray(part[rows], np.float32).reshape(rows.stop - chunk_start, -1) for part in (x, y)
                ]
            except DataError:  # Training reports an unreadable sample if it uses it.
                continue
            for inputs, targets in zip(*parts, strict=True):
                yield zlib.crc32(targets, zlib.crc32(inputs))


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "big")
