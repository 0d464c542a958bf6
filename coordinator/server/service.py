"""The event loop that connects `CoordinatorCore` to the broker, the run store and the evaluation thread."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from coordinator.config.settings import Settings
from coordinator.core.evaluation.scheduler import ServingOptions
from coordinator.core.events import (
    CoordinatorEvent,
    CoordinatorShutdownRequested,
    DeviceRevoked,
    EvaluateVersion,
    SaveCheckpoint,
    SendToDevice,
    VersionEvaluated,
)
from coordinator.core.state_machine import CoordinatorCore
from coordinator.export import ExportedModel
from coordinator.server import control_commands
from coordinator.server.scheduling import PeriodicTask, SendQueue
from coordinator.server.transport import CoordinatorTransport
from coordinator.state.summary import RunSummary, SummaryCallback, summarise_run
from coordinator.storage.privacy_ledger import FleetPrivacyLedger
from coordinator.storage.recovery import recover_checkpoint
from coordinator.storage.run_store import RunStore
from fleet_protocol.errors import CoveyError
from fleet_protocol.events import LogMessage, TimerExpired
from model_runtime.data import Samples

logger = logging.getLogger("covey")

_SUMMARISED_DEVICES_PER_S = 500
"""This limits the cost of summaries: a larger fleet is summarised less often."""
_FINAL_DEPLOYMENT_TIMEOUT_S = 3.0
_LINGER_S = 0.3
"""How long a finished run still replies, for devices that were reconnecting or between two messages."""


class CoordinatorService:
    def __init__(
        self,
        settings: Settings,
        store: RunStore,
        model: ExportedModel,
        transport: CoordinatorTransport,
        test_set: Samples | None,
    ) -> None:
        self._store = store
        self._transport = transport
        self._test_set = test_set
        self._model = model
        checkpoint = recover_checkpoint(store)
        self._ledger = FleetPrivacyLedger.from_store(store, checkpoint.state) if settings.privacy.epsilon else None
        serving_options = ServingOptions.from_settings(
            settings, model, test_set, should_deploy=store.info.kind == "fleet"
        )
        self._core = CoordinatorCore(settings, model, checkpoint, time.monotonic(), serving_options=serving_options)
        self._connection = transport.connection
        self._evaluation_executor = ThreadPoolExecutor(1, "evaluation")
        self._pending_evaluation: Future[VersionEvaluated] | None = None
        self._send_queue = SendQueue()
        self._is_interrupted = False

    def interrupt(self) -> None:
        """Make `run` return. This is safe to call from any thread and from a signal handler."""
        self._is_interrupted = True
        self._connection.interrupt_poll()

    def run(self, on_summary: SummaryCallback, supervise_broker: Callable[[], None]) -> RunSummary:
        """Serve until a stop rule is met or `interrupt` is called, and return the final summary.

        `on_summary` and `supervise_broker` are each called up to a few times per second.
        """
        try:
            broker_task = PeriodicTask()
            command_task = PeriodicTask()
            summary_task = PeriodicTask()
            enrolment_task = PeriodicTask()
            self._update_enrolment_counts()
            for device_name in self._transport.find_unenrolled_devices(self._core.fleet.devices):
                self._handle_event(DeviceRevoked(device_name))
            while not self._is_interrupted and not self._core.state.stop_reason:
                self._run_iteration(
                    min(broker_task.due_at, command_task.due_at, summary_task.due_at, self._core.wake_at)
                )
                broker_task.run_if_due(supervise_broker)
                command_task.run_if_due(self._poll_revocations_and_commands)
                enrolment_task.run_if_due(self._update_enrolment_counts)
                summary_interval_s = len(self._core.fleet.devices) / _SUMMARISED_DEVICES_PER_S
                summary_task.run_if_due(lambda: on_summary(self._create_summary(is_running=True)), summary_interval_s)
            if not self._core.state.stop_reason:
                self._finish_deployment()
            linger_deadline = time.monotonic() + _LINGER_S
            while not self._is_interrupted and self._core.fleet.online and time.monotonic() < linger_deadline:
                self._run_iteration(linger_deadline)
            self._save_checkpoint()
            self._save_and_send()
        finally:
            self._connection.close()
            self._evaluation_executor.shutdown()
        return self._create_summary(is_running=False)

    def _finish_deployment(self) -> None:
        """Give devices up to `_FINAL_DEPLOYMENT_TIMEOUT_S` to download the served model before shutdown."""
        self._handle_event(CoordinatorShutdownRequested())
        deadline = time.monotonic() + _FINAL_DEPLOYMENT_TIMEOUT_S
        while self._core.is_deploying and self._connection.is_connected and time.monotonic() < deadline:
            self._save_and_send()
            self._run_iteration(min(deadline, self._core.wake_at))

    def _run_iteration(self, deadline: float) -> None:
        """Wait for events until the monotonic time `deadline` at the latest, handle them, and send what is due."""
        timeout_s = min(deadline, self._send_queue.due_at) - time.monotonic()
        for event, size_bytes in self._transport.poll_events(timeout_s):
            self._core.state.bytes_up += size_bytes
            self._handle_event(event)
        if self._pending_evaluation and self._pending_evaluation.done():
            evaluation = self._pending_evaluation.result()
            self._pending_evaluation = None
            self._handle_event(evaluation)
        if time.monotonic() >= self._core.wake_at:
            self._handle_event(TimerExpired())
        if self._core.has_unsaved_changes:
            self._send_queue.schedule_save(time.monotonic())
        if time.monotonic() >= self._send_queue.due_at:
            self._save_and_send()
        self._send_frames(self._send_queue.drain_transfers())

    def _update_enrolment_counts(self) -> None:
        self._handle_event(self._transport.count_enrolment())

    def _poll_revocations_and_commands(self) -> None:
        for device_name in self._transport.poll_revocations():
            self._handle_event(DeviceRevoked(device_name))
        for command_path, command in control_commands.drain_commands(self._store.run_directory).items():
            try:
                event = command.to_event(self._store)
            except CoveyError as error:
                control_commands.write_reply(command_path, str(error))
                continue
            self._handle_event(event)
            self._save_and_send()
            control_commands.write_reply(command_path)

    def _save_and_send(self) -> None:
        if self._core.has_unsaved_changes:
            self._save_checkpoint()
        self._send_frames(self._send_queue.drain_all())

    def _save_checkpoint(self) -> None:
        self._store.save_checkpoint(self._core.create_checkpoint())
        if self._ledger:
            self._ledger.save_if_changed()

    def _send_frames(self, sends: list[SendToDevice]) -> None:
        for send in sends:
            self._core.state.bytes_down += self._transport.send_frame(send.device_name, send.frame)

    def _handle_event(self, event: CoordinatorEvent) -> None:
        for action in self._core.handle_event(event, time.monotonic()):
            match action:
                case SendToDevice():
                    self._send_queue.enqueue(action, time.monotonic())
                case EvaluateVersion():
                    self._pending_evaluation = self._evaluation_executor.submit(
                        VersionEvaluated.from_test_set, action, self._model, self._test_set, self._core.state
                    )
                    self._pending_evaluation.add_done_callback(lambda _: self._connection.interrupt_poll())
                case SaveCheckpoint():
                    self._save_checkpoint()
                case LogMessage(text, level):
                    logger.log(level, "%s", text)

    def _create_summary(self, *, is_running: bool) -> RunSummary:
        return summarise_run(
            self._store.label, self._core.state, self._core.fleet.devices.values(), is_running=is_running
        )
