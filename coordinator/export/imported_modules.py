"""Records the user modules that an export imported, for the export cache and the resume checks."""

import json
import os
import sys
from pathlib import Path

import fleet_protocol
import model_runtime
from fleet_protocol.filesystem import write_and_fsync
from model_runtime.user_code import is_library_file

EXPORTER_DIRECTORIES = tuple(Path(file).parent for file in (__file__, model_runtime.__file__, fleet_protocol.__file__))
"""The packages of Covey whose code runs during an export."""

_MODULE_LIST_FILE = "imported-modules.json"


def write_imported_modules(export_directory: Path, project_directory: Path) -> None:
    """Store the paths of the modules in `sys.modules` that belong neither to Covey nor to an installed library."""
    names = set()
    for module_name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if module_name == "coordinator" or not isinstance(file, str) or is_library_file(file):
            continue
        path = Path(os.path.normpath(file))
        if path.is_absolute() and not any(map(path.is_relative_to, EXPORTER_DIRECTORIES)):
            # A relative path stays valid if the project is moved.
            names.add(str(path.relative_to(project_directory) if path.is_relative_to(project_directory) else path))
    write_and_fsync(export_directory / _MODULE_LIST_FILE, json.dumps(sorted(names)).encode())


def read_imported_modules(export_directory: Path, project_directory: Path) -> list[Path]:
    """Return the absolute paths of the modules that the main model and the smaller models imported."""
    list_files = export_directory.glob(f"*{_MODULE_LIST_FILE}")
    return [project_directory / name for file in list_files for name in json.loads(file.read_bytes())]
