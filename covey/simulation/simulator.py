"""Connects a `CoordinatorCore` to simulated devices, on a virtual clock."""

import logging
from functools import partial

from coordinator.core.evaluation.scheduler import ServingOptions
from coordinator.core.events import CoordinatorEvent, DeviceFrameReceived, EvaluateVersion, VersionEvaluated
from coordinator.core.state_machine import CoordinatorCore
from coordinator.export import ExportedModel
from coordinator.state.checkpoint import Checkpoint
from covey.fleet.cast import Cast
from covey.fleet.privacy_checks import check_private_buffer_can_fill
from covey.fleet.timeline import StepTriggeredEvents, TimelineEvent, generate_timeline
from covey.simulation.drivers import CoordinatorDriver
from covey.simulation.event_queue import EventQueue, VirtualTimer
from covey.simulation.nodes import compute_wire_size
from covey.simulation.privacy import SimulatedPrivacy
from covey.simulation.simulated_fleet import SimulatedFleet
from fleet_protocol.events import Connected, LogMessage, TimerExpired
from fleet_protocol.frames import Frame
from fleet_protocol.topics import KEYHOLDER_NAME
from model_runtime.data import Samples

logger = logging.getLogger("covey")

_TRAINED_SAMPLES_PER_TEST_SAMPLE = 6
"""This ratio sets the default evaluation interval, so that evaluation stays a small share of the compute."""


class Simulator(CoordinatorDriver):
    def __init__(
        self,
        fleet: Cast,
        model: ExportedModel,
        test_set: Samples | None,
        initial_checkpoint: Checkpoint,
        log_level: int = logging.WARNING,
    ) -> None:
        settings = fleet.settings
        check_private_buffer_can_fill(fleet)
        self.privacy = (
            SimulatedPrivacy(device.name for device in fleet.devices) if settings.privacy.is_enabled else None
        )
        self._model = model
        self._test_set = test_set
        self._log_level = log_level
        self.event_queue = EventQueue()
        self._simulated_fleet = SimulatedFleet(fleet, model, self.event_queue, self.privacy, self._receive_frame)
        self.worker = self._simulated_fleet.worker
        self._timeline = generate_timeline(fleet.devices, settings.seed)
        self._step_events = StepTriggeredEvents(fleet.devices)
        self._first_job_at: float | None = None
        self._timer = VirtualTimer(self.event_queue, partial(self.deliver_to_coordinator, TimerExpired()))
        self.core = CoordinatorCore(
            settings,
            model,
            initial_checkpoint,
            self.now,
            evaluation_interval_steps=(
                _TRAINED_SAMPLES_PER_TEST_SAMPLE * len(test_set or ()) // settings.training.batch_size
            ),
            serving_options=ServingOptions.from_settings(settings, model, test_set, should_deploy=False),
        )
        self.deliver_to_coordinator(Connected())
        self._simulated_fleet.start_initial_devices()

    def run_next_event(self) -> None:
        """Run the next event. The queue is never empty, because the coordinator always has a timer armed."""
        self.event_queue.run_next_event()

    def deliver_to_coordinator(self, event: CoordinatorEvent) -> None:
        super().deliver_to_coordinator(event)
        state = self.core.state
        if self._first_job_at is None and state.elapsed_s is not None:
            self._first_job_at = self.now
            self._schedule_next_timeline_event()
        for timeline_event in self._step_events.pop_due_events(state.step_count, state.elapsed_s or 0.0):
            self._simulated_fleet.apply_event(timeline_event)
        self._timer.arm(self.core.wake_at)
        if self.privacy:
            self.privacy.deliver_keyholder_replies(
                lambda frame: self._receive_frame(KEYHOLDER_NAME, frame, compute_wire_size(frame, KEYHOLDER_NAME))
            )

    def _send_to_device(self, device_name: str | None, frame: Frame) -> None:
        size_bytes = compute_wire_size(frame, device_name)
        self.core.state.bytes_down += size_bytes
        if device_name == KEYHOLDER_NAME and self.privacy:
            self.privacy.send_to_keyholder(frame, self.now)
        else:
            self._simulated_fleet.send_frame(device_name, frame, size_bytes)

    def _evaluate_version(self, request: EvaluateVersion) -> None:
        result = VersionEvaluated.from_test_set(request, self._model, self._test_set, self.core.state)
        self.event_queue.schedule_at(self.now, self.deliver_to_coordinator, result)

    def _log_message(self, message: LogMessage) -> None:
        if message.level >= self._log_level:
            logger.log(message.level, "%s", message.text)

    def _receive_frame(self, sender_name: str, frame: Frame, size_bytes: int) -> None:
        self.core.state.bytes_up += size_bytes
        self.deliver_to_coordinator(DeviceFrameReceived(sender_name, frame))

    def _schedule_next_timeline_event(self) -> None:
        assert self._first_job_at is not None
        if event := next(self._timeline, None):
            self.event_queue.schedule_at(self._first_job_at + event.time_s, self._apply_timeline_event, event)

    def _apply_timeline_event(self, event: TimelineEvent) -> None:
        self._simulated_fleet.apply_event(event)
        self._schedule_next_timeline_event()
