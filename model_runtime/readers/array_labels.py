"""Converts between the labels that arrays store, as `[data] label_encoding` describes them, and class indices."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from model_runtime.data import Array, DataError
from model_runtime.layout import Layout
from model_runtime.lazy_array import delete_rows
from model_runtime.names import format_name_list
from model_runtime.readers.class_lookup import UNKNOWN_INDEX, ClassLookup
from model_runtime.readers.file_samples import MAX_UNKNOWN_LABEL_COUNT, FileSamples, SkipReason
from model_runtime.readers.files import abbreviate_file_name
from model_runtime.spec import IGNORE_INDEX


def convert_to_class_indices(path: Path, file_samples: FileSamples, layout: Layout) -> FileSamples:
    """Return `file_samples` with class indices in `y`, and without the samples whose label is not a class."""
    if layout.label_encoding is None or file_samples.x is None or file_samples.y is None:
        return file_samples
    if layout.label_encoding == "one-hot":
        if file_samples.y.ndim == 1:
            return file_samples
        return replace(file_samples, y=_convert_one_hot(path, file_samples.y[:], len(layout.classes)))
    if file_samples.y.size != len(file_samples.y):
        raise DataError(
            f'Each y in {path} has shape {file_samples.y.shape[1:]}, and [data] label_encoding = "value" expects one '
            "number.",
            f"{abbreviate_file_name(path)}: y is not one label for each sample",
            hint="Save one label for each sample.",
        )
    values, inverse, counts = np.unique(file_samples.y.ravel(), return_inverse=True, return_counts=True)
    names = [str(int(value)) if value % 1 == 0 else str(value) for value in values]
    lookup = ClassLookup(layout)
    indices = np.array([UNKNOWN_INDEX if index is None else index for index in map(lookup.find_index, names)])
    y = indices[inverse]
    unknown_rows = np.flatnonzero(y == UNKNOWN_INDEX)
    if not len(unknown_rows):
        return replace(file_samples, y=y)
    unknown_labels = {
        names[i]: int(counts[i]) for i in np.flatnonzero(indices == UNKNOWN_INDEX)[:MAX_UNKNOWN_LABEL_COUNT]
    }
    skipped: dict[str, int] = {SkipReason.UNKNOWN_LABELS: len(unknown_rows)}
    if len(unknown_rows) == len(y):
        error = DataError(
            f"No label in {path} ({format_name_list(unknown_labels)}) is one of the classes "
            f"({format_name_list(layout.classes)}).",
            f"{abbreviate_file_name(path)}: {SkipReason.UNKNOWN_LABELS}",
            hint="Add them to [data] classes.",
        )
        return FileSamples(skipped=skipped, no_samples_error=error, unknown_label_counts=unknown_labels)
    x = delete_rows(file_samples.x, unknown_rows)
    keys = None if file_samples.holdout_keys is None else np.delete(file_samples.holdout_keys, unknown_rows, 0)
    return replace(
        file_samples,
        x=x,
        y=np.delete(y, unknown_rows),
        skipped=skipped,
        unknown_label_counts=unknown_labels,
        holdout_keys=keys,
    )


def convert_to_stored_labels(y: Array, layout: Layout) -> Array:
    """Return the array to save so that reading it with `layout` gives the class indices `y` again."""
    if layout.label_encoding != "value":
        return y
    values = np.array([float(name) for name in layout.classes])
    ignored_value = float(layout.ignore_labels[0]) if layout.ignore_labels else IGNORE_INDEX
    labels: Array = np.where(y == IGNORE_INDEX, ignored_value, values[np.maximum(y, 0)])
    return labels if (labels % 1).any() else labels.astype(np.int64)


def is_one_hot(y: Array) -> bool:
    """Return whether each row of `y` has a single 1, and 0 elsewhere."""
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _convert_one_hot(path: Path, y: Array, class_count: int) -> Array:
    """Return the class index of each row of `y`, or `IGNORE_INDEX` for a row of zeros."""
    is_labelled = y.reshape(len(y), -1).any(1)
    if y.shape[1:] != (class_count,) or not is_one_hot(y[is_labelled]):
        raise DataError(
            f"y in {path}, of shape {y.shape}, is not one-hot over the project's {class_count} classes.",
            f"{abbreviate_file_name(path)}: y is not one-hot over {class_count} classes",
            hint="Save it with a column for each class, even one that the file lacks, and a single 1 in each row.",
        )
    return np.where(is_labelled, y.argmax(1), IGNORE_INDEX)
