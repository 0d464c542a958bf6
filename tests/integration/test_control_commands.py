"""Tests pause, resume and rollback, and that a collapsed or non-finite version is never served."""

import math

import numpy as np
import pytest

import covey
from coordinator.core.events import RollBackModel, SetPaused, VersionEvaluated
from coordinator.server import control_commands
from fleet_protocol.messages import Job
from scripts.benchmarks.harness import COORDINATOR, ENDLESS
from tests.support.file_corruption import zero_file
from tests.support.memory_fleet import MemoryFleet
from tests.support.processes import run_failing_command, run_json_command
from tests.support.quadratic_model import make_samples_with_optimum

ONE_STEP_SETTINGS = {"method": {"name": "fedbuff", "buffer_size": 1}, "training": {"steps": 1}}
TEST_SET_SETTINGS = ONE_STEP_SETTINGS | {"data": {"test": "test.npz"}}


def evaluate_next_version(fleet, accuracy, loss, recalls=()):
    """Train for 3 s, answer the newest `EvaluateVersion` request with these metrics, and return the request."""
    request = fleet.run(duration_s=3).evaluations[-1]
    fleet.deliver_to_coordinator(VersionEvaluated(request.version, accuracy, loss, recalls))
    return request


@pytest.mark.parametrize(
    ("good_metrics", "collapsed_metrics"),
    [
        ((0.9, 0.3), (0.1, 2.3)),
        ((0.9, 0.3), (0.9, math.nan)),
        ((None, 0.3), (None, math.inf)),
        ((None, 0.3), (None, 30.0)),
        ((0.95, 0.1, (0.95, 0.95)), (0.5, 0.7, (1.0, 0.0))),
        ((0.97, 0.1, (0.99, 0.8)), (0.9, 0.4, (1.0, 0.0))),
    ],
)
def test_collapsed_version_is_never_served(good_metrics, collapsed_metrics, tmp_path):
    fleet = MemoryFleet(TEST_SET_SETTINGS, run_directory=tmp_path)
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    evaluate_next_version(fleet, *good_metrics)
    last_good = evaluate_next_version(fleet, *good_metrics)
    for _ in range(2):
        evaluate_next_version(fleet, *collapsed_metrics)
        fleet.restart_coordinator()
        assert fleet.core.state.served_evaluation.version == last_good.version
        assert np.array_equal(fleet.store.read_served_weights(), last_good.weights)
    assert sum("has collapsed" in message for message in fleet.log_messages) == 1
    recovered = evaluate_next_version(fleet, *good_metrics)
    assert np.array_equal(fleet.store.read_served_weights(), recovered.weights)


def test_collapsed_version_does_not_replace_corrupt_served_version(tmp_path, caplog):
    fleet = MemoryFleet(TEST_SET_SETTINGS, run_directory=tmp_path)
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    requests = {accuracy: evaluate_next_version(fleet, accuracy, 1.0) for accuracy in (0.1, 0.8, 0.9)}
    evaluate_next_version(fleet, 0.1, 1.0)
    served_digest = fleet.store.read_manifest().array_digests["served"]
    zero_file(tmp_path / "weights" / f"{served_digest}.safetensors")
    fleet.restart_coordinator()
    evaluate_next_version(fleet, 0.1, 1.0)
    assert np.array_equal(fleet.store.read_served_weights(), requests[0.8].weights)
    assert f"serving version {requests[0.8].version}" in caplog.text


def test_non_finite_step_is_never_published():
    fleet = MemoryFleet(ONE_STEP_SETTINGS | {"method": {"name": "fedbuff", "buffer_size": 1, "server_rate": 1e38}})
    fleet.add_device("pi", make_samples_with_optimum(1e4))
    assert fleet.run(duration_s=5).core.state.version == 0
    assert list(fleet.last_checkpoint.arrays["served"]) == list(fleet.weights) == [0]
    assert any("not finite" in message for message in fleet.log_messages)


@pytest.fixture
def paused_fleet():
    """Return a fleet with a limit of 30 s that has been paused for 1000 s, since the middle of its third job."""
    fleet = MemoryFleet(ONE_STEP_SETTINGS | {"stop": {"seconds": 30}})
    fleet.add_device("pi", make_samples_with_optimum(1.0), job_duration_s=4)
    fleet.run(duration_s=10.5).deliver_to_coordinator(SetPaused(True))
    return fleet.run(duration_s=1000)


def test_paused_run_accepts_job_in_progress_and_assigns_no_other(paused_fleet):
    assert paused_fleet.core.state.update_count == 3


def test_paused_time_does_not_count_towards_time_limit(paused_fleet):
    assert paused_fleet.core.state.elapsed_s == 10
    assert paused_fleet.core.state.stop_reason is None
    paused_fleet.deliver_to_coordinator(SetPaused(False))
    assert paused_fleet.run().now == pytest.approx(1030.5)


def test_work_started_before_rollback_does_not_affect_model():
    settings = TEST_SET_SETTINGS | {"compression": {"upload": "top-k", "download": "patch"}}
    fleet = MemoryFleet(settings, weight_count=50)
    fleet.add_device("fast", make_samples_with_optimum(1.0))
    fleet.add_device("offline", make_samples_with_optimum(1.0), job_duration_s=5)
    target_weights = evaluate_next_version(fleet, 0.5, 1.0).weights
    target_evaluation = fleet.core.state.served_evaluation
    fleet.disconnect_device("offline")
    restored_version = fleet.run(duration_s=10).core.state.version + 1
    fleet.sent_messages.clear()

    fleet.deliver_to_coordinator(RollBackModel(target_weights, target_evaluation))
    fleet.deliver_to_coordinator(VersionEvaluated(fleet.evaluations[-1].version, 0.9, 0.1))
    assert fleet.core.state.served_evaluation.version == restored_version
    assert fleet.core.state.served_evaluation.accuracy == 0.5

    fleet.reconnect_device("offline")
    assert fleet.run(duration_s=0.5).update_acks["offline", 1] == "its job is closed"
    assert not fleet.weights.any()
    sent_jobs = {(name, message.version) for name, message in fleet.sent_messages if isinstance(message, Job)}
    assert sent_jobs == {(name, restored_version) for name in fleet.agents}


def test_corrupt_command_file_is_deleted(tmp_path):
    (tmp_path / "0.order").write_bytes(bytes(20))
    assert control_commands.drain_commands(tmp_path) == {}
    assert not list(tmp_path.iterdir())


def test_control_commands_apply_to_running_and_stopped_coordinator(harness):
    project = harness.project

    def export_served_weights():
        return covey.export(project, harness.work_directory / "model.safetensors").read_bytes()

    harness.start_agent("pi", "--step-seconds", 0.001)
    harness.start_coordinator(ENDLESS)
    harness.wait_for_status(lambda run: (run.accuracy or 0) > 0.8)

    # A running coordinator applies the commands itself.
    assert run_json_command("pause", project)["paused"]
    paused = harness.wait_for_status(lambda run: run.devices[0].state == "idle" and run.served_version == run.versions)
    trained_weights = export_served_weights()
    assert "Choose with --to from: 0, " in run_failing_command("rollback", project, "--to", 10**6)
    summary = run_json_command("rollback", project, "--to", 0)
    assert summary["versions"] == summary["served_version"] == paused.versions + 1
    assert summary["running"]
    assert (summary["updates"], summary["seconds"]) == (paused.updates, paused.seconds)
    assert summary["accuracy"] == covey.history(project)[0].accuracy
    assert export_served_weights() != trained_weights

    # Without a coordinator, the commands modify the stored run.
    harness.kill(COORDINATOR)
    summary = run_json_command("rollback", project, "--to", paused.versions)
    assert (summary["versions"], summary["accuracy"]) == (paused.versions + 2, paused.accuracy)
    assert summary["paused"]
    assert export_served_weights() == trained_weights
    best_accuracy = max(point["accuracy"] for point in run_json_command("rollback", project, "--list"))
    assert covey.rollback(project).accuracy == best_accuracy
    assert not run_json_command("resume", project)["paused"]
    assert covey.pause(project).paused

    # The next coordinator starts paused.
    harness.restart(COORDINATOR)
    assert harness.wait_for_status(lambda run: run.devices[0].state == "idle").updates == paused.updates
    run_json_command("resume", project)
    assert harness.wait_for_updates(paused.updates + 4).refused == 0
