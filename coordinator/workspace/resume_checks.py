"""Detects the changes to a project that prevent an unfinished run from being resumed."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from coordinator.config.data_settings import DataSettings
from coordinator.config.model_settings import ModelSettings
from coordinator.config.privacy_settings import PrivacySettings
from coordinator.export.imported_modules import read_imported_modules
from coordinator.storage.run_store import RunInfo
from coordinator.workspace.export_inputs import is_modified_since, is_output_file
from coordinator.workspace.source_dependencies import scan_sources
from fleet_protocol.errors import CoveyError

if TYPE_CHECKING:
    from coordinator.project import Project
    from model_runtime.steering import Capability


def find_incompatible_change(run_info: RunInfo, project: Project, *, has_failed: bool = False) -> str | None:
    """Return the first change that prevents resuming, if any. If `has_failed`, the custom parts may have changed."""
    model_settings = project.settings.model
    stored_values = _get_immutable_settings(
        ModelSettings.model_validate(run_info.settings.get("model", {})),
        DataSettings.model_validate(run_info.settings.get("data", {})),
    )
    for name, value in _get_immutable_settings(model_settings, project.settings.data).items():
        stored_value = stored_values[name]
        if value != stored_value:
            return f"{name} has changed from {json.dumps(stored_value) if stored_value else 'its default'}"
    stored_digests, _, stored_capabilities = run_info.model_digest.partition(" +")
    current_digests, _, current_capabilities = compute_model_digest(project).partition(" +")
    model_files = zip(list_model_files(model_settings), stored_digests.split(), current_digests.split(), strict=True)
    for (_, _, name), stored_digest, current_digest in model_files:
        if stored_digest != current_digest:
            return f"{name} has changed"
    for name, digest in run_info.dependency_digests.items():
        if _hash_file(project.directory / name) != digest:
            return f"{name} has changed"
    for name, digest in hash_part_files(project).items():
        if not has_failed and run_info.part_digests.get(name, digest) != digest:
            return f"{name} has changed"
    if run_info.method != project.settings.method.name:
        return f"the method has changed from {run_info.method}"
    # The run's open jobs and buffers depend on the privacy settings.
    if PrivacySettings.model_construct(**run_info.settings.get("privacy", {})) != project.settings.privacy:
        return "[privacy] has changed"
    if current_capabilities != stored_capabilities:
        return "the method's settings now require other capabilities of the model"
    return None


def get_required_capabilities(project: Project) -> tuple[Capability, ...]:
    return tuple(sorted(project.settings.build_recipe().abilities))


def _get_immutable_settings(model: ModelSettings, data: DataSettings) -> dict[str, object]:
    """Return the `[model]` and `[data]` settings that cannot change during a run, by display name."""
    return {
        **{f"[model] {key}": getattr(model, key) for key in ("weights", "fresh", "freeze", "smaller")},
        # `ignore_labels` may change, because a label that is not a class produces no sample in either case.
        **{f"[data] {key}": value for key, value in data.get_layout().model_dump(exclude={"ignore_labels"}).items()},
        "[data] standardise": data.standardise,
    }


def list_model_files(model_settings: ModelSettings) -> list[tuple[str, str, str]]:
    """Return the `[model]` key, a description for error messages, and the file name of each of the model's files."""
    weights = [("weights", "weights", model_settings.weights)] if model_settings.weights else []
    return [
        ("file", "model file", model_settings.file),
        *weights,
        *(("smaller", "model file", name) for name in model_settings.smaller),
    ]


def compute_model_digest(project: Project) -> str:
    """Return the digest of each model file and then each required capability as `+NAME`, separated by spaces."""
    digests = []
    for setting, description, name in list_model_files(project.settings.model):
        try:
            digests.append(hashlib.sha256(project.path(name).read_bytes()).hexdigest())
        except OSError as error:
            raise CoveyError(
                f"Cannot read the {description} {error.filename}: {error.strerror}.", hint=f"Check [model] {setting}."
            ) from None
    return " ".join([*digests, *(f"+{capability}" for capability in get_required_capabilities(project))])


def hash_dependencies(project: Project, export_directory: Path, start_time_ns: int) -> dict[str, str]:
    """Return the digests of the reader, and of the project's files that it and the model files import or name.

    A named file that was written after `start_time_ns`, when the export began, is an output and is omitted.
    """
    from coordinator.project import SETTINGS_FILE

    model = project.settings.model
    data = project.settings.data
    source_files = [project.path(name) for name in (model.file, *model.smaller, data.reader) if name]
    scan = scan_sources([*source_files, *read_imported_modules(export_directory, project.directory)], project.directory)
    input_files = {
        path
        for path in scan.named_files
        if not is_output_file(path.name) and not is_modified_since(path, start_time_ns)
    }
    roots = [project.directory, *(Path(os.path.normpath(file.parent)) for file in source_files)]
    paths = {path for path in input_files | scan.python_files if any(map(path.is_relative_to, roots))}
    # Settings and data may change during a run, and `model_digest` covers the model's own files.
    excluded_names = [SETTINGS_FILE, ".covey", data.test, data.train, data.public]
    excluded_names += [name for _, _, name in list_model_files(model)]
    excluded_paths = {project.path(name) for name in excluded_names if name} - {project.directory}
    return _hash_files((path for path in paths if not any(map(path.is_relative_to, excluded_paths))), project)


def hash_part_files(project: Project) -> dict[str, str]:
    """Return the digests of the code of the method's custom parts."""
    paths = set()
    for reference in project.settings.method.list_part_references():
        paths |= scan_sources([project.path(reference.file_name)], project.directory).python_files
    return _hash_files(paths, project)


def _hash_files(paths: Iterable[Path], project: Project) -> dict[str, str]:
    """Return the digests of the readable `paths`. The keys are relative paths, so that the project can be moved."""
    return {os.path.relpath(path, project.directory): digest for path in sorted(paths) if (digest := _hash_file(path))}


def _hash_file(path: Path) -> str | None:
    """Return the SHA-256 digest of `path`, or `None` if it is not a readable regular file."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
