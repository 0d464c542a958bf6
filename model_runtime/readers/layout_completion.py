"""Infers the unset fields of a layout from the available files, so that the coordinator can send it to the fleet."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from model_runtime.data import DataError
from model_runtime.layout import DataFormat, Layout
from model_runtime.names import casefold_class_name, normalise_column_name
from model_runtime.readers import images
from model_runtime.readers.class_names import drop_missing_markers, select_class_names
from model_runtime.readers.columns import ColumnPreview, count_labels, preview_first_table
from model_runtime.readers.files import detect_data_format, list_files
from model_runtime.readers.header import create_encoding_error, resolve_column_key
from model_runtime.readers.lines import is_corrupt
from model_runtime.readers.number_parsing import is_number
from model_runtime.readers.one_hot_columns import find_label_columns
from model_runtime.readers.table_parser import get_required_columns

logger = logging.getLogger("covey")

MAX_CLASS_COUNT = 4096
_IMAGE_PREVIEW_COUNT = 50
_MAX_NATIVE_SIDE_LENGTH = 128


def survey(paths: Iterable[Path], layout: Layout, *, excluded_columns: Sequence[str] = ()) -> Layout:
    """Return `layout` with its unset fields inferred from `paths`. Missing paths are skipped, and no code is loaded."""
    grouped_files = {path.absolute(): group_files_by_format(path) for path in paths if path.exists()}
    data_format = layout.data_format
    if data_format == "arrays":
        primary_formats = map(select_primary_format, grouped_files.values())
        data_format = next((primary for primary in primary_formats if primary != "arrays"), "arrays")
    files_by_root = {root: files_by_format.get(data_format, []) for root, files_by_format in grouped_files.items()}
    if data_format not in ("table", "images") or not any(files_by_root.values()):
        return layout
    tables = [Path(file) for root_files in files_by_root.values() for file in root_files]
    settings = (
        _infer_table_settings(tables, layout, excluded_columns)
        if data_format == "table"
        else _infer_image_settings(files_by_root, layout)
    )
    try:
        return layout.copy_with(**settings)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise DataError(
            f"The layout of {tables[0]} cannot be inferred: {reason}.", hint="Correct the [data] settings."
        ) from None


def group_files_by_format(path: Path) -> dict[DataFormat, list[str]]:
    files_by_format: dict[DataFormat, list[str]] = {}
    for file in list_files(path.absolute()):
        data_format = detect_data_format(file)
        if data_format is None and not path.is_dir() and path.suffix in (".txt", ".log"):
            data_format = "table"
        if data_format:
            files_by_format.setdefault(data_format, []).append(file)
    return files_by_format


def select_primary_format(files_by_format: dict[DataFormat, list[str]]) -> DataFormat:
    """Return "arrays" if there are any, and otherwise the most frequent format.

    Files of other formats, such as plots or index tables, may accompany the data.
    """
    if "arrays" in files_by_format or not files_by_format:
        return "arrays"
    return max(files_by_format, key=lambda data_format: (len(files_by_format[data_format]), data_format))


def get_exclusion_reason(column: ColumnPreview) -> str | None:
    """Return why `column` is not a feature by default, or `None` if it is one."""
    if column.is_time:
        return "a time"
    if column.has_id_name:
        return "an id or row number"
    return None if column.is_numeric else "text" if column.cells else "empty"


def _infer_table_settings(files: list[Path], layout: Layout, excluded_columns: Sequence[str]) -> dict[str, Any]:
    required_columns = get_required_columns(layout)
    settings: dict[str, Any] = {}
    if not layout.columns or (layout.window and not layout.time):
        file, columns = preview_first_table(files, required_columns)
        keys = {normalise_column_name(column.name) for column in columns}
        reserved_keys = {
            resolve_column_key(name, keys) for name in (*required_columns, layout.time or "", *excluded_columns) if name
        }
        reserved_keys |= set(
            map(normalise_column_name, find_label_columns([column.name for column in columns], layout))
        )
        unassigned_columns = [column for column in columns if normalise_column_name(column.name) not in reserved_keys]
        if layout.window and not layout.time and (time_column := select_time_column(unassigned_columns)):
            settings["time"] = time_column.name
            unassigned_columns.remove(time_column)
        if not layout.columns:
            settings["columns"] = _select_feature_columns(file, unassigned_columns, layout)
    if layout.label and not layout.classes:
        settings |= _infer_label_settings(
            {file: count_labels(file, layout.label, required_columns) for file in files}, layout
        )
    return settings


def select_time_column(columns: Sequence[ColumnPreview]) -> ColumnPreview | None:
    """Return the time column with the most distinct values, since the date may be in a separate column."""
    return max(
        (column for column in columns if column.is_time), key=lambda column: len(set(column.cells)), default=None
    )


def _select_feature_columns(file: Path, columns: list[ColumnPreview], layout: Layout) -> list[str]:
    features = [column for column in columns if not get_exclusion_reason(column)]
    if not features:
        raise DataError(
            f"{file} has no numeric column to use as a feature.", hint="Add rows to it, or set [data] columns."
        )
    if any(is_corrupt(column.name) for column in features):
        raise create_encoding_error(file, 1)
    if exclusions := [f"{column.name!r} ({reason})" for column in columns if (reason := get_exclusion_reason(column))]:
        logger.info("%s: not features, unless [data] columns names them: %s", file.name, ", ".join(exclusions))
    for column in features:
        if column.is_counter:
            logger.warning(
                "%s: the feature %r looks like a counter. To exclude it, set [data] columns", file.name, column.name
            )
    if not layout.label and not layout.own_target:
        logger.info("[data] has no label, so each sample is its own target")
    return [column.name for column in features]


def _infer_label_settings(counts_by_file: dict[Path, Counter[str]], layout: Layout) -> dict[str, Any]:
    file = next(iter(counts_by_file))
    labels = drop_missing_markers({label for counts in counts_by_file.values() for label in counts})
    numeric_labels = [label for label in labels if is_number(label)]
    # Among many numbers, a word is an error marker such as ERR.
    if len(numeric_labels) == len(labels) or len(numeric_labels) > 20 * (len(labels) - len(numeric_labels)):
        has_fractions = any(not casefold_class_name(number).lstrip("-").isdigit() for number in numeric_labels)
        return {"window_label": layout.window_label or "last"} if layout.window and has_fractions else {}
    names = select_class_names(
        {path: {label: counts[label] for label in counts if label in labels} for path, counts in counts_by_file.items()}
    )
    if len(names) > MAX_CLASS_COUNT:
        raise DataError(
            f"The column {layout.label!r} of {file} has over {MAX_CLASS_COUNT:,} different values, too many for "
            "classes.",
            hint="Check [data] label.",
        )
    names.sort(key=lambda name: (casefold_class_name(name), name))
    return {"classes": names}


def _infer_image_settings(files_by_root: dict[Path, list[str]], layout: Layout) -> dict[str, Any]:
    images.import_pillow()
    all_files = [file for root_files in files_by_root.values() for file in root_files]
    sizes = set()
    grey_flags = set()
    for file in all_files[:: max(1, len(all_files) // _IMAGE_PREVIEW_COUNT)]:
        with suppress(Exception), images.open_image(Path(file)) as image:  # `ImageReader` counts unreadable files.
            sizes.add((image.height, image.width))
            grey_flags.add(image.mode in ("1", "L", "LA") or image.mode.startswith("I"))
    is_small = len(sizes) == 1 and max(max(sizes)) <= _MAX_NATIVE_SIDE_LENGTH
    return {
        "image_size": layout.image_size or (sizes.pop() if is_small else images.DEFAULT_IMAGE_SIZE),
        "image_mode": layout.image_mode or ("grey" if grey_flags == {True} else "rgb"),
        "classes": layout.classes or ([] if layout.own_target else _find_image_classes(files_by_root)),
    }


def _find_image_classes(files_by_root: dict[Path, list[str]]) -> list[str]:
    def get_sort_key(name: str) -> tuple[str, str]:
        # Directories named by number keep their order, so that 10 comes after 9.
        key = casefold_class_name(name)
        return key.zfill(12) if key.isdecimal() else key, name

    counts_by_root = {
        root: Counter(filter(None, (images.get_class_directory_name(file, root) for file in paths)))
        for root, paths in files_by_root.items()
    }
    return sorted(select_class_names(counts_by_root), key=get_sort_key)
