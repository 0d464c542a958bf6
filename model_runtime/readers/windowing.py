"""Computes the start rows of a log's windows, and the statistics of its events."""

import numpy as np

from model_runtime.data import Array
from model_runtime.event_stats import EventStats
from model_runtime.layout import Layout
from model_runtime.spec import IGNORE_INDEX

_GAP_INTERVAL_RATIO = 2.5
_MAX_EVENT_LABELS = 4096
_REFERENCE_INTERVAL_COUNT = 100
"""The median interval is computed from only this many intervals, so that appended rows do not move earlier windows."""


def find_time_gaps(timestamps_s: Array, layout: Layout) -> Array:
    """Return whether there is a gap between each row and the next. A decreasing timestamp is also a gap."""
    intervals = np.diff(timestamps_s)
    max_interval = layout.gap_seconds
    if max_interval is None:
        positive_intervals = np.sort(intervals[np.flatnonzero(intervals > 0)[:_REFERENCE_INTERVAL_COUNT]])
        max_interval = (
            _GAP_INTERVAL_RATIO * positive_intervals[(len(positive_intervals) - 1) // 2]
            if len(positive_intervals)
            else 0
        )
    # Unix time in float64 is precise only to a fraction of a microsecond.
    return np.asarray((intervals < 0) | (intervals > max_interval + 1e-6))


def compute_window_starts(is_boundary: Array, window_length: int, stride: int) -> tuple[Array, int]:
    """Return the first row of each window, and the number of rows in runs that are shorter than `window_length`.

    A run is a sequence of consecutive rows without a boundary. `is_boundary[i]` is whether there is a boundary between
    rows i and i + 1.
    """
    edges = np.concatenate([[0], np.flatnonzero(is_boundary) + 1, [len(is_boundary) + 1]])
    lengths = np.diff(edges)
    window_counts = np.maximum(0, (lengths - window_length) // stride + 1)
    indices_in_run = np.arange(window_counts.sum()) - np.repeat(np.cumsum(window_counts) - window_counts, window_counts)
    return np.repeat(edges[:-1], window_counts) + indices_in_run * stride, int(lengths[window_counts == 0].sum())


def compute_event_stats(labels: Array | None, is_boundary: Array, window_length: int) -> dict[int, EventStats]:
    """Return the statistics of each label's events, or an empty dict unless `labels` could be classes.

    An event also ends between rows i and i + 1 if `is_boundary[i]`.
    """
    if labels is None or labels.dtype.kind == "f":
        return {}
    starts = np.concatenate([[0], np.flatnonzero(is_boundary | (np.diff(labels) != 0)) + 1])
    lengths = np.diff(starts, append=len(labels))
    values, event_counts = np.unique(labels[starts], return_counts=True)
    if len(values) > _MAX_EVENT_LABELS:
        return {}
    lengths_by_label = np.split(lengths[np.argsort(labels[starts])], np.cumsum(event_counts)[:-1])
    return {
        label: EventStats(len(group), int(group.max()), int(group.sum()), int(group[group < window_length].sum()))
        for label, group in zip(values.tolist(), lengths_by_label, strict=True)
        if label != IGNORE_INDEX
    }
