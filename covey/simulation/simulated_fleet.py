"""Runs a real `AgentCore` for each device, on virtual links. Training is real, and only its duration is modelled.

Frames are passed as objects and counted at their wire size. Each link delivers in order until it goes down.
"""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from coordinator.export import ExportedModel
from covey.fleet.cast import Cast
from covey.fleet.timeline import TimelineEvent, TimelineEventKind
from covey.simulation.drivers import AgentDriver
from covey.simulation.event_queue import EventQueue, VirtualTimer
from covey.simulation.nodes import SimulatedChannel, SimulatedNode, TimeLimitCallback, compute_wire_size
from covey.simulation.privacy import SimulatedPrivacy
from covey.simulation.simulated_worker import SimulatedWorker
from edge_agent.core import events as agent
from edge_agent.core.events import DatasetLoaded, EvaluateModel, PendingUpdate, TrainingRequest
from edge_agent.core.state_machine import AgentCore
from edge_agent.training.job_runner import has_time_for_next_step
from edge_agent.training.procedures import count_min_steps, estimate_step_cost
from edge_agent.worker import CHECKPOINT_INTERVAL_S
from fleet_protocol.backoff import ReconnectBackoff
from fleet_protocol.events import Connected, Disconnected, TimerExpired
from fleet_protocol.frames import Frame
from fleet_protocol.messages import Envelope, Offline
from fleet_protocol.transfer import CHUNK_BYTES, Chunk

_AGENT_STARTUP_S = 0.5
_SHUTDOWN_TIMEOUT_S = 2.0
_HANDSHAKE_TRIP_COUNT = 4
_BYTES_PER_MEGABIT = 125_000
_MAX_UNSPLIT_TRANSFER_S = 0.5
"""Consecutive chunks whose transfer takes no longer than this arrive as one frame."""


class SimulatedFleet(AgentDriver):
    def __init__(
        self,
        fleet: Cast,
        model: ExportedModel,
        event_queue: EventQueue,
        privacy: SimulatedPrivacy | None,
        send_to_coordinator: Callable[[str, Frame, int], None],
    ) -> None:
        """`send_to_coordinator` receives the sender's name, a frame, and that frame's wire size in bytes."""
        settings = fleet.settings
        self.worker = SimulatedWorker(fleet.devices, model, settings.training.batch_size)
        self.event_queue = event_queue
        self._privacy = privacy
        self._send_to_coordinator = send_to_coordinator
        self._step_s = fleet.estimate_step_seconds(model)
        architectures = model.architectures if settings.build_recipe().own_models else []
        self._step_s_by_architecture = [fleet.estimate_step_seconds(architecture) for architecture in architectures]
        self._nodes = {
            device.name: SimulatedNode(
                device,
                random.Random(f"{settings.seed}/{device.name}"),
                VirtualTimer(event_queue, partial(self.deliver_to_agent, device.name, TimerExpired())),
            )
            for device in fleet.devices
        }

    def start_initial_devices(self) -> None:
        for node in self._nodes.values():
            if not node.device.conditions.joins_at:
                self._power_on(node)

    def send_frame(self, device_name: str | None, frame: Frame, size_bytes: int) -> None:
        """Send `frame` to `device_name`, or to every device if that is None."""
        for node in [self._nodes[device_name]] if device_name else self._nodes.values():
            self._transmit_frame(node, node.downlink, size_bytes, self._receive_at_device, frame)

    def apply_event(self, event: TimelineEvent) -> None:
        node = self._nodes[event.device.name]
        match event.kind:
            case TimelineEventKind.START:
                self._power_on(node)
            case TimelineEventKind.CRASH:
                self._power_off(node)
            case TimelineEventKind.LEAVE:
                self.deliver_to_agent(node.device.name, agent.ShutdownRequested())
                delay_s = _SHUTDOWN_TIMEOUT_S if node.core and node.core.has_active_job else 0.0
                self.event_queue.schedule_after(delay_s, self._power_off, node)
            case TimelineEventKind.LINK_DOWN:
                node.is_link_down = True
                self._disconnect(node)
            case TimelineEventKind.LINK_UP:
                node.is_link_down = False
            case TimelineEventKind.DATA_CHANGE:
                self._change_data_phase(node, event.phase)

    def deliver_to_agent(self, name: str, event: agent.AgentEvent) -> None:
        super().deliver_to_agent(name, event)
        node = self._nodes[name]
        if node.core:
            node.timer.arm(node.core.next_tick_at)

    def _get_agent_core(self, name: str) -> AgentCore | None:
        return self._nodes[name].core

    def _perform_action(self, name: str, action: agent.AgentAction) -> None:
        node = self._nodes[name]
        match action:
            case Envelope() | Chunk():
                injector = self.worker.fault_injectors.get(name)
                frame = injector.filter_envelope(action) if injector and isinstance(action, Envelope) else action
                self._transmit_frame(
                    node, node.uplink, compute_wire_size(frame, name), self._receive_at_coordinator, frame
                )
            case agent.SaveGraph(graph):
                node.cached_graph_digest = graph.ref.digest
            case agent.LoadDataset(data_config):
                node.data_config = data_config
                self.worker.reload_if_changed(name)
                self._schedule_worker_result(name, self._get_dataset_status(node))
            case EvaluateModel():
                result, cost_in_steps = self.worker.evaluate_snapshot(name, node.data_config, action)
                self._schedule_worker_result(name, result, cost_in_steps * self._step_s * node.device.slowdown)
            case TrainingRequest():
                self._start_job(node, action)
            case agent.FinishJobEarly() if node.training_request:
                elapsed_s = self.event_queue.now - node.job_started_at
                self.event_queue.schedule_after(0.0, self._finish_job, node, node.training_request, elapsed_s)
            case PendingUpdate():
                node.job_checkpoint = action
            case agent.DiscardJob():
                node.training_request = node.job_checkpoint = None

    def _get_dataset_status(self, node: SimulatedNode) -> DatasetLoaded:
        return self.worker.get_prepared_dataset(node.device.name, node.data_config).status

    def _change_data_phase(self, node: SimulatedNode, phase: int) -> None:
        """Switch the device to `phase`. As on a board, an agent with samples detects this only at its next job."""
        self.worker.current_phases[node.device.name] = phase
        if (
            node.core
            and not node.training_request
            and not self._get_dataset_status(node).sample_count
            and self.worker.reload_if_changed(node.device.name)
        ):
            self._schedule_worker_result(node.device.name, self._get_dataset_status(node))

    def _start_job(self, node: SimulatedNode, request: TrainingRequest) -> None:
        plan = request.job.plan
        step_s = self._estimate_step_seconds(node, request)
        if self.worker.reload_if_changed(node.device.name):
            self._schedule_worker_result(node.device.name, self._get_dataset_status(node))
        step_count = plan.steps
        if plan.deadline_s:
            candidates = range(count_min_steps(plan, node.device.min_samples), step_count)
            step_count = next(
                (count for count in candidates if not has_time_for_next_step(count, count * step_s, plan.deadline_s)),
                step_count,
            )
        resumed_s = node.job_checkpoint[1] - _AGENT_STARTUP_S if isinstance(node.job_checkpoint, tuple) else 0.0
        node.job_started_at = self.event_queue.now - resumed_s
        # The copy has its own identity, so that a completion scheduled before a restart does not match it.
        node.training_request = replace(request)
        finish_at = node.job_started_at + step_count * step_s
        self.event_queue.schedule_at(finish_at, self._finish_job, node, node.training_request, math.inf)

    def _finish_job(self, node: SimulatedNode, request: TrainingRequest, time_limit_s: float) -> None:
        """Run all the job's steps on completion, so that a discarded job uses no CPU and no result is buffered."""
        if node.training_request is request:
            node.training_request = None
            step_callback = TimeLimitCallback(self._estimate_step_seconds(node, request), time_limit_s)
            enforcer = self._privacy.enforcers[node.device.name] if self._privacy else None
            result = self.worker.run_training_job(node.device.name, node.data_config, request, step_callback, enforcer)
            self.deliver_to_agent(node.device.name, result)

    def _estimate_step_seconds(self, node: SimulatedNode, request: TrainingRequest) -> float:
        plan = request.job.plan
        base_step_s = self._step_s if plan.architecture is None else self._step_s_by_architecture[plan.architecture]
        return base_step_s * node.device.slowdown * estimate_step_cost(plan)

    def _transmit_frame(
        self,
        node: SimulatedNode,
        channel: SimulatedChannel,
        size_bytes: int,
        on_arrival: Callable[..., None],
        frame: Frame,
    ) -> None:
        conditions = node.device.conditions
        transfer_s = size_bytes / (conditions.rate_mbit * _BYTES_PER_MEGABIT) if conditions.rate_mbit else 0
        if transfer_s > _MAX_UNSPLIT_TRANSFER_S and isinstance(frame, Chunk) and len(frame.data) > CHUNK_BYTES:
            for chunk in frame.split_by_size():
                self._transmit_frame(node, channel, compute_wire_size(chunk, node.device.name), on_arrival, chunk)
        elif channel.is_open:
            channel.busy_until = max(channel.busy_until, self.event_queue.now) + transfer_s
            self.event_queue.schedule_at(
                channel.busy_until + conditions.latency_ms / 1000, on_arrival, node, channel, size_bytes, frame
            )

    def _receive_at_device(
        self, node: SimulatedNode, channel: SimulatedChannel, _size_bytes: int, frame: Frame
    ) -> None:
        if channel.is_open:
            self.deliver_to_agent(node.device.name, frame)

    def _receive_at_coordinator(
        self, node: SimulatedNode, channel: SimulatedChannel, size_bytes: int, frame: Frame
    ) -> None:
        if channel.is_open:
            self._send_to_coordinator(node.device.name, frame, size_bytes)

    def _power_on(self, node: SimulatedNode) -> None:
        device = node.device
        node.session_id = f"{node.rng.getrandbits(48):012x}"
        node.backoff = ReconnectBackoff(node.rng)
        node.core = AgentCore(
            node.session_id, len(device.data), node.cached_graph_digest, device.conditions.max_weights
        )
        self._schedule_connect(node, _AGENT_STARTUP_S)
        has_too_few_samples = len(device.data) < device.min_samples
        if node.data_config or has_too_few_samples or device.has_phases or self.worker.has_ignored_labels(device.name):
            self.worker.reload_if_changed(device.name)
            self.deliver_to_agent(device.name, self._get_dataset_status(node))
        if checkpoint := node.job_checkpoint:
            restored_job = checkpoint[0] if isinstance(checkpoint, tuple) else checkpoint
            self.deliver_to_agent(device.name, agent.CheckpointRestored(restored_job))

    def _power_off(self, node: SimulatedNode) -> None:
        checkpointed_s = (self.event_queue.now - node.job_started_at) // CHECKPOINT_INTERVAL_S * CHECKPOINT_INTERVAL_S
        if node.training_request and checkpointed_s > 0:
            node.job_checkpoint = node.training_request, checkpointed_s
        node.core = node.training_request = None
        self._disconnect(node)

    def _schedule_connect(self, node: SimulatedNode, delay_s: float) -> None:
        handshake_s = _HANDSHAKE_TRIP_COUNT * node.device.conditions.latency_ms / 1000
        self.event_queue.schedule_at(self.event_queue.now + delay_s + handshake_s, self._connect, node, node.core)

    def _connect(self, node: SimulatedNode, core: AgentCore) -> None:
        if node.core is not core or node.backoff is None:
            return
        if node.is_link_down:
            self.event_queue.schedule_after(node.backoff.compute_next_delay_s(), self._retry_connect, node, core)
        else:
            node.uplink = SimulatedChannel()
            node.downlink = SimulatedChannel()
            node.connected_at = self.event_queue.now
            self.deliver_to_agent(node.device.name, Connected())

    def _retry_connect(self, node: SimulatedNode, core: AgentCore) -> None:
        """Retry the connection. An attempt fails immediately while the link is down, without the handshake delay."""
        if node.is_link_down:
            self._connect(node, core)
        elif node.core is core:
            self._schedule_connect(node, 0.0)

    def _disconnect(self, node: SimulatedNode) -> None:
        if not node.uplink.is_open:
            return
        last_will = Envelope(session_id=node.session_id, messages=(Offline(),))
        self._receive_at_coordinator(node, node.uplink, compute_wire_size(last_will, node.device.name), last_will)
        node.uplink.is_open = node.downlink.is_open = False
        if node.core and node.backoff:
            self.deliver_to_agent(node.device.name, Disconnected("cut"))
            delay_s = node.backoff.compute_next_delay_s(connected_duration_s=self.event_queue.now - node.connected_at)
            self.event_queue.schedule_after(delay_s, self._retry_connect, node, node.core)
