"""Distinguishes class labels from other targets without using a model."""

import numpy as np

from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples
from model_runtime.spec import IGNORE_INDEX, VOID_LABEL

MAX_CLASS_COUNT = 4096


def infer_class_labels(y: Array) -> Array | None:
    """Return `y` as class labels if it has one small integer per sample and the values repeat; otherwise `None`.

    An unlabelled sample gets `IGNORE_INDEX`. The loss is not known yet, so a sample counts as unlabelled if its label
    is `IGNORE_INDEX`, or is `VOID_LABEL` while every class is below `VOID_LABEL - 1`.
    """
    if y.size != len(y) or not IGNORE_INDEX <= float(y.min()) <= float(y.max()) < MAX_CLASS_COUNT:
        return None
    labels = y.ravel().astype(np.int64)
    if (labels != y.ravel()).any():
        return None
    if labels[labels != VOID_LABEL].max(initial=0) < VOID_LABEL - 1:
        labels[labels == VOID_LABEL] = IGNORE_INDEX
    labelled = labels[labels != IGNORE_INDEX]
    if not len(labelled) or labelled.min() < 0 or 2 * len(np.unique(labelled)) > len(labelled):
        return None
    return labels


def get_classes(labels: Array) -> Array:
    """Return the sorted classes in a result of `infer_class_labels`."""
    return np.unique(labels[labels != IGNORE_INDEX])


def require_class_labels(pool: Samples, purpose: str, hint: str) -> Array:
    labels = infer_class_labels(pool.y)
    if labels is None:
        raise CoveyError(
            f"{purpose} needs class labels, but y in {pool.source} is not one integer from 0 to "
            f"{MAX_CLASS_COUNT - 1} per sample, with repeated values.",
            hint=hint,
        )
    return labels


def group_rows_by_value(values: Array, row_indices: Array) -> list[Array]:
    """Group `row_indices` by their entry in `values`, in ascending order of that entry."""
    _, sizes = np.unique(values[row_indices], return_counts=True)
    return np.split(row_indices[np.argsort(values[row_indices], kind="stable")], np.cumsum(sizes)[:-1])
