"""Tests evaluation and prediction with a real coordinator that has no data, and real agents that read CSV files."""

import csv
import io
import json
import shutil
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest
from sklearn.datasets import load_wine

import covey
from coordinator.subprocesses import ProcessGroup
from edge_agent.storage.served_model_store import ServedModelRecord, ServedModelStore
from fleet_protocol import tensors
from tests.support.processes import BIN_DIRECTORY, run_command, run_failing_command, run_json_command, wait_until

WINE = load_wine()
WINE_COUNT = 178
COLUMNS = list(WINE.feature_names)
CLASS_NAMES = ["=1+1", "<script>", "plain"]
FIRST_ROW_REVERSED = dict(zip(COLUMNS[::-1], WINE.data[0, ::-1], strict=True))
LINEAR_MODEL_SOURCE = "from torch import nn\n\ndef build():\n    return nn.Linear(13, 3)\n"
BACKBONE_MODEL_SOURCE = """
from torch.nn import Flatten, Linear, ReLU, Sequential

def build():
    return Sequential(Flatten(), Linear(64, 1000), ReLU(), Linear(1000, 1000), ReLU(), Linear(1000, 10))
"""
SETTINGS_TOML = f"""
[data]
columns = {json.dumps(COLUMNS)}
label = "cultivar"
classes = {json.dumps(CLASS_NAMES)}
standardise = true

[fleet]
min_samples = 1
"""


class CompletedWineRun(NamedTuple):
    directory: Path
    project: Path
    summary: dict
    late_without_data: object
    """The `DeviceSummary` of `late` before it had any file."""
    late_with_one_file: object
    predictor: covey.Predictor
    """A predictor for `late` that was opened during the run, at `initial_predictor_version`."""
    initial_predictor_version: int


def format_csv(row_indices, columns=COLUMNS):
    rows = [[*columns, "cultivar"]]
    for index in row_indices:
        features = [WINE.data[index, COLUMNS.index(column)] for column in columns]
        rows.append([*features, CLASS_NAMES[WINE.target[index]]])
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def create_wine_project(project):
    project.mkdir()
    (project / "model.py").write_text(LINEAR_MODEL_SOURCE)
    (project / "covey.toml").write_text(SETTINGS_TOML)
    return project


def wait_for_device(project, name, condition):
    """Return the first `DeviceSummary` of the device `name` that satisfies `condition`."""

    def find_device():
        try:
            devices = covey.status(project).devices
        except covey.CoveyError:
            return None
        return next((device for device in devices if device.name == name and condition(device)), None)

    return wait_until(find_device)


@pytest.fixture(autouse=True, scope="module")
def lower_min_samples():
    """A device's part of the 178 wines has fewer held-out samples than an agent requires by default."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("COVEY_MIN_SAMPLES", "1")
        yield


@pytest.fixture(scope="module")
def wine_run(tmp_path_factory):
    """Complete a run on two devices: `sharing` opts in to disclosures and lacks a class, and `late` starts empty."""
    directory = tmp_path_factory.mktemp("wine")
    project = create_wine_project(directory / "project")
    for name in ("sharing", "late"):
        (directory / name).mkdir()
        covey.enroll(project, name, directory / f"{name}.bundle")
    unknown_label_row = "1," * 13 + "vinegar\n"
    (directory / "sharing/log.csv").write_text(format_csv(range(0, 130, 2), COLUMNS[::-1]) + unknown_label_row)
    (directory / "all.csv").write_text(format_csv(range(WINE_COUNT)))
    with ProcessGroup() as process_group:

        def start_process(program, name, *arguments):
            command = [str(BIN_DIRECTORY / program), *map(str, arguments)]
            return process_group.start_process(command, directory / f"{name}.log")

        def start_agent(name, *options):
            arguments = ["run", directory / f"{name}.bundle", "--data", directory / name, *options]
            return start_process("covey-agent", name, *arguments)

        coordinator = start_process("covey", "coordinator", "run", project)
        wait_until(lambda: "trains by" in (directory / "coordinator.log").read_text())
        agents = [start_agent("sharing", "--share", "feature-sums", "--share", "class-scores"), start_agent("late")]
        late_without_data = wait_for_device(project, "late", lambda device: "no data" in (device.unavailable or ""))
        wait_for_device(project, "sharing", lambda device: device.updates)
        (directory / "late/a.csv").write_text(format_csv(range(1, WINE_COUNT, 4)))
        late_with_one_file = wait_for_device(project, "late", lambda device: device.updates)
        (directory / "late/b.csv").write_text(format_csv(range(3, WINE_COUNT, 4)))
        wait_for_device(project, "late", lambda device: device.samples > late_with_one_file.samples)
        wait_until(lambda: (directory / "late.bundle.state/served/model.v1").exists())
        predictor = covey.Predictor(directory / "late.bundle")
        initial_predictor_version = predictor.version
        coordinator.terminate()
        assert coordinator.wait(60) == 0
        resumed_coordinator = start_process("covey", "resumed", "run", project, "--set", "stop.accuracy=0.9")
        assert [process.wait(60) for process in (resumed_coordinator, *agents)] == [0, 0, 0]
    summary = run_json_command("status", project)
    return CompletedWineRun(
        directory, project, summary, late_without_data, late_with_one_file, predictor, initial_predictor_version
    )


def test_device_without_data_reports_unavailable(wine_run):
    assert wine_run.late_without_data.state == "unavailable"
    assert wine_run.late_without_data.samples == 0
    assert "Waiting for that" in (wine_run.directory / "late.log").read_text()


def test_device_loads_files_added_during_run(wine_run):
    assert wine_run.late_with_one_file.samples + wine_run.late_with_one_file.stock.held_out == 45
    late, _ = covey.status(wine_run.project).devices
    assert late.samples + late.stock.held_out == 45 + 44


def test_run_stops_on_aggregated_held_out_accuracy(wine_run):
    assert wine_run.summary["stopped_by"] == "accuracy"
    assert wine_run.summary["accuracy"] == wine_run.summary["held_out"]["accuracy"] >= 0.9


def test_only_opted_in_device_reports_class_scores(wine_run):
    late, sharing = wine_run.summary["devices"]
    assert late["score"]["classes"] is None
    # Only `late` has samples of class 2.
    assert sharing["score"]["classes"][2] == [0, 0]
    assert wine_run.summary["held_out"]["recalls"][2] is None


def test_status_shows_held_out_metrics_and_skipped_rows(wine_run):
    _, sharing = wine_run.summary["devices"]
    assert sharing["stock"]["skipped"] == {"unknown labels": 1}
    output = run_command("status", wine_run.project).stdout
    for expected in ("worst tenth", "unknown labels: 1", "<script>"):
        assert expected in output


def predict_all_wines(wine_run, *options):
    arguments = ["predict", wine_run.directory / "sharing.bundle", "--data", wine_run.directory / "all.csv"]
    return run_command(*arguments, *options, program="covey-agent").stdout


def test_offline_predictions_match_exported_model_on_raw_features(wine_run):
    session = onnxruntime.InferenceSession(covey.export(wine_run.project, wine_run.directory / "model.onnx"))
    (expected_outputs,) = session.run(None, {"x": WINE.data.astype(np.float32)})
    result = json.loads(predict_all_wines(wine_run, "--json"))
    assert result["version"] == wine_run.summary["served_version"]
    outputs = [prediction["output"] for prediction in result["predictions"]]
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-3)
    labels = [prediction["label"] for prediction in result["predictions"]]
    assert np.mean(labels == np.take(CLASS_NAMES, WINE.target)) > 0.9


def test_csv_predictions_name_source_line_and_escape_formulas(wine_run):
    first_row = next(csv.DictReader(io.StringIO(predict_all_wines(wine_run))))
    assert first_row["place"] == "all.csv:2"
    assert first_row["label"] == "'=1+1"


def test_predictor_reloads_newest_model(wine_run):
    prediction = wine_run.predictor.predict(WINE.data[0])
    assert prediction.version == wine_run.summary["served_version"] > wine_run.initial_predictor_version


def test_predictor_accepts_arrays_and_columns_in_any_order(wine_run):
    prediction = wine_run.predictor.predict(FIRST_ROW_REVERSED)
    assert prediction.label == "=1+1"
    assert 0.5 < prediction.confidence <= 1
    np.testing.assert_allclose(wine_run.predictor.predict(WINE.data[0]).output, prediction.output)
    predictions = wine_run.predictor.predict_many([FIRST_ROW_REVERSED, WINE.data[-1]])
    assert [prediction.label for prediction in predictions] == ["=1+1", "plain"]


@pytest.mark.parametrize(
    ("sample", "expected_cause"),
    [
        (FIRST_ROW_REVERSED | {"hue": "?"}, "hue"),
        (WINE.data[0, 1:], "shape"),
        ([1e300] * 13, "NaN"),
        ([[1], []], "shape"),
    ],
)
def test_predictor_rejects_invalid_sample(wine_run, sample, expected_cause):
    with pytest.raises(covey.CoveyError, match=expected_cause):
        wine_run.predictor.predict(sample)


@pytest.fixture
def served_model_store(wine_run, tmp_path):
    return ServedModelStore(shutil.copytree(wine_run.directory / "sharing.bundle.state/served", tmp_path / "served"))


def test_prediction_never_mixes_two_versions_during_concurrent_writes(served_model_store):
    model = served_model_store.load_model()
    graphs = served_model_store.load_graphs(model.snapshot)
    predictor = covey.Predictor(served_model_store.directory)

    def save_versions(versions):
        for version in versions:
            # With zero weights and this bias, each output equals the version.
            weights = tensors.encode_weights(np.array([0] * 39 + [version] * 3, np.float32))
            snapshot = model.snapshot.model_copy(update={"version": version})
            served_model_store.save_model(ServedModelRecord(snapshot, model.data_config_bytes, weights.data), graphs)

    save_versions([1])
    writer_thread = threading.Thread(target=save_versions, args=[range(2, 60)])
    writer_thread.start()
    while writer_thread.is_alive():
        prediction = predictor.predict(WINE.data[0])
        assert list(prediction.output) == [prediction.version] * 3
    assert predictor.version == 59


def truncate_served_model(store):
    store.model_path.write_bytes(store.model_path.read_bytes()[:-1])


def test_predictor_keeps_loaded_model_when_file_is_corrupt(served_model_store):
    predictor = covey.Predictor(served_model_store.directory)
    loaded_version = predictor.version
    truncate_served_model(served_model_store)
    assert predictor.predict(WINE.data[0]).version == loaded_version


def test_predict_command_reports_corrupt_model(served_model_store):
    truncate_served_model(served_model_store)
    arguments = ["predict", "--served", served_model_store.directory, "--data", "x.csv"]
    assert "corrupt" in run_failing_command(*arguments, program="covey-agent")


def test_predict_command_reports_missing_model(tmp_path):
    arguments = ["predict", tmp_path / "a.bundle", "--data", "x.csv"]
    assert "no served model" in run_failing_command(*arguments, program="covey-agent")


def test_simulation_standardises_features_and_aggregates_held_out_scores(tmp_path):
    project = create_wine_project(tmp_path / "project")
    data_directory = tmp_path / "devices"
    data_directory.mkdir()
    for index in range(3):
        (data_directory / f"{index}.csv").write_text(format_csv(range(index, WINE_COUNT, 3)))
    summary = covey.simulate(project, data_directory, overrides={"stop.accuracy": 0.95, "stop.versions": 200})
    accuracies = [device.score.accuracy for device in summary.devices]
    sample_counts = [device.score.samples for device in summary.devices]
    assert summary.stopped_by == "accuracy"
    assert summary.accuracy == pytest.approx(np.average(accuracies, weights=sample_counts))
    assert summary.held_out.worst_tenth == min(accuracies)


def test_frozen_backbone_is_sent_once_for_training_and_prediction(digits, tmp_path, start):
    (digits / "model.py").write_text(BACKBONE_MODEL_SOURCE)
    bundle_path = covey.enroll(digits, "pi", tmp_path / "pi.bundle")
    start("run", bundle_path, "--data", digits / "train.npz", "--stay", program="covey-agent")
    summary = covey.run(digits, overrides={"model.freeze": ["1", "3"], "stop.versions": 3, "data.held_out": 0.1})
    assert 3e6 < summary.bytes_down < 6e6  # The backbone has a million float32 weights.
    assert summary.held_out.version == summary.served_version
    x = np.load(digits / "test.npz")["x"]
    session = onnxruntime.InferenceSession(covey.export(digits, tmp_path / "model.onnx"))
    (expected_outputs,) = session.run(None, {"x": x.astype(np.float32)})
    outputs = [prediction.output for prediction in covey.Predictor(bundle_path).predict_many(x)]
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-3)


def test_device_status_follows_data_file_that_grows_and_is_deleted(tmp_path, start):
    project = create_wine_project(tmp_path / "project")
    data_path = tmp_path / "log.csv"
    data_path.write_text(format_csv(range(0, WINE_COUNT, 9)))
    bundle_path = covey.enroll(project, "pi", tmp_path / "pi.bundle")
    coordinator = start("run", project)
    start("run", bundle_path, "--data", data_path, "--share", "feature-sums", "--stay", program="covey-agent")
    wait_until(lambda: "no device shares its feature sums" in coordinator.log.read_text())
    data_path.write_text(format_csv(range(WINE_COUNT)))
    assert wait_for_device(project, "pi", lambda device: device.updates).stock.held_out > 0
    data_path.unlink()
    assert wait_for_device(project, "pi", lambda device: device.unavailable).stock.held_out == 0
