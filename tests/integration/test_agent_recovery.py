"""Tests agent processes that are killed, overheat, or lack power, time or memory."""

import os
import re
import sys
import threading

import numpy as np
import psutil
import pytest
import safetensors.numpy

import covey
from coordinator.export import ExportedModel
from edge_agent.service import Agent, AgentOptions
from edge_agent.storage.job_checkpoint import decode_job_checkpoint
from fleet_protocol import mqtt_connection
from fleet_protocol.bundle import DeviceBundle
from fleet_protocol.events import Connected
from fleet_protocol.topics import TopicScheme
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.readers import read_samples
from scripts.benchmarks.harness import COMPRESSED, COORDINATOR, ENDLESS
from scripts.benchmarks.recovery.agent_storage import read_job_checkpoint
from tests.edge_agent.fake_sysfs import RASPBERRY_PI_SYSFS, TEMPERATURE_PATH, VOLTAGE_ALARM_PATH, write_sysfs
from tests.support.file_corruption import ALL_CORRUPTIONS, zero_file
from tests.support.processes import needs_mosquitto, wait_for_event, wait_until

LONG_JOB_SETTINGS = ENDLESS | {"training.steps": 10**9}
HELD_OUT_SETTINGS = ENDLESS | {"data.held_out": 0.2}
LAST_LAYER_WEIGHT_COUNT = 64 * 10 + 10
MODEL_DIRECTORY = ".covey/runs/0001-fleet/model"

# This simulates a user's reader or model that calls `sys.exit`, which `except Exception` does not catch.
EXITING_AGENT_SOURCE = """
import sys, unittest.mock, edge_agent.cli
unittest.mock.patch({target!r}, lambda *_: sys.exit(0)).start()
edge_agent.cli.main()
"""


def read_completed_step_count(state_directory):
    checkpoint = read_job_checkpoint(state_directory)
    return checkpoint.completed_step_count if checkpoint else 0


def wait_for_more_updates(harness):
    return harness.wait_for_updates(covey.status(harness.project).updates + 4)


def test_job_progress_survives_agent_kills_until_update_is_accepted(harness):
    state_directory = harness.get_state_directory("pi")
    harness.start_agent("pi", "--step-seconds", 0.01)
    harness.start_coordinator(LONG_JOB_SETTINGS)
    harness.wait_until(lambda: read_job_checkpoint(state_directory))

    # The agent resumes from its checkpoint, although its cached graph is corrupt.
    harness.kill("pi")
    saved_step_count = read_completed_step_count(state_directory)
    zero_file(state_directory / "graph.v1")
    harness.restart("pi")
    harness.wait_until(lambda: read_completed_step_count(state_directory) > saved_step_count)
    assert f"resuming job 1 at step {saved_step_count}" in harness.read_log("pi")
    assert "graph is corrupt" in harness.read_log("pi")

    # SIGTERM turns the progress into an update, which stays on disk while the coordinator is down.
    harness.kill(COORDINATOR)
    assert harness.stop("pi") == 0
    pending_result = decode_job_checkpoint((state_directory / "work.v1").read_bytes()).result
    assert pending_result.step_count > saved_step_count
    harness.restart("pi")
    harness.wait_until(lambda: "never acknowledged" in harness.read_log("pi"))
    harness.kill("pi")
    harness.restart("pi")
    harness.restart(COORDINATOR)
    harness.wait_until(lambda: f"job 1 accepted: {pending_result.step_count} steps" in harness.read_log("pi"))
    assert covey.status(harness.project).updates == 1


def test_overheating_undervoltage_and_sigterm_send_completed_steps(harness):
    expected_reasons = {
        "hot": "it is too hot, at 85 C",
        "low-voltage": "its supply voltage is too low",
        "stopped": "its agent was stopped",
    }
    sysfs_roots = {name: write_sysfs(RASPBERRY_PI_SYSFS, harness.work_directory / name) for name in expected_reasons}
    for name, sysfs_root in sysfs_roots.items():
        harness.start_agent(name, "--step-seconds", 0.02, "--sysfs", sysfs_root)
    harness.start_coordinator(LONG_JOB_SETTINGS)
    harness.wait_until(lambda: all(read_job_checkpoint(harness.get_state_directory(name)) for name in sysfs_roots))

    (sysfs_roots["hot"] / TEMPERATURE_PATH).write_text("85000\n")
    (sysfs_roots["low-voltage"] / VOLTAGE_ALARM_PATH).write_text("1\n")
    assert harness.stop("stopped") == 0
    summary = harness.wait_for_status(
        lambda run: run.updates == 3 and all(device.problem for device in run.devices[:2])
    )
    assert {device.name: device.cut_short for device in summary.devices} == expected_reasons
    for device in summary.devices[:2]:
        assert device.problem == expected_reasons[device.name]

    (sysfs_roots["hot"] / TEMPERATURE_PATH).write_text("60000\n")
    harness.wait_until(lambda: read_job_checkpoint(harness.get_state_directory("hot")))


def test_slow_device_with_weight_limit_sends_last_layer_by_deadline(harness):
    harness.start_agent("pi", "--step-seconds", 0.01, "--max-weights", 1000)
    harness.start_coordinator(LONG_JOB_SETTINGS | COMPRESSED | {"training.deadline_seconds": 0.2, "stop.versions": 4})
    assert harness.wait_for_exit(COORDINATOR) == 0
    assert covey.status(harness.project).devices[0].cut_short == "its deadline came"
    step_counts = re.findall(r"accepted: (\d+) steps", harness.read_log("pi"))
    assert step_counts
    assert all(0 < int(step_count) <= 20 for step_count in step_counts)  # 0.2 s / 0.01 s

    model = ExportedModel(harness.project / MODEL_DIRECTORY)
    initial_tensors = model.spec.get_tensor_views(model.initial_weights)
    export_path = covey.export(harness.project, harness.work_directory / "model.safetensors")
    trained_tensors = safetensors.numpy.load_file(export_path)
    changed_names = [name for name, tensor in initial_tensors.items() if (trained_tensors[name] != tensor).any()]
    assert changed_names == ["layers.3.weight", "layers.3.bias"]
    assert (harness.get_state_directory("pi") / "graph.v1").read_bytes() == model.build_graph_payload(2)


def test_pruned_graph_matches_full_gradient_on_trained_tensors_only(exported_digits):
    model = ExportedModel(exported_digits / MODEL_DIRECTORY)
    batch = read_samples(exported_digits / "train.npz").get_batch(slice(32), model.spec.data)

    def compute_loss_and_gradient(first_tensor_index):
        trainer = GraphTrainer(model.prune_train_graph(first_tensor_index))
        trainer.weights[:] = model.initial_weights
        return trainer.compute_gradient(*batch, np.random.default_rng(0)), trainer.gradient.copy()

    full_loss, full_gradient = compute_loss_and_gradient(0)
    pruned_loss, pruned_gradient = compute_loss_and_gradient(model.spec.find_first_trained_tensor(1000))
    last_layer = slice(-LAST_LAYER_WEIGHT_COUNT, None)
    earlier_layers = slice(-LAST_LAYER_WEIGHT_COUNT)
    assert pruned_loss == full_loss
    assert full_gradient[last_layer].any()
    assert np.array_equal(pruned_gradient[last_layer], full_gradient[last_layer])
    assert full_gradient[earlier_layers].any()
    assert not pruned_gradient[earlier_layers].any()


def test_training_continues_after_malformed_messages_and_broker_kill(harness):
    harness.start_agent("pi", "--step-seconds", 0.001)
    harness.start_coordinator(ENDLESS)
    wait_for_more_updates(harness)

    bundle = DeviceBundle.read(harness.work_directory / "pi.bundle")
    topics = TopicScheme(bundle.project)
    connection = mqtt_connection.MqttConnection(bundle.broker, "other-client", ["unused"])
    wait_for_event(connection, lambda event: event == Connected())
    for topic in (topics.get_uplink_topic("pi"), topics.get_downlink_topic("pi")):
        connection.publish(topic, b"invalid")
    connection.close()
    harness.wait_until(lambda: all("not a Covey message" in harness.read_log(name) for name in ("pi", COORDINATOR)))

    child_processes = psutil.Process(harness.processes[COORDINATOR].pid).children()
    broker_process = next(child for child in child_processes if child.name() != "sh")
    broker_process.kill()
    harness.wait_until(lambda: "restarting it" in harness.read_log(COORDINATOR))
    summary = wait_for_more_updates(harness)
    assert summary.refused == 0
    assert summary.devices[0].problem is None


@needs_mosquitto
def test_coordinator_rejects_revoked_device_that_broker_still_accepts(harness):
    names = ("enrolled", "revoked")
    harness.start_broker()
    for name in names:
        harness.start_agent(name, "--step-seconds", 0.01)
    harness.start_coordinator(ENDLESS)
    harness.wait_until(lambda: all("accepted" in harness.read_log(name) for name in names))

    covey.revoke(harness.project, "revoked")
    harness.wait_until(lambda: "dropped a message from revoked: it is not enrolled" in harness.read_log(COORDINATOR))
    enrolled, revoked = harness.wait_for_status(lambda run: run.devices[1].problem == "it has been revoked").devices
    later_summary = harness.wait_for_status(lambda run: run.devices[0].updates > enrolled.updates + 3)
    assert later_summary.devices[1].updates == revoked.updates
    assert [harness.read_log(name).count("connected to") for name in names] == [1, 1]
    assert "keep trying" not in harness.read_log("revoked")


@pytest.mark.full
def test_corrupt_data_config_and_evaluation_graph_are_downloaded_again(harness, start):
    bundle_path = covey.enroll(harness.project, "pi", harness.work_directory / "pi.bundle")
    state_directory = harness.get_state_directory("pi")
    paths = [state_directory / "brief.v1", state_directory / "scorer.v1"]

    def run_agent_until(condition):
        # With --stay, the agent would retry after an error instead of exiting.
        options = ["--data", harness.project / "train.npz", "--state", state_directory, "--step-seconds", 0.001]
        agent = start("run", bundle_path, *options, program="covey-agent")
        wait_until(lambda: agent.poll() is not None or ("accepted" in agent.log.read_text() and condition()))
        assert agent.poll() is None, agent.log.read_text()
        agent.terminate()
        assert agent.wait(60) == 0

    def read_contents():
        return [path.read_bytes() if path.exists() else b"" for path in paths]

    harness.start_coordinator(HELD_OUT_SETTINGS)
    run_agent_until(lambda: all(read_contents()))
    original_contents = read_contents()
    for corrupt_file in ALL_CORRUPTIONS:
        for path in paths:
            corrupt_file(path)
        run_agent_until(lambda: read_contents() == original_contents)
    assert covey.status(harness.project).refused == 0


def test_agent_exits_with_cause_when_worker_thread_dies(harness, children):
    harness.start_coordinator(HELD_OUT_SETTINGS)
    patch_targets = {
        "loading": "edge_agent.storage.state_store.AgentStateStore.save_data_config",
        "training": "edge_agent.worker.load_trainer",
        "evaluating": "edge_agent.evaluation.evaluator.SnapshotEvaluator.evaluate_snapshot",
    }
    agents_by_log_path = {}
    for name, target in patch_targets.items():
        bundle_path = covey.enroll(harness.project, name, harness.work_directory / f"{name}.bundle")
        log_path = harness.work_directory / f"{name}.log"
        command = [sys.executable, "-c", EXITING_AGENT_SOURCE.format(target=target)]
        command += ["run", str(bundle_path), "--data", str(harness.project / "train.npz"), "--stay"]
        agents_by_log_path[log_path] = children.start_process(command, log_path)
    for log_path, agent in agents_by_log_path.items():
        assert agent.wait(60) == 1
        assert "SystemExit" in log_path.read_text()


@pytest.fixture
def saturate_one_core(children, tmp_path):
    """Yield a function that pins the calling thread and its future threads to a core with three busy processes."""
    cores = os.sched_getaffinity(0)

    def start_busy_processes():
        os.sched_setaffinity(0, {min(cores)})
        command = [sys.executable, "-c", "while True: pass"]
        return [children.start_process(command, tmp_path / "busy.log") for _ in range(3)]

    yield start_busy_processes
    os.sched_setaffinity(0, cores)


@pytest.mark.full
def test_agent_stays_connected_for_ten_keepalives_under_full_load(harness, saturate_one_core, monkeypatch, caplog):
    caplog.set_level("INFO", "covey.agent")
    monkeypatch.setattr(mqtt_connection, "KEEPALIVE_S", 2)
    bundle = DeviceBundle.read(covey.enroll(harness.project, "pi", harness.work_directory / "pi.bundle"))
    harness.start_coordinator(LONG_JOB_SETTINGS | {"training.deadline_seconds": 20, "stop.versions": 1})
    agent = Agent(bundle, harness.project / "train.npz", harness.get_state_directory("pi"), AgentOptions())
    busy_processes = saturate_one_core()
    agent_thread = threading.Thread(target=agent.run)
    agent_thread.start()
    try:
        assert harness.wait_for_exit(COORDINATOR) == 0
    finally:
        agent.stop()
        agent_thread.join()
    assert covey.status(harness.project).updates == 1
    assert "pi is back" not in harness.read_log(COORDINATOR)
    assert caplog.text.count("connected to") == 1
    assert all(process.poll() is None for process in busy_processes)
