"""Fingerprints the inputs of an export, to decide whether a cached export is still valid.

A file is identified by its size, modification time, status change time and inode, so no file is read. Every write
updates the status change time, even if the writer then restores the modification time.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from itertools import chain, filterfalse, islice
from pathlib import Path

from coordinator.export import ExportRequest
from coordinator.export.imported_modules import EXPORTER_DIRECTORIES
from model_runtime.readers.files import FileStat, get_targets_path
from model_runtime.user_code import is_library_file

MAX_INPUT_FILE_COUNT = 200_000
"""Beyond this count, checking the inputs would take about as long as an export."""

_OUTPUT_SUFFIXES = (".bundle", ".html", ".log", ".onnx", ".out")
_TOOL_DIRECTORY_PATTERNS = (".covey", ".git", ".idea", ".ipynb_checkpoints", ".*_cache", "__pycache__")
_PROJECT_EXCLUSIONS = ("covey.toml", "comparison")
"""These paths are not inputs: `ExportRequest` has the relevant settings, and `covey compare` writes `comparison`."""
_INSTALLATION_SUFFIXES = (".dist-info", ".egg-info", ".pth")


def compute_cache_key(request: ExportRequest, project_directory: Path) -> str | None:
    """Return a digest of all inputs that are known before the export, or `None` if there are too many files."""
    excluded_paths = {str(project_directory / name) for name in _PROJECT_EXCLUSIONS}
    visited_directories: set[str] = set()

    def walk_trees(*roots: Path | None) -> Iterator[str]:
        for root in filter(None, roots):
            yield from _walk_tree(str(root), excluded_paths, visited_directories)

    # A custom reader accepts any suffix, so no file of the sample is treated as an output.
    targets_path = request.sample_path and get_targets_path(request.sample_path)
    data_paths = walk_trees(request.sample_path, targets_path, request.weights_path)
    source_paths = walk_trees(project_directory, request.model_file.parent, *EXPORTER_DIRECTORIES)
    paths = list(islice(chain(data_paths, filterfalse(is_output_file, source_paths)), MAX_INPUT_FILE_COUNT + 1))
    if len(paths) > MAX_INPUT_FILE_COUNT:
        return None
    # The exporter's import path includes the working directory.
    context = (request.model_dump_json(), sys.version, Path.cwd())
    input_digest = compute_input_digest([*paths, *_list_installed_distributions()], ["PYTHONPATH"])
    return hashlib.sha256(repr((context, input_digest)).encode()).hexdigest()[:32]


def compute_input_digest(paths: Iterable[str], variable_names: Iterable[str]) -> str:
    """Return a digest of the files at `paths` and of the values of the environment variables `variable_names`."""
    files = [(path, _get_fingerprint(path)) for path in sorted(paths)]
    environment = dict(os.environ)
    variables = [(name, environment.get(name)) for name in variable_names]
    return hashlib.sha256(repr((files, variables)).encode()).hexdigest()


def is_output_file(path: str) -> bool:
    """Return whether the suffix of `path` is that of a log, or of a bundle, report or model that Covey writes."""
    return path.endswith(_OUTPUT_SUFFIXES)


def is_modified_since(path: Path, time_ns: int) -> bool:
    """Return whether `path` was written after the Unix time `time_ns`, or is missing."""
    fingerprint = _get_fingerprint(str(path))
    return fingerprint is None or fingerprint.ctime_ns > time_ns


def _get_fingerprint(path: str) -> FileStat | None:
    try:
        return FileStat.from_file(path)
    except OSError:
        return None


def _walk_tree(root: str, excluded_paths: set[str], visited_directories: set[str]) -> Iterator[str]:
    """Yield `root` if it is not a directory, and otherwise each file under it.

    `excluded_paths`, virtual environments and directories that match `_TOOL_DIRECTORY_PATTERNS` are skipped.
    """
    if not Path(root).is_dir():
        yield root
    for directory, subdirectory_names, file_names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        is_virtual_environment = directory != root and "pyvenv.cfg" in file_names
        if real_path in visited_directories or directory in excluded_paths or is_virtual_environment:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_path)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not _is_tool_directory(name))
        paths = (f"{directory}{os.sep}{name}" for name in file_names)
        yield from (path for path in paths if path not in excluded_paths)


def _is_tool_directory(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TOOL_DIRECTORY_PATTERNS)


def _list_installed_distributions() -> Iterator[str]:
    """Yield the metadata path of each installed library. Its name holds the version, and a reinstall replaces it."""
    for directory in filter(is_library_file, sys.path):
        yield from (str(path) for path in Path(directory).glob("*") if path.name.endswith(_INSTALLATION_SUFFIXES))
