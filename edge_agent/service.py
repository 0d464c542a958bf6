"""Connects the agent's state machine, `AgentCore`, to the broker, the state directory and the training thread."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from edge_agent.config.options import SERVED_DIRECTORY_NAME, AgentOptions
from edge_agent.core.events import (
    AgentAction,
    AgentEvent,
    CheckpointRestored,
    DatasetLoaded,
    DiscardJob,
    EndRun,
    EvaluateModel,
    FinishJobEarly,
    LoadDataset,
    PendingUpdate,
    SaveGraph,
    ShutdownRequested,
    TrainingCompleted,
    TrainingFailed,
    TrainingRequest,
    WorkerResult,
)
from edge_agent.core.snapshot_downloader import SnapshotDownloader
from edge_agent.core.state_machine import AgentCore
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.health import HeartbeatFile
from edge_agent.provisioning.client import ProvisioningClient
from edge_agent.provisioning.credentials import CredentialStore, load_or_create_device_key
from edge_agent.provisioning.enrolment import ensure_enrolled
from edge_agent.status_log import ConnectionStatusLog, DatasetStatusLog
from edge_agent.storage.served_model_store import ServedModelStore
from edge_agent.storage.state_store import AgentStateStore, read_saved_data_config
from edge_agent.system.hardware_monitor import HardwareMonitor
from edge_agent.system.hardware_sensors import HardwareSensors
from edge_agent.system.memory import get_memory_limit_bytes
from edge_agent.system.startup import retry_with_backoff
from edge_agent.system.systemd import SystemdWatchdog
from edge_agent.training.job_runner import TrainingFunction, run_training_job
from edge_agent.worker import TrainingWorker
from fleet_protocol import frames, keys
from fleet_protocol.bundle import DeviceBundle, FleetBundle
from fleet_protocol.errors import ProtocolError
from fleet_protocol.events import Connected, Disconnected, LogMessage, TimerExpired
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.messages import Envelope, JobPhase, Offline
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.provisioning_messages import ProvisioningEnvelope
from fleet_protocol.topics import TopicScheme

if TYPE_CHECKING:
    from edge_agent.training.privacy_enforcer import PrivacyEnforcer

logger = logging.getLogger("covey.agent")

_FINAL_ACK_TIMEOUT_S = 2.0
_MAX_ENROLMENT_DELAY_S = 30.0


class Agent:
    """Runs one device. `run` returns after `stop` is called or, unless `options.stay` is set, when the run is over."""

    def __init__(
        self,
        base_bundle: DeviceBundle | FleetBundle,
        data_path: Path,
        state_directory: Path,
        options: AgentOptions,
        *,
        training_function: TrainingFunction = run_training_job,
        message_filter: Callable[[Envelope], Envelope] | None = None,
    ) -> None:
        """`training_function` runs each job, and `message_filter` transforms each envelope before it is sent."""
        self._message_filter = message_filter
        self._retry_forever = options.stay
        self._resources = ExitStack()
        self._state_store = AgentStateStore(state_directory, options.write_budget_mb)
        self._resources.enter_context(self._state_store.lock)
        if options.require or options.keyholder or options.epsilon is not None or options.delta is not None:
            _create_privacy_enforcer("", None, options, state_directory)  # Reject invalid requirements before joining.
        credentials = CredentialStore(base_bundle, state_directory, options.broker)
        credentials.repair_files()
        bundle = retry_with_backoff(
            lambda: ensure_enrolled(credentials), retry_forever=options.stay, max_delay_s=_MAX_ENROLMENT_DELAY_S
        )
        self._signing_key = keys.load_signing_key(bundle.private_key)
        self._coordinator_key = keys.load_verification_key(bundle.coordinator_key)
        if device_key := load_or_create_device_key(state_directory):
            logger.info(
                "for a key holder, this is %s %s",
                bundle.device,
                keys.compute_fingerprint(keys.derive_public_key(device_key)),
            )
        self._get_privacy_enforcer = cache(
            partial(_create_privacy_enforcer, bundle.device, device_key, options, state_directory)
        )
        self._has_privacy_requirements = bool(options.require)
        session_id = keys.generate_id()
        topics = TopicScheme(bundle.project)
        self._uplink_topic = topics.get_uplink_topic(bundle.device)
        last_will = frames.encode_frame(
            Envelope(session_id=session_id, messages=(Offline(),)), self._uplink_topic, self._signing_key
        )
        self._watchdog = SystemdWatchdog()
        self._resources.callback(self._watchdog.close)
        change_detector = self._state_store.load_change_detector()
        served_model_store = ServedModelStore(options.served or state_directory / SERVED_DIRECTORY_NAME)
        history = self._state_store.load_training_history(served_model_store)
        self._dataset_watcher = DatasetWatcher(
            data_path,
            options,
            read_saved_data_config(state_directory),
            change_detector,
            self._state_store.load_peak_count(),
            history,
        )
        previous_era = change_detector.era
        self._initial_dataset_status = self._dataset_watcher.reload_if_due().status
        self._dataset_log = DatasetStatusLog(
            self._dataset_watcher, bundle.device, previous_era, retry_forever=options.stay
        )
        self._dataset_log.check_initial_dataset(data_path)
        sensors = HardwareSensors(options.max_temperature, options.sysfs)
        self._hardware_monitor = HardwareMonitor(options, sensors, bundle.broker.issued_at)
        self._worker = TrainingWorker(
            self._dataset_watcher,
            self._state_store,
            served_model_store,
            sensors,
            self._enqueue_result,
            options,
            training_function,
        )
        self._resources.callback(self._worker.close)
        self._connection = MqttConnection(
            bundle.broker,
            f"{bundle.project}-{bundle.device}",
            [topics.get_downlink_topic(bundle.device), topics.broadcast_topic],
            MqttMessage(self._uplink_topic, last_will),
        )
        self._resources.callback(self._connection.close)
        memory_limit_bytes = get_memory_limit_bytes(options.max_memory_mb)
        snapshot_downloader = SnapshotDownloader(
            self._state_store.compute_snapshot_graph_digests(), served_model_store.load_snapshot(), memory_limit_bytes
        )
        self._core = AgentCore(
            session_id,
            0,
            self._state_store.compute_graph_digest(),
            options.max_weights,
            snapshot_downloader,
            memory_limit_bytes,
        )
        # Only an agent with --stay is certain to be running for the trial of an upgrade.
        self._upgrade_manager = None
        if bundle.release_key and options.stay:
            from edge_agent.provisioning.upgrade_manager import UpgradeManager  # Saves memory in other agents.

            self._upgrade_manager = UpgradeManager(state_directory, bundle.release_key)
        self._provisioning_client = ProvisioningClient(
            credentials, self._upgrade_manager, session_id, self._send_frame, self._connection.set_broker
        )
        self._results: deque[WorkerResult | BaseException] = deque()
        self._is_stop_requested = False
        self._exit_deadline = math.inf
        self._connection_log = ConnectionStatusLog(
            len(bundle.broker.split_by_url()), time.monotonic(), retry_forever=options.stay
        )
        self._warning_log = LogDeduplicator(capacity=32, evict_oldest=True)

    def stop(self) -> None:
        """Upload the completed steps and exit. This is safe to call from any thread or a signal handler."""
        self._is_stop_requested = True
        self._connection.interrupt_poll()

    def run(self, health_file: Path | None = None) -> None:
        heartbeat = HeartbeatFile(health_file)
        with self._resources:
            self._resources.callback(heartbeat.update_file, is_connected=False)
            self._handle_worker_result(self._initial_dataset_status)
            checkpoint = self._state_store.load_job_checkpoint()
            if (
                checkpoint
                and self._has_privacy_requirements
                and not self._get_privacy_enforcer().can_resume(checkpoint.job)
            ):
                self._state_store.delete_job_checkpoint()
            elif checkpoint and (self._initial_dataset_status.sample_count or isinstance(checkpoint, PendingUpdate)):
                self._dispatch_event(CheckpointRestored(checkpoint))
            while not self._advance_shutdown():
                heartbeat.update_file(self._connection.is_connected)
                self._watchdog.record_loop_iteration()
                self._poll_hardware()
                next_tick_at = min(
                    self._core.next_tick_at,
                    self._hardware_monitor.next_poll_at,
                    self._provisioning_client.next_tick_at,
                    self._exit_deadline,
                )
                for event in self._connection.poll(next_tick_at - time.monotonic()):
                    if isinstance(event, MqttMessage):
                        self._handle_mqtt_message(event)
                    else:
                        self._handle_connection_change(event)
                        self._dispatch_event(event)
                while self._results:
                    self._handle_worker_result(self._results.popleft())
                if self._core.is_data_config_confirmed:
                    self._dataset_log.report_load_error()
                if (
                    self._dataset_watcher.dataset.split is None
                    and time.monotonic() >= self._dataset_watcher.next_reload_at
                ):
                    self._worker.schedule_dataset_reload()
                if time.monotonic() >= self._core.next_tick_at:
                    self._dispatch_event(TimerExpired())
                self._provisioning_client.handle_tick(time.monotonic())
                if self._provisioning_client.evaluate_upgrade_trial(self._core.phase, time.monotonic()):
                    self._worker.finish_job_early("its new agent is on trial")
                self._connection_log.check_response_timeout(time.monotonic())
        if self._upgrade_manager and self._provisioning_client.has_staged_release and not self._is_stop_requested:
            self._upgrade_manager.exec_installed_agent()
        elif self._upgrade_manager:
            self._upgrade_manager.reset_crash_count()

    def _advance_shutdown(self) -> bool:
        """Begin a shutdown if one is due, and return whether the agent may exit now."""
        if (
            self._is_stop_requested or self._provisioning_client.has_staged_release
        ) and not self._core.is_shutting_down:
            self._dispatch_event(ShutdownRequested())
        if self._core.is_shutting_down and self._core.phase is JobPhase.UPLOADING:
            # The update has been saved by now, so a short wait for its acknowledgement is enough.
            timeout_s = _FINAL_ACK_TIMEOUT_S if self._connection.is_connected else 0.0
            self._exit_deadline = min(self._exit_deadline, time.monotonic() + timeout_s)
        return self._core.is_shutting_down and (
            not self._core.has_active_job or time.monotonic() >= self._exit_deadline
        )

    def _poll_hardware(self) -> None:
        if hardware_status := self._hardware_monitor.poll_if_due(self._worker.backend_name):
            self._dispatch_event(hardware_status)

    def _handle_worker_result(self, result: WorkerResult | BaseException) -> None:
        if isinstance(result, BaseException):
            raise RuntimeError("The agent's worker thread failed.") from result
        self._poll_hardware()
        if isinstance(result, TrainingCompleted | TrainingFailed):
            self._provisioning_client.record_job_result(succeeded=isinstance(result, TrainingCompleted))
        elif isinstance(result, DatasetLoaded):
            self._dataset_log.log_dataset_status(result)
        self._dispatch_event(result)
        if self._worker.fatal_error and not self._retry_forever:
            raise self._worker.fatal_error

    def _enqueue_result(self, result: WorkerResult | BaseException) -> None:
        self._results.append(result)
        self._connection.interrupt_poll()

    def _handle_mqtt_message(self, message: MqttMessage) -> None:
        try:
            frame = frames.decode_frame(message.payload, message.topic, self._coordinator_key)
            if not isinstance(frame, Envelope):
                self._provisioning_client.handle_frame(frame, time.monotonic())
        except ProtocolError as error:
            self._warning_log.log_once(logger, f"dropped a message: {error}")
        else:
            self._connection_log.handle_coordinator_message()
            if not isinstance(frame, ProvisioningEnvelope):
                self._dispatch_event(frame)

    def _handle_connection_change(self, event: Connected | Disconnected) -> None:
        url = self._connection.url
        now = time.monotonic()
        if isinstance(event, Connected):
            self._connection_log.handle_connected(url, now, is_idle=self._core.phase is JobPhase.IDLE)
            self._provisioning_client.handle_connected(now)
        else:
            self._connection_log.handle_disconnected(url, event, now)

    def _dispatch_event(self, event: AgentEvent) -> None:
        for action in self._core.handle_event(event, time.monotonic()):
            self._perform_action(action)

    def _perform_action(self, action: AgentAction) -> None:
        match action:
            case SaveGraph(graph):
                self._state_store.save_graph(graph)
            case TrainingRequest(job):
                self._connection_log.is_between_runs = False
                needs_enforcer = job.plan.protection or self._has_privacy_requirements
                self._worker.start_job(action, self._get_privacy_enforcer() if needs_enforcer else None)
            case LoadDataset(data_config):
                self._worker.apply_data_config(bytes(data_config.data) if data_config else b"")
            case EvaluateModel():
                self._worker.evaluate_snapshot(action)
            case FinishJobEarly(reason):
                self._worker.finish_job_early(reason)
            case PendingUpdate():
                self._state_store.save_job_checkpoint(action, ignore_budget=self._core.is_shutting_down)
            case DiscardJob():
                self._worker.cancel_job()
                self._state_store.delete_job_checkpoint()
            case EndRun():
                logger.info("the run is over")
                self._is_stop_requested |= not self._retry_forever
                self._connection_log.is_between_runs = True
            case LogMessage(text, level):
                logger.log(level, "%s", text)
            case Envelope():
                envelope = (
                    self._get_privacy_enforcer().redact_envelope(action) if self._has_privacy_requirements else action
                )
                self._send_frame(self._message_filter(envelope) if self._message_filter else envelope)
            case _:
                self._send_frame(action)

    def _send_frame(self, frame: frames.Frame | ProvisioningEnvelope) -> None:
        for payload in frames.encode_packets(
            frame, self._uplink_topic, self._signing_key, self._connection.chunk_bytes
        ):
            self._connection.publish(self._uplink_topic, payload)


def _create_privacy_enforcer(
    device_name: str, device_key: str | None, options: AgentOptions, state_directory: Path
) -> "PrivacyEnforcer":
    from edge_agent.training.privacy_enforcer import PrivacyEnforcer
    from edge_agent.training.privacy_requirements import PrivacyRequirements

    requirements = PrivacyRequirements(options.require, options.keyholder, options.epsilon, options.delta)
    requirements.check_disclosures(options.share)
    return PrivacyEnforcer(device_name, device_key, requirements, state_directory)
