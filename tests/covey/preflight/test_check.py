"""Tests of `covey check`."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import covey
from coordinator.workspace.project_workspace import Workspace
from covey.preflight import checker
from covey.preflight.job_profiler import JobProfile
from tests.support import sample_datasets
from tests.support.processes import build_set_arguments, needs_fashion_mnist, run_failing_command, run_json_command

DIGITS_WEIGHT_COUNT = 64 * 64 + 64 + 64 * 10 + 10


@pytest.fixture(scope="module")
def table_check(tmp_path_factory):
    """Check one device's table while the project is locked, as it is during a live run."""
    directory = tmp_path_factory.mktemp("check")
    overrides = {"data.classes": ["ok", "fault", "off"], "data.ignore_labels": ["smoking"]}
    project_directory = covey.init(
        directory / "project", sample=sample_datasets.write_labelled_table(directory), overrides=overrides
    )
    device_file = sample_datasets.write_labelled_table(directory / "other", seed=1)
    with device_file.open("a") as file:
        file.write("101325,,20,ok\r\n101325,0.0001,20,smoking\r\n")
    temporary_directory = directory / "tmp"
    temporary_directory.mkdir()
    with pytest.MonkeyPatch.context() as monkeypatch, Workspace(project_directory).acquire_lock():
        monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
        files_before = set(project_directory.rglob("*"))
        result = covey.check(project_directory, device_file)
        changed_files = files_before ^ {*project_directory.rglob("*"), *temporary_directory.iterdir()}
    return SimpleNamespace(result=result, changed_files=changed_files)


def test_check_leaves_no_files(table_check):
    assert not table_check.changed_files


def test_check_counts_classes_and_skipped_rows(table_check):
    normal = sample_datasets.generate_sensor_readings(seed=1)[0]
    fault_count = int((normal[:, 0] + normal[:, 1] > 0).sum())
    data = table_check.result.data
    assert data.classes == {"ok": sample_datasets.ROW_COUNT - fault_count, "fault": fault_count, "off": 0}
    assert sorted(data.skipped.values()) == [1, 1]
    assert "no sample of off" in table_check.result.to_text()


def test_check_holds_out_a_fifth_of_the_rows(table_check):
    row_count = sample_datasets.ROW_COUNT
    data = table_check.result.data
    assert data.held_out == pytest.approx(row_count / 5, abs=3 * (0.2 * 0.8 * row_count) ** 0.5)
    assert data.training == row_count - data.held_out
    assert "overlap" not in table_check.result.to_text()


def test_check_reports_decreasing_loss(table_check):
    training = table_check.result.training
    assert training.loss_falls and training.loss_after < training.loss_before / 2
    assert "the loss falls" in table_check.result.to_text()


def test_memory_estimate_excludes_the_parent_process(table_check):
    # This process has imported torch, which alone exceeds the upper bound.
    assert 50 < table_check.result.memory_mb < 160


def test_step_estimate_scales_with_board_speed(table_check):
    boards = table_check.result.estimated_boards
    assert boards["pi-zero-2w"].step_seconds == pytest.approx(10 * boards["pi-5"].step_seconds)
    assert "estimated, not measured" in table_check.result.to_text()


def test_traffic_estimate_depends_on_method_codecs(digits):
    uncompressed = run_json_command("check", digits, *build_set_arguments(method__name="fedavg"))
    assert uncompressed["model"]["trainable_weights"] == DIGITS_WEIGHT_COUNT and uncompressed["warnings"] == []
    for field in ("job_up_bytes", "job_down_bytes"):
        assert 4 * DIGITS_WEIGHT_COUNT < uncompressed["traffic"][field] < 4 * DIGITS_WEIGHT_COUNT + 2000
    assert uncompressed["traffic"]["first_download_bytes"] > uncompressed["traffic"]["job_down_bytes"]
    compressed = covey.check(digits, overrides={"data.test": None})
    assert compressed.traffic.job_up_bytes < DIGITS_WEIGHT_COUNT
    assert "input_shape = [1, 8, 8] and classes = 10" in compressed.to_text()
    assert not (digits / ".covey").exists()


def test_diverging_training_fails_the_check(digits):
    message = run_failing_command("check", digits, *build_set_arguments(training__learning_rate=100))
    assert "diverge" in message and "learning_rate" in message


@pytest.mark.parametrize(
    ("loss_before", "max_loss", "loss_after", "loss_falls"),
    [(2, 2, 1, True), (-1, -1, -2, True), (2, 90, 1, True), (2, 2.2, 2, False), (2, 90, 2, None), (2, 5, 5, None)],
)
def test_loss_trend_uses_final_and_max_loss(loss_before, max_loss, loss_after, loss_falls):
    profile = JobProfile(step_count=100, loss_before=loss_before, max_loss=max_loss, loss_after=loss_after)
    if loss_falls is None:
        with pytest.raises(covey.CoveyError, match="diverges"):
            checker.evaluate_loss_trend(profile)
    else:
        assert checker.evaluate_loss_trend(profile).loss_falls == loss_falls


def test_out_of_range_labels_fail_the_check(digits, tmp_path):
    np.savez(tmp_path / "wrong.npz", x=np.zeros((5, 1, 8, 8)), y=np.arange(7, 12))
    with pytest.raises(covey.CoveyError, match="labels from 7 to 11"):
        covey.check(digits, tmp_path / "wrong.npz")


@pytest.mark.parametrize(
    ("data", "overrides", "message"),
    [
        ("nothing.csv", {}, "does not exist"),
        (None, {"data.train": "nothing.npz"}, "with --data"),
        (None, {"data.test": None, "data.held_out": 0}, "needs something to score on"),
    ],
)
def test_missing_data_fails_the_check(digits, data, overrides, message):
    with pytest.raises(covey.CoveyError, match=message):
        covey.check(digits, data, overrides=overrides)


@pytest.mark.full
@pytest.mark.parametrize("task", ["sensors", pytest.param("fashion-mnist", marks=needs_fashion_mnist)])
def test_estimates_match_emulation(tmp_path, task):
    """With `-s`, this test prints the estimates beside the measurements."""
    project_directory = covey.init(tmp_path / "project", task)
    if task == "fashion-mnist":
        covey.partition(project_directory, project_directory / "logs", overrides={"fleet.devices": 8})
    data = sorted(path for path in (project_directory / "logs").iterdir() if path.is_dir() or path.suffix == ".npz")[0]
    # Evaluation traffic is estimated separately, so evaluation runs only at the end.
    no_evaluation = {"data.test": None, "stop.accuracy": None, "evaluation.every_seconds": 1e6}
    result = covey.check(project_directory, data, overrides=no_evaluation)
    peak_memory_mb = []
    summaries = []

    def record_progress(summary):
        summaries.append(summary)
        for child in psutil.Process().children():
            if f"--data={data}" in child.cmdline():
                status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
                peak_memory_mb.extend(int(line.split()[1]) * 1024 / 1e6 for line in status if line.startswith("VmHWM"))

    covey.emulate(
        project_directory,
        project_directory / "logs",
        overrides=no_evaluation | {"stop.versions": 60},
        watch=record_progress,
    )
    # A single device, with a core to itself, runs one job and evaluates the result.
    single_device = no_evaluation | {
        "stop.versions": 1,
        "data.train": str(data),
        "fleet.devices": 1,
        "training.steps": 500,
    }
    first_job = covey.emulate(project_directory, overrides=single_device)
    with Workspace(project_directory).open_run() as store:
        emulated_step_s = store.read_devices()[0].step_s
        print(f"{task}: step, ms: check {1000 * result.step_seconds:.2f}, emulation {1000 * emulated_step_s:.2f}")
    first_summary, *_, last_summary = (summary for summary in summaries if 5 <= summary.versions < 60)
    job_count = last_summary.updates - first_summary.updates
    comparisons = {
        "memory, MB": (result.memory_mb, max(peak_memory_mb), 0.15),
        "first job and score, bytes down": (
            result.traffic.first_download_bytes + result.traffic.served_model_bytes,
            first_job.bytes_down,
            0.15,
        ),
        "up, bytes a job": (
            result.traffic.job_up_bytes,
            (last_summary.bytes_up - first_summary.bytes_up) / job_count,
            0.35,
        ),
        "down, bytes a job": (
            result.traffic.job_down_bytes,
            (last_summary.bytes_down - first_summary.bytes_down) / job_count,
            0.35,
        ),
    }
    for name, (estimated, measured, _) in comparisons.items():
        print(f"{task}: {name}: check {estimated:.0f}, emulation {measured:.0f}")
    for estimated, measured, tolerance in comparisons.values():
        assert estimated == pytest.approx(measured, rel=tolerance)
