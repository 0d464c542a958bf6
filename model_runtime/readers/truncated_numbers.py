"""Finds numbers that a power failure truncated in the middle of a log, where the logger continued after the reboot.

Such a line is well formed, so only its neighbours reveal the truncation. A value is reported only if it is rare and
matches the pattern everywhere that it occurs, so a column that really contains both 1 and 10 is unaffected.
"""

import numpy as np

from model_runtime.data import Array
from model_runtime.readers.last_line import MIN_PATTERN_ROW_COUNT

_NEIGHBOUR_OFFSETS = (*range(-1, -MIN_PATTERN_ROW_COUNT - 1, -1), 1)
_MAX_OCCURRENCE_COUNT = 2


def find_truncated_values(column: Array) -> Array:
    """Return the indices of integers that are the leading digits of each neighbour, as 10 is among 1013.2 and 1014."""
    indices = _find_jumps(column, is_rise=False)
    indices = indices[column[indices] % 1 == 0]
    for offset in _NEIGHBOUR_OFFSETS:
        neighbours = column[_get_neighbour_indices(indices, offset, len(column))]
        extra_digits = _count_digits(neighbours) - _count_digits(column[indices])
        indices = indices[(extra_digits > 0) & (np.trunc(neighbours / 10**extra_digits) == column[indices])]
    return _exclude_ordinary_values(column, indices)


def find_concatenated_values(column: Array) -> Array:
    """Return the indices of values that are in their neighbours' range except for a repeat of their leading digits.

    An example is 101013.2 between 1013.1 and 1014: the truncated cell 10 was continued by the next line's first cell.
    """
    indices = _find_jumps(column, is_rise=True)
    digit_counts = _count_digits(column[indices - 1])
    prefixes, remainders = np.divmod(column[indices].astype(np.float64), 10**digit_counts)
    leading_digits = remainders // 10 ** (digit_counts - _count_digits(prefixes))
    is_repeat = (prefixes > 0) & (leading_digits == prefixes)
    indices = indices[is_repeat]
    remainders = remainders[is_repeat]
    neighbours = np.array(
        [column[_get_neighbour_indices(indices, offset, len(column))] for offset in _NEIGHBOUR_OFFSETS]
    )
    is_in_range = (neighbours.min(0) <= remainders) & (remainders <= neighbours.max(0))
    indices = indices[is_in_range]
    # In a column with real spikes, some match the pattern by chance.
    is_outlier = column[indices] / 5 > np.delete(column, indices).max(initial=0)
    return _exclude_ordinary_values(column, indices[is_outlier])


def _find_jumps(column: Array, *, is_rise: bool) -> Array:
    """Return the indices whose magnitude is at least 1, and differs over fivefold from the preceding one's."""
    magnitudes = np.abs(column)
    previous = magnitudes[MIN_PATTERN_ROW_COUNT - 1 : -1]
    current = magnitudes[MIN_PATTERN_ROW_COUNT:]
    smaller, larger = (previous, current) if is_rise else (current, previous)
    return np.flatnonzero((smaller >= 1) & (larger / 5 > smaller)) + MIN_PATTERN_ROW_COUNT


def _get_neighbour_indices(indices: Array, offset: int, row_count: int) -> Array:
    """Return `indices + offset`, with the preceding row in place of any index past the last row."""
    return np.where(indices + offset < row_count, indices + offset, indices - 1)


def _count_digits(values: Array) -> Array:
    """Return the number of digits in the integer part of each of `values`."""
    return np.asarray(np.floor(np.log10(np.maximum(np.abs(values), 1), dtype=np.float64)) + 1)


def _exclude_ordinary_values(column: Array, indices: Array) -> Array:
    """Return those `indices` whose value occurs only at `indices`, and at most `_MAX_OCCURRENCE_COUNT` times."""
    if not len(indices):
        return indices
    values, counts = np.unique(column[indices], return_counts=True)
    ordinary_values = np.concatenate([np.delete(column, indices), values[counts > _MAX_OCCURRENCE_COUNT]])
    return indices[~np.isin(column[indices], ordinary_values)]
