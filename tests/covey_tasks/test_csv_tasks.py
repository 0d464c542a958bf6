"""Tests of the built-in tasks that read CSV files."""

import re
import subprocess
import sys

import pytest

import covey
from coordinator.project import Project
from covey.project_init import list_task_names
from tests.support.processes import run_command


def get_device_data_directory(project_directory):
    return project_directory / "logs" if (project_directory / "logs").exists() else None


def run_threshold_script(project_directory):
    command = [
        sys.executable,
        project_directory / "threshold.py",
        covey.export(project_directory, project_directory / "model.onnx"),
    ]
    return {
        name: float(value) for name, value in re.findall(r"(.+): ([\d.]+)", subprocess.check_output(command, text=True))
    }


def test_init_help_lists_every_task():
    text = re.sub(r"-\s+", "-", run_command("init", "--help").stdout)
    assert all(name in text for name in list_task_names())


@pytest.mark.parametrize(("task", "licence"), [("sensors", "Burns"), ("anomalies", "Burns"), ("table", "CC BY 4.0")])
def test_task_copy_has_attribution_and_valid_data(tmp_path, task, licence):
    project = Project.load(covey.init(tmp_path, task))
    assert licence in (tmp_path / "DATA.md").read_text()
    assert not (tmp_path / "prepare.py").exists() and not (tmp_path / "source").exists()
    assert not project.read(project.path(project.settings.data.train)).skipped


def test_prediction_rows_are_not_in_training_logs(tmp_path):
    def read_sensor_rows(file):
        return {tuple(line.split(",")[1:7]) for line in file.read_text().splitlines()[1:]}

    prediction_rows = read_sensor_rows(covey.init(tmp_path, "sensors") / "new.csv")
    assert len(prediction_rows) == 7 * 40 and all(
        prediction_rows.isdisjoint(read_sensor_rows(log)) for log in tmp_path.glob("logs/*/*.csv")
    )


@pytest.mark.parametrize(
    ("task", "train"),
    [
        ("table", covey.simulate),
        pytest.param("table", covey.emulate, marks=pytest.mark.full),
        pytest.param("sensors", covey.simulate, marks=pytest.mark.full),
        pytest.param("sensors", covey.emulate, marks=pytest.mark.full),
    ],
)
def test_classifier_reaches_target_accuracy(tmp_path, task, train):
    summary = train(covey.init(tmp_path, task), get_device_data_directory(tmp_path))
    assert summary.stopped_by == "accuracy" and summary.accuracy >= 0.95


@pytest.mark.parametrize("train", [covey.simulate, pytest.param(covey.emulate, marks=pytest.mark.full)])
def test_autoencoder_detects_anomalies_of_unseen_people(tmp_path, train):
    # Real jobs stop early on a busy machine, so emulation keeps the task's full 100 versions.
    overrides = {"stop.versions": 40} if train is covey.simulate else {}
    train(covey.init(tmp_path, "anomalies"), get_device_data_directory(tmp_path), overrides=overrides)
    metrics = run_threshold_script(tmp_path)
    assert metrics["ROC AUC"] > 0.9 and metrics["caught"] > 4 * metrics["false alarms"]
