"""Completes a layout with the classes that a sample's numeric labels represent."""

import numpy as np

from model_runtime.data import Array, Samples
from model_runtime.layout import Layout
from model_runtime.names import casefold_class_name
from model_runtime.readers.array_labels import is_one_hot
from model_runtime.readers.numeric_labels import infer_numeric_classes
from model_runtime.spec import IGNORE_INDEX, VOID_LABEL


def infer_classes(samples: Samples, layout: Layout) -> tuple[Layout, int]:
    """Return the `layout` of `samples` completed with its classes, and the class count (0 for regression)."""
    is_table = layout.data_format == "table"
    if layout.data_format == "images" or layout.label_encoding or (is_table and layout.classes) or samples.y.ndim > 2:
        return layout, len(layout.classes)
    y = np.asarray(samples.y[:])
    if is_one_hot(y):
        names = layout.classes or tuple(map(str, range(y.shape[1])))
        return layout.copy_with(classes=names, label_encoding="one-hot"), len(names)
    if layout.classes:
        return layout.copy_with(label_encoding="value" if _contains_class_names(y, layout) else None), len(
            layout.classes
        )
    classes = infer_numeric_classes(y)
    if classes is None:
        return layout, 0
    if classes.are_indices and not (is_table or classes.has_void_label):
        return layout, classes.labels[-1] + 1
    layout = layout.copy_with(
        classes=classes.labels,
        ignore_labels=[VOID_LABEL] if classes.has_void_label else [],
        label_encoding=None if is_table else "value",
    )
    return layout, len(classes.labels)


def _contains_class_names(y: Array, layout: Layout) -> bool:
    """Return whether the array labels `y` are the configured class names themselves, rather than class indices."""
    keys = [casefold_class_name(name) for name in layout.classes]
    if not all(key.removeprefix("-").isdecimal() for key in keys):
        return False
    values = [int(key) for key in keys]
    if values == list(range(len(values))):
        return bool(layout.ignore_labels)
    are_all_names = np.isin(y, [*values, IGNORE_INDEX]).all()
    are_all_indices = np.isin(y, [*range(len(values)), IGNORE_INDEX]).all()
    return bool(are_all_names or not are_all_indices)
