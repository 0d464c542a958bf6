"""Finds the groups of columns in a table that are one-hot."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from model_runtime.names import casefold_class_name
from model_runtime.readers.array_labels import is_one_hot
from model_runtime.readers.columns import ColumnPreview
from model_runtime.readers.one_hot_columns import PREFIX_SEPARATOR_PATTERN

_BITS = {"0": 0, "1": 1, "false": 0, "true": 1}


@dataclass(frozen=True)
class OneHotGroup:
    column: ColumnPreview
    """The equivalent single column: the common prefix, and the class of each row."""
    column_names: tuple[str, ...]
    classes: tuple[str, ...]


def find_one_hot_groups(columns: Sequence[ColumnPreview]) -> list[OneHotGroup]:
    """Return each group of columns whose names have a common prefix, and of which exactly one is 1 in every row."""
    members_by_prefix: dict[str, dict[str, ColumnPreview]] = {}
    for column in columns:
        if all(casefold_class_name(cell) in _BITS for cell in set(column.cells)):
            for separator in PREFIX_SEPARATOR_PATTERN.finditer(column.name):
                members = members_by_prefix.setdefault(column.name[: separator.start()], {})
                members[column.name[separator.end() :]] = column
    groups = []
    for prefix, members in members_by_prefix.items():
        if len({len(column.cells) for column in members.values()}) != 1:
            continue
        bits = np.array([[_BITS[casefold_class_name(cell)] for cell in column.cells] for column in members.values()]).T
        if is_one_hot(bits):
            classes = tuple(members)
            column_names = tuple(column.name for column in members.values())
            cells = [classes[index] for index in bits.argmax(1)]
            groups.append(OneHotGroup(ColumnPreview(prefix, cells), column_names, classes))
    return groups
