"""Generates a project from a sample of the user's data, and logs the assumptions made."""

import logging
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coordinator.config.label_validation import validate_labels
from coordinator.project import SETTINGS_FILE, SettingOverrides
from covey.starter.class_inference import infer_classes
from covey.starter.device_detection import find_device_image_directories
from covey.starter.model_template import render_model_source
from covey.starter.settings_template import render_settings_toml
from covey.starter.task_inference import StarterTaskSpec, has_input_as_target, infer_task_spec
from fleet_protocol.errors import CoveyError
from model_runtime.data import DataError, Samples
from model_runtime.layout import Layout
from model_runtime.names import format_name_list, normalise_class_name
from model_runtime.readers import infer_layout, read_samples, survey
from model_runtime.readers.layout_inference import AmbiguousLabelError

logger = logging.getLogger("covey")

_MAX_SETTINGS_BYTES = 60_000
"""The limit for a settings file is 64 KiB. This lower one leaves room for the user's own settings."""


def generate_project(
    staging_directory: Path,
    project_directory: Path,
    sample_path: Path,
    label: str | None,
    window: int | None,
    is_unlabelled: bool,
    overrides: SettingOverrides,
) -> None:
    """Write covey.toml and model.py to `staging_directory`, for a project that will be in `project_directory`.

    The files reference `sample_path`, which is never copied.
    """
    explicit = {key: overrides[f"data.{key}"] for key in Layout.model_fields if f"data.{key}" in overrides}
    if window is not None:
        # A window of one row is a plain table.
        explicit["window"] = None if window == 1 else window
    if device_directories := find_device_image_directories(sample_path):
        logger.info(
            "each directory is treated as one device's images; the first is %s",
            format_name_list([device_directories[0].name]),
        )
        sample_path = device_directories[0]
        surveyed_layout = survey(
            device_directories, _validate_layout({"own_target": is_unlabelled, "classes": explicit.get("classes")})
        )
        explicit = _merge_settings(surveyed_layout.model_dump(exclude_defaults=True), explicit)
    is_unlabelled = is_unlabelled or bool(explicit.get("own_target"))
    layout = _build_layout(sample_path, label or explicit.get("label"), is_unlabelled, explicit)
    samples = read_samples(sample_path, layout, project_directory)
    class_count = 0
    if not has_input_as_target(samples) and explicit.get("classes") not in ([], ()):
        initial_layout = layout
        layout, class_count = infer_classes(samples, layout)
        if layout != initial_layout:
            samples = read_samples(sample_path, layout, project_directory)
        if class_count and not initial_layout.classes:
            logger.info("the labels are treated as classes; for regression instead, add --set 'data.classes=[]'")
    validate_labels([samples], layout, is_classifier=bool(class_count))
    task_spec = infer_task_spec(samples, layout, class_count)
    file_contents = {
        SETTINGS_FILE: render_settings_toml(
            task_spec, layout, _format_train_path(sample_path, project_directory), len(samples)
        ),
        "model.py": render_model_source(
            task_spec, layout.columns, is_standardised=overrides.get("data.standardise") is True
        ),
    }
    # Python decodes file name bytes that are not UTF-8 to surrogate code points.
    if any("\ud800" <= character <= "\udfff" for name in (str(sample_path), *layout.classes) for character in name):
        raise CoveyError(
            f"{str(sample_path)!r}, or a directory in it, has a name that is not UTF-8.", hint="Rename it."
        )
    if len(file_contents[SETTINGS_FILE].encode()) > _MAX_SETTINGS_BYTES:
        raise CoveyError(
            f"{sample_path} has {len(layout.columns):,} columns and {len(layout.classes):,} classes, too many to list "
            f"in {SETTINGS_FILE}.",
            hint="Shorten their names, or save the data as arrays, with numpy.savez(file, x=..., y=...).",
        )
    for name, text in file_contents.items():
        (staging_directory / name).write_text(text, encoding="utf-8")
    for assumption in _describe_assumptions(task_spec, layout, samples):
        logger.info("%s", assumption)


def _build_layout(sample_path: Path, label: str | None, is_unlabelled: bool, explicit: dict[str, object]) -> Layout:
    classes = _validate_layout({"own_target": is_unlabelled, "classes": explicit.get("classes")}).classes
    inferred = (
        Layout(own_target=is_unlabelled)
        if explicit.get("reader")
        else _infer_sample_layout(sample_path, label, is_unlabelled, classes)
    )
    if explicit.get("window") and inferred.data_format != "table":
        raise CoveyError(f"{sample_path} is not a table, so it cannot be split into windows.", hint="Omit --window.")
    layout = _validate_layout(_merge_settings(dict(inferred), explicit))
    # For regression, a window takes the label of its last row. Only a scan of the labels detects a regression task.
    return survey([sample_path], layout) if layout.window and "classes" not in explicit else layout


def _merge_settings(inferred: dict[str, Any], explicit: dict[str, Any]) -> dict[str, Any]:
    """Return `inferred` overridden by `explicit`, without the inferred classes that are explicitly ignored."""
    ignored = explicit.get("ignore_labels")
    ignored_keys = (
        {normalise_class_name(str(label)) for label in ignored} if isinstance(ignored, list | tuple) else set()
    )
    classes = [name for name in inferred.get("classes", ()) if normalise_class_name(name) not in ignored_keys]
    return {**inferred, "classes": classes, **explicit}


def _validate_layout(settings: dict[str, object]) -> Layout:
    try:
        return Layout.model_validate({name: value for name, value in settings.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        name = ".".join(["data", *map(str, first_error["loc"][:1])])
        raise CoveyError(f"In {name}, {first_error['msg'].removeprefix('Value error, ')}.") from None


def _infer_sample_layout(sample_path: Path, label: str | None, is_unlabelled: bool, classes: tuple[str, ...]) -> Layout:
    try:
        return infer_layout(sample_path, label, own_target=is_unlabelled, classes=classes)
    except AmbiguousLabelError as error:
        raise DataError(str(error), hint="If there is none, --no-label makes an anomaly detector.") from None


def _format_train_path(sample_path: Path, project_directory: Path) -> str:
    """Return the path for `[data] train`: relative if the sample is next to the project, as they may move together."""
    sample_path = sample_path.resolve()
    project_directory = project_directory.resolve()
    if not sample_path.is_relative_to(project_directory.parent):
        return str(sample_path)
    relative = os.path.relpath(sample_path, project_directory)
    return f"./{relative}" if relative.startswith("~") else relative


def _describe_assumptions(task_spec: StarterTaskSpec, layout: Layout, samples: Samples) -> list[str]:
    target = format_name_list([layout.label or "y"])
    objectives = {
        "classification": f"classify them into {task_spec.output_shape[0]} classes",
        "regression": f"predict {target} by regression",
        "reconstruction": "reconstruct each sample, and serve the error as an anomaly score",
    }
    objective = objectives[task_spec.task_type]
    lines = [f"{len(samples):,} samples of shape {list(task_spec.input_shape)}; the model will {objective}"]
    if layout.columns:
        lines.append(f"columns: {format_name_list(list(layout.columns))}")
    if layout.classes:
        lines.append(
            f"classes: {format_name_list(layout.classes)}; the model cannot predict others, so the sample must have all"
        )
    if layout.ignore_labels:
        lines.append(f"ignored, and neither trained on nor scored: {format_name_list(layout.ignore_labels)}")
    if layout.window:
        boundaries = (
            f"gaps in {format_name_list([layout.time])}"
            if layout.time
            else "files (there is no time column to show gaps)"
        )
        lines.append(f"windows: {layout.window} rows, one every {layout.effective_stride}, never across {boundaries}")
    if layout.image_size:
        lines.append(f"images: resized to {layout.image_size[0]} by {layout.image_size[1]}, {layout.image_mode}")
    if layout.columns and task_spec.constant_column_indices:
        names = format_name_list([layout.columns[index] for index in task_spec.constant_column_indices])
        lines.append(f"constant in the sample, so their scale in model.py is a guess: {names}")
    if samples.skipped:
        lines.append(f"skipped: {', '.join(f'{kind}: {count:,}' for kind, count in samples.skipped.items())}")
    return [*lines, *map(str, samples.file_errors[:3])]
