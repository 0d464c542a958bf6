"""Tests the export and the resume checks of a project that sets `[model] smaller`."""

import logging

import numpy as np
import pytest

from coordinator.project import Project
from coordinator.storage.run_store import RunInfo
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace, export_model
from coordinator.workspace.resume_checks import compute_model_digest, find_incompatible_change
from fleet_protocol.errors import CoveyError

MODEL_SOURCE_TEMPLATE = (
    "from torch import nn\ndef build(): return nn.Sequential(nn.Linear(4, {0}), nn.ReLU(), nn.Linear({0}, {1}))\n"
)


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "covey.toml").write_text(
        '[model]\nsmaller = ["tiny.py"]\nfreeze = "0"\n[data]\ntest = "test.npz"\n[method]\nname = "alone"\n'
    )
    (tmp_path / "model.py").write_text(MODEL_SOURCE_TEMPLATE.format(8, 3))
    (tmp_path / "tiny.py").write_text(MODEL_SOURCE_TEMPLATE.format(2, 3))
    np.savez(tmp_path / "test.npz", x=np.random.default_rng(0).random((30, 4)), y=np.arange(30) % 3)
    return tmp_path


def export_and_cache(project_directory, name):
    # A directory outside `.covey` would count as a change to the project.
    output_directory = project_directory / ".covey" / name
    output_directory.mkdir(parents=True)
    with ProcessGroup() as process_group:
        model = export_model(Project.load(project_directory), None, output_directory, process_group)
    Workspace(project_directory).cache_export(output_directory)
    return model


def test_each_architecture_is_exported_and_cached_separately(project_directory, caplog):
    caplog.set_level(logging.INFO, "covey")
    for name in ("first", "second"):
        model = export_and_cache(project_directory, name)
        # `freeze` applies to the first layer of the main model only.
        assert [architecture.spec.size for architecture in model.architectures] == [8 * 3 + 3, 4 * 2 + 2 + 2 * 3 + 3]
    assert caplog.text.count("reusing the last export") == 2

    # An edit invalidates the cache, so the new class count is validated.
    (project_directory / "tiny.py").write_text(MODEL_SOURCE_TEMPLATE.format(2, 4))
    with pytest.raises(CoveyError, match=r"tiny\.py has classes 4, and the main model 3"):
        export_and_cache(project_directory, "edited")


@pytest.fixture
def run_info(project_directory):
    project = Project.load(project_directory)
    settings = project.settings.model_dump(mode="json", exclude_none=True)
    return RunInfo(kind="fleet", method="alone", model_digest=compute_model_digest(project), settings=settings)


def test_unchanged_architectures_allow_resume(project_directory, run_info):
    assert find_incompatible_change(run_info, Project.load(project_directory)) is None


def test_removed_architecture_prevents_resume(project_directory, run_info):
    project = Project.load(project_directory, {"model.smaller": None})
    assert "[model] smaller has changed" in find_incompatible_change(run_info, project)


def test_edited_architecture_prevents_resume(project_directory, run_info):
    (project_directory / "tiny.py").write_text(MODEL_SOURCE_TEMPLATE.format(3, 3))
    assert find_incompatible_change(run_info, Project.load(project_directory)) == "tiny.py has changed"


def test_weight_averaging_method_rejects_multiple_architectures(project_directory):
    with pytest.raises(CoveyError, match="fedavg trains one model for all"):
        Project.load(project_directory, {"method.name": "fedavg"})
