"""Finds the files and subdirectories of `--data-dir` that hold device data."""

import logging
import re
from pathlib import Path

from coordinator.project import Project
from fleet_protocol.errors import CoveyError
from model_runtime.layout import DataFormat
from model_runtime.readers.files import detect_data_format, find_inputs_path, is_visible

logger = logging.getLogger("covey")

_EXPECTED_SUFFIXES = {
    "arrays": ".npz or .npy",
    "table": ".csv, .tsv, .npz or .npy",
    "images": "a directory, .npz or .npy",
}


def find_device_paths(data_directory: Path, project: Project) -> list[Path]:
    if not data_directory.is_dir():
        raise CoveyError(
            f"{data_directory} is not a directory.",
            hint="Pass --data-dir a directory with one file or subdirectory for each device.",
        )
    data = project.settings.data
    test_path = project.path(data.test).resolve() if data.test else None
    visible_paths = sorted(entry for entry in data_directory.iterdir() if is_visible(entry.name))
    # A targets file belongs to the same device as its inputs file.
    entries = [path for path in visible_paths if not find_inputs_path(path)]
    data_format = data.get_layout().data_format
    if data_format == "arrays" and not any(
        detect_data_format(path) == "arrays" for path in entries if path.resolve() != test_path
    ):
        data_format = "table"
    device_paths = []
    for path in entries:
        if path.resolve() == test_path:
            logger.warning("%r is not used as a device: it is the test set", path.name)
        elif path.is_dir() or _is_data_file(path, data_format):
            device_paths.append(path)
        else:
            logger.warning(
                "%r is not used as a device: it is not %s", path.name, _EXPECTED_SUFFIXES.get(data_format, "data")
            )
    if not device_paths:
        raise CoveyError(
            f"{data_directory} contains no device data.",
            hint="Put one data file or subdirectory there for each device.",
        )
    return sorted(device_paths, key=lambda path: _get_natural_sort_key(path.name))


def find_device_paths_by_phase(data_directory: Path | None, project: Project) -> dict[str, list[Path | None]]:
    """Map each device name to its path, or None, in each phase. `data_directory` has a subdirectory per phase."""
    phase_count = project.settings.fleet.phase_count
    entries = data_directory.iterdir() if data_directory and data_directory.is_dir() else []
    phases = [path for path in entries if path.is_dir() and is_visible(path.name)]
    phases.sort(key=lambda path: _get_natural_sort_key(path.name))
    if len(phases) != phase_count:
        raise CoveyError(
            f'With change = "files", --data-dir needs a subdirectory for each of the {phase_count} phases, and has '
            f"{len(phases)}.",
            hint="Provide one more subdirectory than [fleet] changes_at has entries.",
        )
    paths_by_phase = [
        {derive_device_name(path): path for path in find_device_paths(phase, project)} for phase in phases
    ]
    names = sorted(
        {name for paths in paths_by_phase for name in paths}, key=lambda name: (_get_natural_sort_key(name), name)
    )
    return {name: [paths.get(name) for paths in paths_by_phase] for name in names}


def derive_device_name(path: Path) -> str:
    return path.name if path.is_dir() else re.sub(r"(?i)[._-]x\.npy$", ".npy", path.name).rsplit(".", 1)[0]


def _get_natural_sort_key(name: str) -> str:
    """Pad the numbers in `name`, so that groups and slowdowns are assigned to pi-2 before pi-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def _is_data_file(path: Path, data_format: DataFormat) -> bool:
    if data_format == "reader":
        return path.suffix not in (".py", ".md", ".toml")
    return detect_data_format(path) == "arrays" or detect_data_format(path) == data_format == "table"
