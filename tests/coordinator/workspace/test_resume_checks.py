"""Tests which changes to the settings and to the initial weights prevent resuming a run."""

import pytest

from coordinator.project import Project
from coordinator.storage.run_store import RunInfo
from coordinator.workspace.resume_checks import compute_model_digest, find_incompatible_change
from fleet_protocol.errors import CoveyError

SETTINGS = """
[model]
weights = "start.pt"
freeze = "backbone"
[data]
columns = ["a", "b"]
label = "y"
"""


@pytest.fixture
def find_change(tmp_path):
    for name, content in {"covey.toml": SETTINGS, "model.py": "", "start.pt": "first"}.items():
        (tmp_path / name).write_text(content)
    project = Project.load(tmp_path)
    settings = project.settings.model_dump(mode="json", exclude_none=True)
    info = RunInfo(kind="fleet", method="default", model_digest=compute_model_digest(project), settings=settings)
    return lambda overrides=None: find_incompatible_change(info, Project.load(tmp_path, overrides))


@pytest.mark.parametrize(
    ("overrides", "expected_change"),
    [
        ({"training.batch_size": 7, "data.held_out": 0.1, "model.freeze": ["backbone"]}, None),
        ({"model.freeze": []}, '[model] freeze has changed from ["backbone"]'),
        ({"model.fresh": ["head"]}, "[model] fresh has changed from its default"),
        ({"model.weights": "other.pt"}, '[model] weights has changed from "start.pt"'),
        ({"data.columns": ["b", "a"]}, '[data] columns has changed from ["a", "b"]'),
        ({"data.standardise": True}, "[data] standardise has changed from its default"),
    ],
)
def test_only_changed_model_or_layout_setting_prevents_resume(overrides, expected_change, find_change):
    assert find_change(overrides) == expected_change


def test_edited_weights_file_prevents_resume(find_change, tmp_path):
    (tmp_path / "start.pt").write_text("second")
    assert find_change() == "start.pt has changed"


def test_missing_weights_file_is_reported_with_its_setting(find_change, tmp_path):
    (tmp_path / "start.pt").unlink()
    with pytest.raises(CoveyError, match=r"Cannot read the weights .*start\.pt.*Check \[model\] weights"):
        find_change()
