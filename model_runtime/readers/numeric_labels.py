"""Decides whether the numeric targets of a sample are classes or a quantity.

Class indices are used as the model's output indices. Class codes are other integers, such as 200 and 404.
"""

from dataclasses import dataclass

import numpy as np

from model_runtime.data import Array
from model_runtime.spec import IGNORE_INDEX, VOID_LABEL

MAX_CODE_COUNT = 20
MIN_SAMPLES_PER_CODE = 4
_MAX_INDEX_COUNT = 1000
_SMALL_CLASS_COUNT = 10
_MIN_CONSECUTIVE_QUANTITY = 5


@dataclass(frozen=True)
class NumericClasses:
    labels: tuple[int, ...]
    """The labels, in ascending order."""
    are_indices: bool
    """Whether each label can serve as the index of the model's output."""
    has_void_label: bool = False
    """Whether `VOID_LABEL` marks unlabelled samples."""


def infer_numeric_classes(y: Array) -> NumericClasses | None:
    """Return `None` unless `y` has one integer for each sample, and these look like class indices or class codes."""
    if y.size != len(y) or (y != np.rint(y.astype(np.float64))).any() or np.abs(y, dtype=np.float64).max() >= 2**53:
        return None
    values = np.unique(y).astype(np.int64)
    # `IGNORE_INDEX` and `VOID_LABEL` mark unlabelled samples only if there are also two or more class indices.
    indices = values[1:] if len(values) > 2 and values[0] == IGNORE_INDEX else values
    has_void_label = bool(len(indices) > 2 and indices[-2] + 1 < indices[-1] == VOID_LABEL)
    if has_void_label:
        indices = indices[:-1]
    if _are_indices(indices, is_float=y.dtype.kind == "f"):
        labels = tuple(range(indices[0], indices[-1] + 1))
        return NumericClasses(labels, are_indices=True, has_void_label=has_void_label)
    return NumericClasses(tuple(values.tolist()), are_indices=False) if _are_codes(values, len(y)) else None


def _are_indices(values: Array, *, is_float: bool) -> bool:
    """Return whether the sorted `values` look like class indices.

    Indices are below 10, or else fill at least half of their range. More than `MAX_CODE_COUNT` of them must have an
    integer dtype and start at 0 or 1.
    """
    if not 0 <= values[0] <= values[-1] < _MAX_INDEX_COUNT:
        return False
    if len(values) > MAX_CODE_COUNT and (is_float or values[0] > 1):
        return False
    return bool(values[-1] < _SMALL_CLASS_COUNT or 2 * len(values) > values[-1])


def _are_codes(values: Array, sample_count: int) -> bool:
    """Return whether the sorted `values` look like class codes, which are few, repeat, and do not form a scale.

    A scale is 5 or more mostly consecutive values, or more than 10 evenly spaced ones.
    """
    if not 2 <= len(values) <= min(MAX_CODE_COUNT, sample_count / MIN_SAMPLES_PER_CODE):
        return False
    steps = np.diff(values)
    is_evenly_spaced = 2 * (steps == steps.min()).sum() >= len(steps)
    min_scale_size = _MIN_CONSECUTIVE_QUANTITY if steps.min() == 1 else _SMALL_CLASS_COUNT + 1
    return not (is_evenly_spaced and len(values) >= min_scale_size)
