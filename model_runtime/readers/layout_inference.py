"""Infers a complete layout for a new project from its sample data."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import median_low

import numpy as np

from model_runtime.data import DataError, NoDataError, Samples
from model_runtime.layout import Layout
from model_runtime.names import casefold_class_name, format_name_list, normalise_column_name
from model_runtime.readers.class_lookup import MISSING_MARKERS
from model_runtime.readers.columns import ColumnPreview, count_labels, preview_first_table
from model_runtime.readers.data_source import read_samples
from model_runtime.readers.files import list_files
from model_runtime.readers.header import resolve_column_key
from model_runtime.readers.layout_completion import (
    group_files_by_format,
    select_primary_format,
    select_time_column,
    survey,
)
from model_runtime.readers.numeric_labels import MAX_CODE_COUNT, MIN_SAMPLES_PER_CODE, infer_numeric_classes
from model_runtime.readers.one_hot_groups import OneHotGroup, find_one_hot_groups
from model_runtime.readers.timestamps import parse_formatted_timestamp
from model_runtime.spec import IGNORE_INDEX, VOID_LABEL

logger = logging.getLogger("covey")

_LABEL_NAMES = ("label", "class", "target", "activity", "category", "gesture", "species", "outcome", "state", "status")
_WINDOW_LENGTHS = (64, 32, 16, 8)
_MIN_WINDOW_COUNT = 20
_DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y")
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


class AmbiguousLabelError(DataError):
    """A table has no column, or several, that could be its label."""


def infer_layout(
    path: Path, label: str | None = None, *, own_target: bool = False, classes: Sequence[str] = ()
) -> Layout:
    """Return a layout for the data at `path`. With `own_target`, no label is inferred, as for an autoencoder.

    `label` and `classes` are inferred only if they are not given.
    """
    list_files(path)  # Called for its error, which names the path as the user wrote it.
    files_by_format = group_files_by_format(path)
    if not files_by_format:
        raise DataError(
            f"{path} is not, and does not contain, a .csv or .tsv table, images, or .npz or .npy arrays.",
            hint="Convert it, or write a function that reads it and name its file as [data] reader.",
        )
    if label and own_target:
        raise DataError("A sample that is its own target has no label.", hint="Specify only one of the two.")
    if select_primary_format(files_by_format) != "table":
        if label:
            raise DataError(f"{path} is not a table, so it has no column {label!r}.", hint="Omit the label.")
        return survey([path], Layout(own_target=own_target, classes=tuple(classes)))
    tables = [Path(file) for file in files_by_format["table"]]
    file, columns = _read_columns(tables, label)
    if not columns:
        raise NoDataError(f"{path} has no rows below a header.", hint="Provide a sample that has data rows.")
    one_hot_group = None if own_target else _select_one_hot_label(columns, label)
    label_column = (
        one_hot_group.column if one_hot_group else None if own_target else _select_label_column(file, columns, label)
    )
    sibling_columns = _find_sibling_columns(columns, label_column)
    counters = [
        candidate
        for candidate in columns
        if candidate is not label_column and candidate.is_counter and not (candidate.is_time or candidate.has_id_name)
    ]
    for column in counters:
        logger.warning(
            "%s: %r looks like a counter, so it is not a feature unless [data] columns names it", file.name, column.name
        )
    time_column = select_time_column([column for column in columns if column is not label_column])
    layout = Layout(
        label=label_column.name if label_column else None,
        time=time_column.name if time_column else None,
        classes=tuple(classes),
    )
    if one_hot_group:
        logger.info(
            "%s: taking the one-hot columns %s as the label", file.name, format_name_list(one_hot_group.column_names)
        )
        layout = layout.copy_with(classes=classes or one_hot_group.classes, label_encoding="one-hot")
    layout = survey([path], layout, excluded_columns=[*(column.name for column in counters), *sibling_columns])
    if label_column and not layout.classes:
        layout = layout.copy_with(classes=_infer_class_codes(tables, label_column))
    return _add_window(path, layout, label_column, time_column) if time_column else layout


def _read_columns(tables: list[Path], label: str | None) -> tuple[Path, list[ColumnPreview]]:
    try:
        return preview_first_table(tables, [label] if label else [])
    except DataError:
        # A one-hot label has no column of its own name.
        with suppress(DataError):
            file, columns = preview_first_table(tables, [])
            if _select_one_hot_label(columns, label):
                return file, columns
        raise


def _select_one_hot_label(columns: list[ColumnPreview], label: str | None) -> OneHotGroup | None:
    """Return the one-hot group named `label`, or named like a label, unless a single column has such a name."""
    names = {normalise_column_name(label)} if label else {*_LABEL_NAMES, "y"}
    if any(normalise_column_name(column.name) in names for column in columns):
        return None
    groups = [group for group in find_one_hot_groups(columns) if normalise_column_name(group.column.name) in names]
    return groups[0] if len(groups) == 1 else None


def _find_sibling_columns(columns: list[ColumnPreview], label_column: ColumnPreview | None) -> list[str]:
    """Return the columns of the one-hot group that contains `label_column`. As features, they would leak it."""
    groups = find_one_hot_groups(columns) if label_column else []
    return [
        name
        for group in groups
        if label_column and label_column.name in group.column_names
        for name in group.column_names
    ]


def _select_label_column(file: Path, columns: list[ColumnPreview], name: str | None) -> ColumnPreview:
    if name:
        columns_by_key = {normalise_column_name(column.name): column for column in columns}
        return columns_by_key[resolve_column_key(name, columns_by_key)]
    keys = {column.normalised_name for column in columns}
    name_groups = [[label_name] for label_name in _LABEL_NAMES[:3]] + [list(_LABEL_NAMES[3:])]
    if keys.isdisjoint({"x", "z"}):  # Otherwise "y" is probably a coordinate.
        name_groups.append(["y"])
    candidate_groups = [[column for column in columns if column.normalised_name in group] for group in name_groups]
    candidate_groups.append([column for column in columns if _looks_like_classes(column)])
    candidates = next((group for group in candidate_groups if group), [])
    if len(candidates) == 1:
        logger.info("%s: taking %r as the label", file.name, candidates[0].name)
        return candidates[0]
    names = ", ".join(column.name for column in candidates or columns if column.name)
    raise AmbiguousLabelError(
        f"The label column of {file} cannot be inferred.", hint=f"Name it with --label: {names:.300}."
    )


def _looks_like_classes(column: ColumnPreview) -> bool:
    is_text = not (column.is_numeric or column.is_time or column.has_id_name)
    return is_text and 2 <= len(set(map(casefold_class_name, column.cells))) <= len(column.cells) / 2


def _infer_class_codes(files: list[Path], label_column: ColumnPreview) -> list[str]:
    """Return class names for integer codes that cannot be class indices, such as -1 and 1, or 200 and 404."""
    labels = {label for file in files for label in count_labels(file, label_column.name, [label_column.name])}
    keys = set(map(casefold_class_name, labels)) - MISSING_MARKERS
    if not keys or len(keys) > min(MAX_CODE_COUNT, len(label_column.cells) / MIN_SAMPLES_PER_CODE):
        return []
    if not all(key.removeprefix("-").isdecimal() for key in keys):
        return []
    codes = sorted(map(int, keys))
    if IGNORE_INDEX in codes or VOID_LABEL in codes:
        return []  # These may mark unlabelled rows, which `infer_numeric_classes` decides.
    return [str(code) for code in codes] if codes[0] < 0 or codes[-1] > 2 * len(codes) else []


def _add_window(path: Path, layout: Layout, label_column: ColumnPreview | None, time_column: ColumnPreview) -> Layout:
    """Return `layout` with the longest window that uses most rows of the log and of each class, if there is one."""
    max_window_length = _WINDOW_LENGTHS[0]
    if label_column:
        lengths = [len(list(run)) for _, run in groupby(map(casefold_class_name, label_column.cells))]
        max_window_length = median_low([length for length in lengths for _ in range(length)] or [0])
    time_format = _infer_time_format(time_column)
    for window in (window for window in _WINDOW_LENGTHS if window <= max_window_length):
        candidate = layout.copy_with(window=window, time_format=time_format)
        try:
            samples = read_samples(path, candidate)
        except NoDataError:
            continue
        used_row_count = len(samples) * candidate.effective_stride
        if (
            len(samples) >= _MIN_WINDOW_COUNT
            and used_row_count > 2 * sum(samples.skipped.values())
            and _fits_every_class(samples, layout)
        ):
            return candidate
    return layout


def _fits_every_class(samples: Samples, layout: Layout) -> bool:
    """Return whether at least half the rows of each class are in events that are as long as the window."""
    if not samples.event_stats:
        return True
    labels = np.repeat(list(samples.event_stats), [stats.row_count for stats in samples.event_stats.values()])
    if not layout.classes and infer_numeric_classes(labels) is None:
        return True
    return all(2 * stats.short_row_count <= stats.row_count for stats in samples.event_stats.values())


def _infer_time_format(time_column: ColumnPreview) -> str | None:
    """Return the common time format that parses every cell, if exactly one does.

    If day and month are ambiguous, the reader reports it.
    """
    formats = (date_format + clock_format for date_format in _DATE_FORMATS for clock_format in _TIME_FORMATS)
    matching_formats = [
        time_format
        for time_format in formats
        if all(parse_formatted_timestamp(cell, time_format) is not None for cell in time_column.cells)
    ]
    return matching_formats[0] if len(matching_formats) == 1 else None
