"""Defines the sliding windows over one log, and their holdout keys.

Trimming a log (deleting its first rows) shifts every window, so the held-out part is defined on rows. A row begins a
held-out segment of `_SEGMENT_WINDOW_COUNT` window lengths if the digest of the `_CONTEXT_ROW_COUNT` rows that end with
it is low enough. A window inside a segment is held out, and a window that overlaps one is not trained on. The decision
depends only on earlier rows, so neither appending nor trimming can begin a segment among rows that were trained on.
"""

from functools import cached_property

import numpy as np

from model_runtime.digests import GOLDEN_RATIO_STEP, Digests, compute_digests, mix_bits, to_unit_interval
from model_runtime.lazy_array import Array, LazyArray

_SEGMENT_WINDOW_COUNT = 4
_CONTEXT_ROW_COUNT = 16
"""This many rows distinguish positions even if a sensor has few distinct values. It must be a power of two."""
_LONG_LOG_SEGMENT_COUNT = 10


class SlidingWindowArray(LazyArray):
    """Windows of shape (column_count, window_length), which are copied from the log only when they are indexed."""

    def __init__(
        self, table: Array, start_indices: Array, window_length: int, timestamps_s: Array | None = None
    ) -> None:
        """`timestamps_s` is the time of each row of `table`, if the log has a time column."""
        super().__init__((len(start_indices), table.shape[1], window_length), table.dtype)
        self._table = table
        self.starts = start_indices
        self._timestamps_s = timestamps_s
        self._segment_row_count = _SEGMENT_WINDOW_COUNT * window_length

    def fetch_rows(self, row_indices: Array) -> Array:
        view = np.lib.stride_tricks.sliding_window_view(self._table, self.shape[2], axis=0)
        return np.ascontiguousarray(view[self.starts[row_indices]])

    def load_into_memory(self) -> Array:
        return self.as_array()

    @cached_property
    def row_digests(self) -> Digests:
        """The digest of each row of the log."""
        return compute_digests(self._table)

    @cached_property
    def short_log_key(self) -> float | None:
        """A key for the whole log, from its first window. None if the log is long enough to contain a segment."""
        if len(self._table) >= self._segment_row_count:
            return None
        return float(to_unit_interval(compute_digests(self[:1]))[0])

    @cached_property
    def holdout_keys(self) -> Array:
        """The keys of each window, as `model_runtime.holdout` defines them."""
        window_length = self.shape[2]
        row_keys = self._compute_row_keys()
        covering_count = self._segment_row_count - window_length + 1
        covering = _compute_trailing_minimum(row_keys, covering_count)[self.starts]
        overlapping = _compute_trailing_minimum(row_keys, self._segment_row_count + window_length - 1)[
            self.starts + window_length - 1
        ]
        # The minimum of n uniform keys has the distribution function 1 - (1 - key)**n, which makes it uniform again.
        keys = 1 - (1 - np.stack([covering, overlapping], 1).astype(np.float64)) ** covering_count
        if len(self._table) >= _LONG_LOG_SEGMENT_COUNT * self._segment_row_count:
            # These rows may continue a segment that began in rows that have been trimmed, or in the previous file.
            keys[self.starts < self._segment_row_count + _CONTEXT_ROW_COUNT, 1] = 0
        return np.asarray(keys, np.float32)

    def _compute_row_keys(self) -> Array:
        """Return a key in [0, 1] for each row. A row whose key is 1 never begins a segment."""
        digests = self.row_digests
        is_constant = np.ones(len(digests), bool)
        span = 1
        while span < _CONTEXT_ROW_COUNT:
            is_constant = is_constant[span:] & is_constant[:-span] & (digests[span:] == digests[:-span])
            digests = mix_bits(digests[span:] + GOLDEN_RATIO_STEP * digests[:-span])
            span *= 2
        keys = np.ones(len(self._table), np.float32)
        first_row = _CONTEXT_ROW_COUNT - 1
        # Only timestamps distinguish the rows of a sensor whose value is constant.
        if self._timestamps_s is None:
            keys[first_row:] = np.where(is_constant, 1, to_unit_interval(digests))
        else:
            milliseconds = np.rint(self._timestamps_s[first_row:][is_constant] * 1000) % 2**32
            digests[is_constant] = mix_bits(digests[is_constant] + milliseconds.astype(np.uint32))
            keys[first_row:] = to_unit_interval(digests)
        return keys


def _compute_trailing_minimum(values: Array, length: int) -> Array:
    """Return, for each index, the minimum of the at most `length` values that end there."""
    minimum = values.copy()
    span = 1
    while span < length:
        step = min(span, length - span)
        minimum[step:] = np.minimum(minimum[step:], minimum[:-step])
        span += step
    return minimum
