"""Assigns samples to the held-out set by their content, regardless of their position or file.

Each sample has two keys in [0, 1]. The sample is held out if the first is below the held-out fraction, and is excluded
from training if the second is. The keys differ only for the sliding windows of a log (a time series), where a training
window must not overlap a held-out window.
"""

from itertools import groupby
from typing import cast

import numpy as np

from model_runtime.digests import GOLDEN_RATIO_STEP, Digests, mix_bits, to_unit_interval
from model_runtime.lazy_array import Array, LazyArray, concatenate_rows, get_concatenated_arrays, get_digests, take_rows
from model_runtime.sliding_windows import SlidingWindowArray
from model_runtime.window_overlap import reconstruct_logs

MAX_HELD_OUT_COUNT = 2000
HOLDOUT_KEYS_ARRAY_NAME = "holdout_keys"
"""The name of the array in an `.npz` that stores the keys of windows that were extracted from their log."""
_MIN_CATEGORY_COUNT = 16
_MIN_SHORT_LOG_COUNT = 5


def has_windows(x: Array) -> bool:
    return bool(find_logs(x))


def find_logs(x: Array) -> list[tuple[Array, SlidingWindowArray]]:
    """Return the indices in `x` and the windows of each log, whether it was read as a log or as precomputed windows."""
    parts = get_concatenated_arrays(x)
    logs = []
    array_bounds = []
    arrays = []
    stop = 0
    for part in parts:
        start = stop
        stop += len(part)
        if isinstance(part, SlidingWindowArray):
            logs.append((np.arange(start, stop), cast(SlidingWindowArray, part)))
        elif not isinstance(part, LazyArray) or part.may_hold_windows:
            arrays.append(part)
            array_bounds.append((start, stop))
    if arrays and (reconstructed := reconstruct_logs(x if len(arrays) == len(parts) else concatenate_rows(arrays))):
        indices = np.concatenate([np.arange(*bounds) for bounds in array_bounds])
        logs += [(indices[rows], log) for rows, log in reconstructed]
    return logs


def compute_holdout_keys(x: Array, y: Array, logs: list[tuple[Array, SlidingWindowArray]] | None = None) -> Array:
    """Return the keys of the samples with inputs `x` and targets `y`, of shape (len(x), 2).

    `logs` is the result of `find_logs(x)`, if the caller has it.
    """
    logs = find_logs(x) if logs is None else logs
    if not logs:
        keys = _compute_sample_keys(list(get_concatenated_arrays(x)), None if y is x else y)
        return np.broadcast_to(keys[:, None], (len(x), 2))
    keys = np.full((len(x), 2), np.nan, np.float32)
    keys[np.concatenate([indices for indices, _ in logs])] = _compute_window_keys([log for _, log in logs])
    non_window_rows = np.flatnonzero(np.isnan(keys[:, 0]))
    if len(non_window_rows):
        keys[non_window_rows] = _compute_sample_keys(
            [take_rows(x, non_window_rows)], None if y is x else take_rows(y, non_window_rows)
        )[:, None]
    return keys


def limit_held_out_fraction(fraction: float, sample_count: int) -> float:
    """Return `fraction`, reduced so that at most about `MAX_HELD_OUT_COUNT` of `sample_count` samples are held out."""
    return min(fraction, MAX_HELD_OUT_COUNT / max(sample_count, 1))


def _compute_window_keys(logs: list[SlidingWindowArray]) -> Array:
    """Return the keys of all windows of `logs`.

    A log that is shorter than a held-out segment is assigned to one part as a whole. Such a log is held out only if
    there are `_MIN_SHORT_LOG_COUNT` of them, as with one file per recording, because a single one may be the remainder
    of a longer log that was trained on.
    """
    short_log_count = sum(log.short_log_key is not None for log in logs)
    keys = []
    for log in logs:
        whole_log_key = 1 if log.short_log_key is None else log.short_log_key
        limits = np.array([whole_log_key if short_log_count >= _MIN_SHORT_LOG_COUNT else 1, whole_log_key], np.float32)
        keys.append(np.minimum(log.holdout_keys, limits))
    return np.concatenate(keys)


def _compute_sample_keys(parts: list[Array], y: Array | None) -> Array:
    """Return one key for each sample of `parts`. Equal inputs share a key, unless they are categorical."""
    # Parts in memory are hashed together, since there may be one for each image.
    blocks: list[Array] = []
    for is_in_memory, group in groupby(parts, lambda part: isinstance(part, np.ndarray)):
        adjacent_parts = list(group)
        blocks += [concatenate_rows(adjacent_parts)] if is_in_memory else adjacent_parts
    digests = np.concatenate([get_digests(block) for block in blocks])
    rows = _find_categorical_rows(digests)
    if len(rows):
        category_digests = digests[rows] if y is None else mix_bits(digests[rows] + get_digests(take_rows(y, rows)))
        digests[rows] = category_digests + _count_preceding_copies(category_digests) * GOLDEN_RATIO_STEP
    return to_unit_interval(digests)


def _find_categorical_rows(digests: Digests) -> Array:
    """Return the indices of inputs that occur at least `_MIN_CATEGORY_COUNT` times, as with discrete features.

    Holding out every copy of such an input would prevent the whole fleet from learning it.
    """
    sorted_digests = np.sort(digests)
    shifted_digests = sorted_digests[_MIN_CATEGORY_COUNT - 1 :]
    frequent_digests = np.unique(shifted_digests[shifted_digests == sorted_digests[: len(shifted_digests)]])
    return np.flatnonzero(np.isin(digests, frequent_digests)) if len(frequent_digests) else np.empty(0, np.int64)


def _count_preceding_copies(digests: Digests) -> Digests:
    """Return how many equal digests precede each of `digests`."""
    sort_order = np.argsort(digests, kind="stable")
    sorted_digests = digests[sort_order]
    counts = np.empty_like(digests)
    counts[sort_order] = np.arange(len(digests)) - np.searchsorted(sorted_digests, sorted_digests)
    return counts
