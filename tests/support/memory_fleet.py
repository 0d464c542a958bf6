"""Connects a real `CoordinatorCore` to real `AgentCore` instances through an in-memory network.

The network can drop, duplicate and reorder frames.
"""

import math
import random
from collections import Counter, defaultdict
from functools import partial

import numpy as np

from coordinator.config.settings import Settings
from coordinator.core.events import DeviceFrameReceived
from coordinator.core.state_machine import CoordinatorCore
from coordinator.state.checkpoint import Checkpoint
from coordinator.storage.recovery import open_for_writing, recover_checkpoint
from coordinator.storage.run_store import RunInfo, RunStore
from covey.simulation.drivers import AgentDriver, CoordinatorDriver
from covey.simulation.event_queue import EventQueue
from edge_agent.core.events import EndRun, LoadDataset, TrainingRequest
from edge_agent.core.state_machine import AgentCore
from edge_agent.data.preparation import prepare_dataset
from edge_agent.training.client_state import ClientState
from edge_agent.training.job_runner import StepCallback, run_training_job
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.events import Connected, TimerExpired
from fleet_protocol.keys import generate_id
from fleet_protocol.messages import Envelope, Offline, UpdateAck
from fleet_protocol.transfer import CHUNK_BYTES, Chunk
from model_runtime.data_config import DataConfig
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_quadratic_spec


class FakeExportedModel:
    """Provides the attributes of an `ExportedModel` that the coordinator reads. No device runs its graphs."""

    def __init__(self, spec):
        self.spec = spec
        self.architectures = [self]
        self.initial_weights = np.zeros(spec.size, np.float32)

    def build_graph_payload(self, first_tensor_index):
        return FAKE_GRAPH.data

    def build_evaluator_payload(self):
        return b"a scorer" * 300, False


class MemoryFleet(CoordinatorDriver, AgentDriver):
    """Trains a quadratic model on the simulator's drivers, and records what the coordinator sends and logs."""

    chunk_size = CHUNK_BYTES
    trainer_factory = QuadraticTrainer
    model = None
    """A real `ExportedModel`, which a subclass sets for methods that run it. Otherwise the initial weights are zero."""
    serving_options = None

    def __init__(
        self,
        settings,
        *,
        weight_count=1,
        drop_probability=0.0,
        duplicate_probability=0.0,
        max_delay_s=0.0,
        seed=0,
        run_directory=None,
        spec=None,
    ):
        """With `run_directory`, checkpoints are saved to a real `RunStore`, and the coordinator can be restarted."""
        self.settings = Settings.model_validate(settings)
        self.spec = spec or make_quadratic_spec(weight_count)
        self.event_queue = EventQueue()
        self.rng = random.Random(seed)
        self.network_faults = (drop_probability, duplicate_probability, max_delay_s)
        self.agents = {}
        """Maps each device name to its `AgentCore`, session ID, samples and job duration in seconds."""
        self.disconnected_devices = set()
        self.finished_devices = set()
        self.update_acks = {}
        """Maps `(device name, job number)` to the rejection reason of the update, or to `None` if it was accepted."""
        self.log_messages = []
        self.evaluations = []
        """The coordinator's requests to evaluate a version on the test set."""
        self.sent_messages = []
        self.chunk_bytes = Counter()
        """The number of chunk bytes transmitted, by blob digest."""
        self.client_states = defaultdict(ClientState)
        self.eras = Counter()
        """Each device's era: a counter that increases when its data distribution changes."""
        self._run_directory = run_directory
        self.store = None
        self.model = self.model or FakeExportedModel(self.spec)
        checkpoint = Checkpoint.from_initial_weights(generate_id(), self.model.initial_weights)
        if run_directory:
            run_info = RunInfo(kind="fleet", method="", model_digest="", settings={})
            RunStore.create_run(run_directory, run_info, checkpoint)
            self.restart_coordinator()
        else:
            self._start_coordinator(checkpoint)

    def restart_coordinator(self):
        if self.store:
            self.store.__exit__()
        self.store = open_for_writing(self._run_directory)
        self._start_coordinator(recover_checkpoint(self.store))

    def resume_from_directory(self, run_directory):
        self._run_directory = run_directory
        self.restart_coordinator()

    def add_device(self, name, samples, job_duration_s=1.0):
        """Start an agent for `name`. An existing agent of that name is replaced, and its state is lost."""
        session_id = generate_id()
        self.agents[name] = (AgentCore(session_id, len(samples)), session_id, samples, job_duration_s)
        self.deliver_to_agent(name, Connected())

    def disconnect_device(self, name, *, send_last_will=True):
        self.disconnected_devices.add(name)
        if send_last_will:
            self.deliver_to_coordinator(
                DeviceFrameReceived(name, Envelope(session_id=self.agents[name][1], messages=(Offline(),)))
            )

    def reconnect_device(self, name):
        self.disconnected_devices.discard(name)
        self.deliver_to_agent(name, Connected())

    @property
    def weights(self):
        return self.last_checkpoint.arrays["weights"]

    @property
    def method_run(self):
        """Return the `Run` that the method's parts receive."""
        return self.core._aggregator.run

    def run_until_version(self, version):
        while self.core.state.version < version:
            assert self.process_next_event(deadline=1000), self.log_messages
        return self

    def run(self, duration_s=100_000):
        """Process events until `duration_s` has elapsed or the run has stopped."""
        deadline = self.now + duration_s
        while not self.core.state.stop_reason and self.process_next_event(deadline):
            pass
        return self

    def process_next_event(self, deadline=math.inf):
        """Process the next event and return True, or advance the clock to `deadline` if no event is due by then."""
        # Timers are polled instead of scheduled, because tests modify and replace cores between events.
        candidates = [
            (self.event_queue.next_due_at, self.event_queue.run_next_event),
            (self.core.wake_at, partial(self.deliver_to_coordinator, TimerExpired())),
        ]
        for name, (core, *_) in self.agents.items():
            candidates.append((core.next_tick_at, partial(self.deliver_to_agent, name, TimerExpired())))
        due_at, run_event = min(candidates, key=lambda candidate: candidate[0])
        self.event_queue.now = max(self.now, min(due_at, deadline))
        if due_at <= deadline:
            run_event()
        return due_at <= deadline

    def get_privacy_enforcer(self, name):
        return None

    def _dispatch_coordinator_actions(self, actions):
        """Save the checkpoint before any frame is sent, as the MQTT service does."""
        if self.core.has_unsaved_changes:
            self.last_checkpoint = self.core.create_checkpoint()
            if self.store:
                self.store.save_checkpoint(self.last_checkpoint)
        super()._dispatch_coordinator_actions(actions)

    def _send_to_device(self, device_name, frame):
        for message in getattr(frame, "messages", ()):
            self.sent_messages.append((device_name, message))
            if isinstance(message, UpdateAck):
                self.update_acks.setdefault((device_name, message.job_id.number), message.rejection_reason)
        for name in [device_name] if device_name else self.agents:
            self._transmit_frame(name, frame, self.deliver_to_agent)

    def _evaluate_version(self, request):
        self.evaluations.append(request)

    def _log_message(self, message):
        self.log_messages.append(message.text)

    def _get_agent_core(self, name):
        return self.agents[name][0]

    def _perform_action(self, name, action):
        _, _, samples, job_duration_s = self.agents[name]
        match action:
            case TrainingRequest(job):
                result = run_training_job(
                    self.trainer_factory(self.spec),
                    samples,
                    action,
                    StepCallback(self._compute_step_seconds(job_duration_s, job.plan)),
                    self.client_states[name],
                    DISCLOSURE_NAMES,
                    self.eras[name],
                    privacy_enforcer=self.get_privacy_enforcer(name),
                )
                self._schedule_worker_result(name, result, getattr(result, "duration_s", job_duration_s))
            case LoadDataset(blob) if blob:
                data_config = DataConfig.from_bytes(blob.data)
                dataset = prepare_dataset(samples, data_config, blob.ref.short_digest, DISCLOSURE_NAMES, min_samples=1)
                self._schedule_after(0, lambda: self.deliver_to_agent(name, dataset.status))
            case Envelope() | Chunk():
                self._transmit_frame(name, action, self._receive_from_agent)
            case EndRun():
                self.finished_devices.add(name)

    def _compute_step_seconds(self, job_duration_s, plan):
        return job_duration_s / plan.steps

    def _receive_from_agent(self, name, frame):
        self.deliver_to_coordinator(DeviceFrameReceived(name, frame))

    def _start_coordinator(self, checkpoint):
        self.core = CoordinatorCore(
            self.settings, self.model, checkpoint, self.now, serving_options=self.serving_options
        )
        self.last_checkpoint = checkpoint
        self.deliver_to_coordinator(Connected())

    def _transmit_frame(self, name, frame, deliver):
        """Call `deliver(name, packet)` for each packet of `frame`, subject to `network_faults`."""
        drop_probability, duplicate_probability, max_delay_s = self.network_faults
        if name in self.disconnected_devices or name not in self.agents:
            return
        if isinstance(frame, Chunk):
            self.chunk_bytes[frame.digest] += len(frame.data)
        for packet in frame.split_by_size(self.chunk_size) if isinstance(frame, Chunk) else [frame]:
            if self.rng.random() < drop_probability:
                continue
            copy_count = 2 if self.rng.random() < duplicate_probability else 1
            for _ in range(copy_count):
                self._schedule_after(self.rng.uniform(0, max_delay_s), partial(deliver, name, packet))

    def _schedule_after(self, delay_s, callback):
        self.event_queue.schedule_after(delay_s, callback)
