"""Tests of local data with a class that the project's classes or window would drop."""

import re
import tomllib

import numpy as np
import pytest

import covey
from coordinator.project import Project
from coordinator.storage.run_store import RunInfo
from coordinator.workspace.resume_checks import compute_model_digest, find_incompatible_change
from tests.support.sample_datasets import write_table

OFFSETS = {"walk": 0, "rest": 3, "fall": 6}


def write_log(path, event_lengths, repeat_count=8):
    """Write a log that repeats one event of each label in `event_lengths`."""
    labels = [label for label, length in event_lengths.items() for _ in range(length)] * repeat_count
    noise = np.random.default_rng(0).normal(0, 0.3, len(labels))
    rows = [[row / 50, noise[row] + OFFSETS[label], label] for row, label in enumerate(labels)]
    return write_table(path, ["time", "force", "activity"], rows)


@pytest.fixture
def project_lacking_fall(tmp_path):
    """A project from the first of two logs, of which only the second has the class `fall`."""
    sample = write_log(tmp_path / "logs/1.csv", {"walk": 1, "rest": 1}, 100)
    write_log(tmp_path / "logs/2.csv", {"walk": 1, "fall": 1, "rest": 1}, 100)
    return covey.init(tmp_path / "project", sample=sample)


def find_setting(message, name):
    return tomllib.loads(re.search(rf"{name} = \[.*?\]", message)[0])[name]


def test_unknown_label_error_suggests_working_settings(project_lacking_fall, tmp_path):
    def simulate(settings):
        return covey.simulate(project_lacking_fall, tmp_path / "logs", overrides={"stop.versions": 20, **settings})

    with pytest.raises(covey.CoveyError, match=r"2\.csv has labels.*fall \(100\).*last layer 3 outputs") as raised:
        simulate({})
    ignored_summary = simulate({"data.ignore_labels": find_setting(str(raised.value), "ignore_labels")})
    assert ignored_summary.devices[1].stock.skipped == {"ignored labels": 100}
    assert ignored_summary.accuracy == 1
    model_file = project_lacking_fall / "model.py"
    model_file.write_text(model_file.read_text().replace("Linear(64, 2)", "Linear(64, 3)"))
    added_class_summary = simulate({"data.classes": find_setting(str(raised.value), "classes")})
    assert added_class_summary.held_out.recalls == (1, 1, 1)


def test_ignoring_a_label_does_not_prevent_a_resume(project_lacking_fall):
    project = Project.load(project_lacking_fall)
    settings = project.settings.model_dump(mode="json", exclude_none=True)
    info = RunInfo(kind="fleet", method="default", model_digest=compute_model_digest(project), settings=settings)
    assert find_incompatible_change(info, Project.load(project_lacking_fall, {"data.ignore_labels": ["fall"]})) is None


def test_check_rejects_unknown_labels(project_lacking_fall, tmp_path):
    with pytest.raises(covey.CoveyError, match=r"fall \(100\)"):
        covey.check(project_lacking_fall, tmp_path / "logs/2.csv")


def test_test_set_with_unknown_labels_is_rejected(project_lacking_fall, tmp_path):
    with pytest.raises(covey.CoveyError, match=r"fall \(100\)"):
        covey.simulate(project_lacking_fall, overrides={"data.test": str(tmp_path / "logs/2.csv")})


@pytest.mark.parametrize(("fall_length", "window"), [(100, 64), (12, 8), (3, None)])
def test_init_chooses_a_window_that_fits_the_shortest_class(tmp_path, fall_length, window):
    sample = write_log(tmp_path / "log.csv", {"walk": 300, "fall": fall_length, "rest": 300})
    project = Project.load(covey.init(tmp_path / "project", sample=sample))
    assert project.settings.data.window == window
    assert np.unique(project.read(sample).y).tolist() == [0, 1, 2]


def test_init_rejects_explicit_window_that_drops_a_class(tmp_path):
    sample = write_log(tmp_path / "log.csv", {"walk": 300, "fall": 12})
    with pytest.raises(covey.CoveyError, match=r"no sample of fall \(longest event: 12 rows\).*window.* to 12"):
        covey.init(tmp_path / "project", sample=sample, window=32)


@pytest.fixture
def project_with_long_falls(tmp_path):
    sample = write_log(tmp_path / "logs/1.csv", {"walk": 100, "fall": 40})
    write_log(tmp_path / "logs/2.csv", {"walk": 100, "fall": 12})
    return covey.init(tmp_path / "project", sample=sample, window=32)


def test_simulation_rejects_window_that_drops_a_class_on_every_device(project_with_long_falls, tmp_path):
    with pytest.raises(covey.CoveyError, match=r"no sample of fall \(longest event: 40 rows\)"):
        covey.simulate(project_with_long_falls, tmp_path / "logs", overrides={"data.window": 64})


def test_class_lost_on_one_device_is_reported(project_with_long_falls, tmp_path, caplog):
    summary = covey.simulate(project_with_long_falls, tmp_path / "logs", overrides={"stop.versions": 10})
    assert "2.csv gives no sample of fall (longest event: 12 rows)" in caplog.text
    assert summary.devices[0].problem is None
    assert summary.devices[1].problem.startswith("8 events are of a class that has no window")
