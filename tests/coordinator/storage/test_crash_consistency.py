"""Runs the coordinator and the agents, with their real stores, over an unreliable network.

A crash can be injected at any step of any write.
"""

import logging
import random
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from coordinator.storage.recovery import open_for_writing, recover_checkpoint
from edge_agent.core.events import CheckpointRestored, DiscardJob, PendingUpdate, SaveGraph, TrainingRequest
from edge_agent.core.state_machine import AgentCore
from edge_agent.storage.state_store import AgentStateStore
from edge_agent.training.job_runner import StepCallback, run_training_job
from fleet_protocol.errors import CoveyError
from fleet_protocol.events import Connected, LogMessage
from fleet_protocol.keys import generate_id
from fleet_protocol.messages import Job, UpdateAck
from fleet_protocol.transfer import BLOCK_BYTES
from model_runtime.spec import TensorSpec
from tests.support.disk_fault_injector import DiskFaultInjector, SimulatedCrash, make_disk_full_error
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import QuadraticTrainer, make_quadratic_spec, make_samples_with_optimum

DEVICE_NAMES = "abc"
STEP_COUNT = 4
SPEC = make_quadratic_spec().model_copy(
    update={
        "trainable": (*(TensorSpec(name=name, shape=(1,)) for name in DEVICE_NAMES), TensorSpec(name="w", shape=(700,)))
    }
)
COMPRESSION_SETTINGS = [
    {"upload": "exact", "download": "exact"},
    {"upload": "quantised", "download": "patch", "coarseness": 1},
    {"upload": "top-k", "download": "patch", "coarseness": 1},
]
WRITE_OPERATIONS = [
    *(f"sync {file_kind}" for file_kind in ("safetensors", "backup", "graph", "work")),
    *(f"replace {file_kind}" for file_kind in ("backup", "graph", "work")),
    *(f"unlink {file_kind}" for file_kind in ("safetensors", "backup", "work")),
    *("UPDATE", "COMMIT", "rename saved", "VACUUM"),
]


class JobCountingTrainer(QuadraticTrainer):
    """Adds exactly 1 to its device's weight per complete job, so the model counts jobs. Other weights are noise."""

    def __init__(self, name):
        super().__init__(SPEC)
        self._weight_index = DEVICE_NAMES.index(name)

    def compute_gradient(self, x, y, rng):
        self.gradient[len(DEVICE_NAMES) :] = rng.standard_normal(SPEC.trainable_tensor_sizes[-1])
        self.gradient[self._weight_index] = -1
        return 1.0


class ProgressRecorder(StepCallback):
    def __init__(self, step_s):
        super().__init__(step_s)
        self.checkpoints = []

    def on_step_end(self, step_count, get_progress):
        progress = get_progress()
        self.checkpoints.append(replace(progress, weights=progress.weights.copy()))


class CrashingFleet(MemoryFleet):
    chunk_size = BLOCK_BYTES

    def __init__(self, seed, run_directory, fault_injector):
        rng = random.Random(seed)
        self.fault_injector = fault_injector
        self.crash_probability = 0.0
        self.run_directory = run_directory
        self.state_stores = {}
        self.training_requests = {}
        self.saved_progress = {}
        self.committed_acks = set()
        self.resumed_job_count = 0
        self.warnings = []
        buffer_size = rng.randint(1, 3)
        settings = {
            "method": {"name": "fedbuff", "buffer_size": buffer_size, "server_rate": buffer_size, "exponent": 0},
            "training": {"steps": STEP_COUNT, "learning_rate": 1 / STEP_COUNT},
            "compression": COMPRESSION_SETTINGS[seed % 3],
            "stop": {"versions": 6 // buffer_size},
        }
        network_faults = {
            "drop_probability": rng.uniform(0, 0.3),
            "duplicate_probability": rng.uniform(0, 0.4),
            "max_delay_s": rng.uniform(0, 3),
        }
        super().__init__(settings, spec=SPEC, seed=seed, run_directory=run_directory, **network_faults)
        self.crash_probability = rng.choice([0.005, 0.02])

    def deliver_to_coordinator(self, event):
        self._run_with_faults(partial(super().deliver_to_coordinator, event), self.restart_coordinator)

    def restart_coordinator(self):
        self._run_with_faults(super().restart_coordinator, self.restart_coordinator)

    def add_device(self, name, samples, job_duration_s=1.0):
        """Start a new agent session, which resumes from the state that the previous session stored."""
        state_store = AgentStateStore(self.run_directory / name)
        session_id = generate_id()
        self.state_stores[name] = state_store
        self.training_requests[name] = None
        core = AgentCore(session_id, len(samples), state_store.compute_graph_digest())
        self.agents[name] = (core, session_id, samples, job_duration_s)
        job_checkpoint = state_store.load_job_checkpoint()
        assert get_progress_rank(job_checkpoint) >= self.saved_progress.get(name, 0), "saved progress was lost"
        if job_checkpoint:
            self.resumed_job_count += 1
            self.deliver_to_agent(name, CheckpointRestored(job_checkpoint))
        self.deliver_to_agent(name, Connected())

    def kill_agent(self, name):
        if self.rng.random() < 0.5:
            self.disconnect_device(name)
            self.disconnected_devices.discard(name)
        self.add_device(name, *self.agents[name][2:])

    def deliver_to_agent(self, name, event):
        self._run_agent_step(name, super().deliver_to_agent, event)

    def _run_agent_step(self, name, operation, argument):
        self._run_with_faults(partial(operation, name, argument), partial(self.kill_agent, name), may_fill_disk=False)

    def _run_with_faults(self, operation, recover, may_fill_disk=True):
        """Return `operation()`, or `recover()` if an injected crash or a full disk interrupts it."""

        def draw_fault():
            if self.rng.random() < self.crash_probability:
                return make_disk_full_error() if may_fill_disk and self.rng.random() < 0.3 else SimulatedCrash()
            return None

        try:
            with self.fault_injector.inject_faults(draw_fault):
                return operation()
        except SimulatedCrash:
            pass
        except (CoveyError, OSError) as error:
            assert "No space left" in str(error)
        return recover()

    def _start_coordinator(self, checkpoint):
        # The process may have crashed after a commit and before its acknowledgement was sent.
        self.committed_acks |= {(device.name, device.last_ack) for device in checkpoint.devices if device.last_ack}
        super()._start_coordinator(checkpoint)

    def _log_message(self, message):
        super()._log_message(message)
        if message.level >= logging.WARNING:
            self.warnings.append(message.text)

    def _perform_action(self, name, action):
        match action:
            case SaveGraph(graph):
                self.state_stores[name].save_graph(graph)
            case PendingUpdate():
                self._save_job_checkpoint(name, action)
            case DiscardJob():
                self.training_requests[name] = None
                self.saved_progress[name] = 0
                self.state_stores[name].delete_job_checkpoint()
            case TrainingRequest():
                self._train(name, action)
            case LogMessage():
                self._log_message(action)
            case _:
                super()._perform_action(name, action)

    def _save_job_checkpoint(self, name, job_checkpoint):
        self.state_stores[name].save_job_checkpoint(job_checkpoint)
        self.saved_progress[name] = get_progress_rank(job_checkpoint)

    def _train(self, name, request):
        samples, job_duration_s = self.agents[name][2:]
        recorder = ProgressRecorder(job_duration_s / STEP_COUNT)
        self.training_requests[name] = request
        result = run_training_job(JobCountingTrainer(name), samples, request, recorder)

        def schedule_after_steps(step_count, callback):
            def run_unless_cancelled():
                if self.training_requests[name] is request:
                    callback()

            self._schedule_after(step_count * job_duration_s / STEP_COUNT, run_unless_cancelled)

        for step_count, progress in enumerate(recorder.checkpoints, 1):
            if self.rng.random() < 0.5:
                job_checkpoint = replace(request, progress=progress)
                save = partial(self._run_agent_step, name, self._save_job_checkpoint, job_checkpoint)
                schedule_after_steps(step_count, save)
        schedule_after_steps(len(recorder.checkpoints), partial(self.deliver_to_agent, name, result))


def get_progress_rank(job_checkpoint):
    """Return the number of completed steps. A pending update ranks above every step."""
    if job_checkpoint is None:
        return 0
    return STEP_COUNT + 1 if isinstance(job_checkpoint, PendingUpdate) else job_checkpoint.completed_step_count


def run_fault_schedule(seed, run_directory, fault_injector):
    fleet = CrashingFleet(seed, run_directory, fault_injector)
    for name in DEVICE_NAMES:
        fleet.add_device(name, make_samples_with_optimum(0), job_duration_s=fleet.rng.uniform(0.5, 6))
    while not fleet.run(duration_s=fleet.rng.uniform(0, 12)).core.state.stop_reason:
        assert fleet.now < 5000, "the run does not finish"
        component = fleet.rng.choice([*DEVICE_NAMES, "coordinator", "broker"])
        if component == "broker":
            for name in DEVICE_NAMES:
                fleet.deliver_to_agent(name, Connected())
            fleet.deliver_to_coordinator(Connected())
        elif component == "coordinator":
            fleet.restart_coordinator()
        else:
            fleet.kill_agent(component)
    fleet.store.__exit__()
    return fleet


def assert_run_is_consistent(fleet):
    with open_for_writing(fleet.run_directory) as store:
        checkpoint = recover_checkpoint(store)
    sent_acks = {(name, message) for name, message in fleet.sent_messages if isinstance(message, UpdateAck)}
    accepted_names = [name for name, ack in fleet.committed_acks | sent_acks if ack.rejection_reason is None]
    accepted_counts = [accepted_names.count(name) for name in DEVICE_NAMES]
    assert checkpoint.state.stop_reason == "versions"
    assert checkpoint.state.update_count == sum(accepted_counts)
    assert checkpoint.state.rejected_update_count == 0
    assert checkpoint.state.buffer == []
    np.testing.assert_allclose(checkpoint.arrays["weights"][: len(DEVICE_NAMES)], accepted_counts, atol=1e-4)

    weights_by_version = {}
    version_by_job = {}
    for name, message in fleet.sent_messages:
        if isinstance(message, Job):
            assert weights_by_version.setdefault(message.version, message.weights) == message.weights, "version reused"
            assert version_by_job.setdefault((name, message.id), message.version) == message.version, "job ID reused"
    # The run recovers from a digest mismatch, a wrong patch and a lost job record, so only a warning reveals those.
    # A delayed duplicate of an update may arrive after its job has closed, and must be rejected.
    assert [text for text in fleet.warnings if not text.endswith("its job is closed")] == []


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 3200), marks=[pytest.mark.full, pytest.mark.timeout(1800)])]
)
def test_no_acknowledged_update_is_lost_or_counted_twice_and_every_run_ends(seeds, tmp_path, monkeypatch, caplog):
    fault_injector = DiskFaultInjector(monkeypatch)
    resumed_job_count = 0
    for seed in seeds:
        run_directory = tmp_path / str(seed)
        run_directory.mkdir()
        try:
            fleet = run_fault_schedule(seed, run_directory, fault_injector)
            assert_run_is_consistent(fleet)
            # Recovery logs a warning only for corruption, which a crash must not cause.
            assert not [record.message for record in caplog.records if record.name == "covey"]
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        resumed_job_count += fleet.resumed_job_count
        caplog.clear()
        shutil.rmtree(run_directory)
    expected_fault_points = {f"{phase} {operation}" for operation in WRITE_OPERATIONS for phase in ("before", "after")}
    assert expected_fault_points <= fault_injector.fault_counts.keys()
    assert resumed_job_count > len(seeds)
    print(f"{fault_injector.fault_counts.total()} faults injected into writes; {resumed_job_count} jobs resumed")
