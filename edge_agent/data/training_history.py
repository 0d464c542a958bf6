"""Records which rows of a data log have been in the training part in this run, so that none is used for scoring.

An independent sample never changes part, but editing a log can move a held-out range onto rows that were trained on.
"""

import json
import math
import time
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from model_runtime.data import Array, Samples
from model_runtime.digests import compute_sequence_digests
from model_runtime.holdout import compute_holdout_keys, find_logs, limit_held_out_fraction
from model_runtime.readers.file_samples import SkipReason
from model_runtime.sliding_windows import SlidingWindowArray

MAX_DIGEST_COUNT = 1 << 18
"""Only the lowest digests are kept, which are a uniform sample of the rows."""
_SEQUENCE_LENGTH = 16
"""A row is also identified by this many consecutive rows, for sensors whose values recur."""
_MAX_RECURRING_FRACTION = 0.001
_MARGIN_SPACINGS = 4
"""The margin that is excluded around a matching row, as a multiple of the mean distance between recorded rows.

It applies once there are `MAX_DIGEST_COUNT` digests, so that only some rows are recorded.
"""
_WRITE_INTERVAL_S = 600.0


class TrainingHistory:
    def __init__(self, saved_state: bytes = b"", write: Callable[[bytes, bool], bool] = lambda *_: True) -> None:
        """`write(content, is_required)` returns whether it wrote. A required write ignores the write budget."""
        self._write = write
        self._run_id: str | None = None
        self._is_complete = True
        self._digests: Array = np.empty(0, np.uint32)
        self._is_dirty = False
        self._next_write_time = -math.inf
        self.is_restored = bool(saved_state) and saved_state[:4] == zlib.crc32(saved_state[4:]).to_bytes(4, "big")
        if self.is_restored:
            header, _, digests = saved_state[4:].partition(b"\n")
            self._run_id, self._is_complete = json.loads(header)
            self._digests = np.frombuffer(digests, "<u4")

    def reset(self, run_id: str | None, *, is_complete: bool = True) -> None:
        """Start an empty history for `run_id`, or for the next job's run if that is None.

        Without `is_complete`, no sample is used for scoring in that run.
        """
        self._run_id = run_id
        self._is_complete = is_complete
        self._digests = np.empty(0, np.uint32)
        self._next_write_time = -math.inf
        self._save_state(is_required=True)

    def begin_run(self, run_id: str) -> bool:
        """Call before each job. Return whether a history was discarded, so that the data must be split again."""
        if self._run_id is None:
            self._run_id = run_id
            self._save_state(is_required=True)
        elif run_id != self._run_id:
            is_discarded = len(self._digests) > 0 or not self._is_complete
            self.reset(run_id)
            return is_discarded
        self._save_if_due()
        return False

    def flush(self) -> None:
        if self._is_dirty:
            self._save_state(is_required=True)

    def exclude_trained(self, samples: Samples, held_out_fraction: float) -> Samples:
        """Record the training part of `samples`, and remove previously trained samples from the held-out part."""
        logs = find_logs(samples.x) if self._is_complete and samples.holdout_keys is None else []
        if self._is_complete and not logs:
            return samples
        keys = compute_holdout_keys(samples.x, samples.y, logs) if logs else np.array(samples.get_holdout_keys())
        is_below = keys < limit_held_out_fraction(held_out_fraction, max(len(samples), samples.peak_sample_count))
        is_excluded = is_below[:, 0]
        if logs:
            is_excluded = is_excluded & self._record_logs(logs, ~is_below.any(1), is_below[:, 0])
        keys[is_excluded] = 1, 0
        skipped = dict(samples.skipped)
        if is_excluded.any():
            skip_reason = SkipReason.ALREADY_TRAINED if self._is_complete else SkipReason.HISTORY_UNKNOWN
            skipped[skip_reason] = int(is_excluded.sum())
        return replace(samples, holdout_keys=keys, skipped=skipped)

    def _record_logs(
        self, logs: list[tuple[Array, SlidingWindowArray]], is_training: Array, is_held_out: Array
    ) -> Array:
        """Record the training windows' rows. Return a mask of the samples with a row that has left the training set."""
        window = logs[0][1].shape[2]
        rows = np.concatenate([log.row_digests for _, log in logs])
        log_starts = np.cumsum([0] + [len(log.row_digests) for _, log in logs[:-1]])
        starts = np.zeros(len(is_training), np.int64)
        is_window = np.zeros(len(is_training), bool)
        for (indices, log), log_start in zip(logs, log_starts, strict=True):
            starts[indices] = log_start + log.starts
            is_window[indices] = True
        is_training_row = _mark_ranges(starts[is_window & is_training], window, len(rows))
        is_held_out_row = _mark_ranges(starts[is_window & is_held_out], window, len(rows))
        sequences = compute_sequence_digests(rows, _SEQUENCE_LENGTH)
        is_training_sequence = _count_in_ranges(is_training_row, _SEQUENCE_LENGTH) == _SEQUENCE_LENGTH
        current = np.concatenate([rows[is_training_row], sequences[is_training_sequence]])
        current.sort()
        # A digest that is still in the training part recurs in the data, and so identifies no row.
        removed = self._digests[~_find_members(self._digests, current)]
        margin = 0
        if len(self._digests) == MAX_DIGEST_COUNT:
            margin = int(_MARGIN_SPACINGS * 2**32 / int(self._digests[-1]))
        matches = np.flatnonzero(_find_members(sequences, removed))
        is_trained_row = _mark_ranges(matches - margin, _SEQUENCE_LENGTH + 2 * margin, len(rows))
        held_out_rows = rows[is_held_out_row]
        if len(removed) and _find_members(held_out_rows, current).sum() <= _MAX_RECURRING_FRACTION * len(held_out_rows):
            matches = np.flatnonzero(_find_members(rows, removed))
            is_trained_row |= _mark_ranges(matches - margin, 1 + 2 * margin, len(rows))
        is_first = np.diff(current, prepend=current[:1] + np.uint32(1)) != 0
        digests = np.union1d(self._digests, current[is_first][:MAX_DIGEST_COUNT])[:MAX_DIGEST_COUNT]
        self._is_dirty |= not np.array_equal(digests, self._digests)
        self._digests = digests
        self._save_if_due()
        return np.asarray(is_window & (_count_in_ranges(is_trained_row, window)[starts] > 0))

    def _save_if_due(self) -> None:
        if self._is_dirty and time.monotonic() >= self._next_write_time:
            self._save_state(is_required=self._next_write_time == -math.inf)

    def _save_state(self, *, is_required: bool) -> None:
        header = json.dumps([self._run_id, self._is_complete]).encode()
        content = header + b"\n" + self._digests.astype("<u4").tobytes()
        self._is_dirty = not self._write(zlib.crc32(content).to_bytes(4, "big") + content, is_required)
        if len(self._digests):
            self._next_write_time = time.monotonic() + _WRITE_INTERVAL_S


def _find_members(values: Array, sorted_values: Array) -> Array:
    """Return whether each of `values` is in `sorted_values`."""
    is_member = np.zeros(len(values), bool)
    if len(sorted_values):
        candidates = np.flatnonzero(values <= sorted_values[-1])
        indices = np.searchsorted(sorted_values, values[candidates])
        is_member[candidates] = sorted_values[indices] == values[candidates]
    return is_member


def _mark_ranges(starts: Array, length: int, row_count: int) -> Array:
    """Return whether each of `row_count` rows is among the `length` rows from one of `starts`."""
    changes = np.zeros(row_count + 1, np.int32)
    np.add.at(changes, starts.clip(0, row_count), 1)
    np.add.at(changes, (starts + length).clip(0, row_count), -1)
    return np.cumsum(changes[:-1], dtype=np.int32) > 0


def _count_in_ranges(is_marked: Array, length: int) -> Array:
    """Return the number of marked rows in each range of `length` consecutive rows."""
    totals = np.zeros(len(is_marked) + 1, np.int32)
    np.cumsum(is_marked, out=totals[1:])
    return totals[length:] - totals[:-length]
