"""Reads a label that has one column for each class, named as by `pandas.get_dummies`: `species_cat`, `species_dog`."""

import re
from collections.abc import Sequence

import numpy as np

from model_runtime.data import Array
from model_runtime.layout import Layout
from model_runtime.names import normalise_column_name

PREFIX_SEPARATOR_PATTERN = re.compile(r"[_ ]+")


def get_class_name(column: str, label: str) -> str | None:
    """Return what follows the prefix `label` in the name `column`, or `None` if it has no such prefix."""
    for separator in PREFIX_SEPARATOR_PATTERN.finditer(column):
        if normalise_column_name(column[: separator.start()]) == normalise_column_name(label):
            return column[separator.end() :] or None
    return None


def find_label_columns(columns: Sequence[str], layout: Layout) -> dict[str, str]:
    """Return the class name for each of the `columns` that is part of the one-hot label of `layout`."""
    if not (layout.label and layout.label_encoding == "one-hot"):
        return {}
    feature_keys = set(map(normalise_column_name, layout.columns))
    names = {
        column: get_class_name(column, layout.label)
        for column in columns
        if normalise_column_name(column) not in feature_keys
    }
    return {column: name for column, name in names.items() if name}


def select_class_indices(cells: Array, class_indices: Array) -> Array:
    """Return the entry of `class_indices` for each one-hot row: NaN for a row of zeros, and infinity for any other."""
    is_set = cells == 1
    is_binary = (is_set | (cells == 0)).all(1)
    set_counts = np.where(is_binary, is_set.sum(1), -1)
    return np.select([set_counts == 1, set_counts == 0], [class_indices[is_set.argmax(1)], np.nan], np.inf)
