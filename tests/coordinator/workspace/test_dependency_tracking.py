"""An edit to a file that the model, the reader or a custom part depends on prevents resuming the run."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from coordinator.project import Project
from coordinator.storage.recovery import RESTORED_MARKER_FILE
from coordinator.storage.run_store import record_failure_on_error
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from coordinator.workspace.source_dependencies import scan_sources
from fleet_protocol.errors import CoveyError

MODEL_SOURCE = """
import importlib, pathlib, safetensors.torch, torch
from layers.head import make_head

def build():
    safetensors.torch.load_file(pathlib.Path(__file__).parent / "tables" / "prior.safetensors")
    importlib.import_module("plugin" + "_a")
    return make_head(int(pathlib.Path(__file__).with_name("model.width").read_text()))

if __name__ == "__main__":
    import analysis
    torch.save(build().state_dict(), "checkpoint.pt")
"""
READER_SOURCE = """
import pathlib, numpy as np
directory = pathlib.Path(__file__).parent

def decode_legacy_format():
    import decoding

def read(path):
    with open(directory / "reader.log", "a") as log:
        print(path, file=log)
    return np.loadtxt(path) * float((directory / "calibration.txt").read_text()), np.arange(9) % 3
"""
DEPENDENCIES = {
    "layers/__init__.py": "",
    "layers/head.py": "import torch\nfrom .sizes import INPUTS\nmake_head = lambda n: torch.nn.Linear(INPUTS, n)",
    "layers/sizes.py": "INPUTS = 4",
    "model.width": "3",
    "plugin_a.py": "",
    "reader.py": READER_SOURCE,
    "decoding.py": "",
    "calibration.txt": "1",
    "parts.py": "def weigh(update, run):\n    import discounts\n    open('part.log', 'a')",
    "discounts.py": "",
}
UNRELATED_FILES = {"analysis.py": "", "notes.txt": "", "part.log": "", "reader.log": "", "checkpoint.pt": ""}
SETTINGS = '[data]\ntest = "test.txt"\nreader = "reader.py"\n[method]\nname = "fedbuff"\nweigh = "parts.weigh"\n'


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    """Return the directory of a project that has an unfinished run."""
    directory = tmp_path_factory.mktemp("project")
    write_files(directory, {"covey.toml": SETTINGS, "model.py": MODEL_SOURCE, **DEPENDENCIES, **UNRELATED_FILES})
    (directory / "tables").mkdir()
    safetensors.numpy.save_file({"prior": np.ones(3)}, directory / "tables/prior.safetensors")
    np.savetxt(directory / "test.txt", np.random.default_rng(0).random((9, 4)))
    workspace = Workspace(directory)
    with workspace.acquire_lock(), ProcessGroup() as process_group:
        for kind in ("simulated", "fleet"):
            run_directory = workspace.create_run(Project.load(directory), kind, process_group)
    (run_directory / RESTORED_MARKER_FILE).touch()  # A run without updates would otherwise be discarded.
    return directory


@pytest.fixture
def project_directory(project_template, tmp_path):
    return shutil.copytree(project_template, tmp_path / "moved")


def find_resumable_run(directory):
    workspace = Workspace(directory)
    with workspace.acquire_lock():
        return workspace.find_resumable_run(Project.load(directory))


def edit_file(path):
    with path.open("a") as file:
        file.write("\n# edited\n")


@pytest.mark.parametrize("name", [*DEPENDENCIES, "tables/prior.safetensors"])
def test_edited_dependency_prevents_resume(name, project_directory):
    edit_file(project_directory / name)
    with pytest.raises(CoveyError, match=f"Run 2 is unfinished, and {name} has changed"):
        find_resumable_run(project_directory)


def test_deleted_dependency_prevents_resume(project_directory):
    (project_directory / "layers/sizes.py").unlink()
    with pytest.raises(CoveyError, match=r"layers/sizes\.py has changed"):
        find_resumable_run(project_directory)


def test_settings_data_and_unrelated_files_may_change(project_directory):
    for name in (*UNRELATED_FILES, "covey.toml", "test.txt"):
        edit_file(project_directory / name)
    assert find_resumable_run(project_directory).name == "0002-fleet"


def test_part_may_be_repaired_once_after_a_failure(project_directory):
    run_directory = find_resumable_run(project_directory)
    with pytest.raises(ZeroDivisionError), record_failure_on_error(run_directory):
        raise ZeroDivisionError
    edit_file(project_directory / "discounts.py")
    assert find_resumable_run(project_directory) == run_directory

    with record_failure_on_error(run_directory):
        assert find_resumable_run(project_directory) == run_directory
        edit_file(project_directory / "discounts.py")
    with pytest.raises(CoveyError, match=r"discounts\.py has changed"):
        find_resumable_run(project_directory)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import sys\nsys.path.insert(0, 'lib')\nimport helper", {"lib/helper.py"}),
        ("from lib import helper", {"lib/helper.py"}),
        ("importlib.import_module('lib.helper')", {"lib/helper.py"}),
        ("runpy.run_path('lib/helper.py')", {"lib/helper.py"}),
        ("mode = 'train'\nopen('../outside.txt')\nnull = '\\0'", set()),
    ],
)
def test_imports_are_found_without_running_the_file(source, expected, tmp_path):
    write_files(tmp_path, {"reader.py": source, "lib/helper.py": "", "train.py": ""})
    paths = scan_sources([tmp_path / "reader.py"], tmp_path).python_files
    assert {str(path.relative_to(tmp_path)) for path in paths} == {"reader.py", *expected}
