"""Routes each message from a device to its handler, and leases and closes jobs.

A job is one request to train from a version. To lease a job is to assign it to a device; it then stays open until its
update arrives or it is cancelled.
"""

import logging
import math

from coordinator.core.channel import AggregationChannel
from coordinator.core.context import CoreContext
from coordinator.core.data_config_sync import DataConfigSync
from coordinator.core.dispatch.job_delivery import JobDelivery
from coordinator.core.dispatch.liveness import LivenessTracker
from coordinator.core.dispatch.membership import MembershipTracker
from coordinator.core.dispatch.update_receiver import UpdateReceiver
from coordinator.core.evaluation.model_distributor import ModelDistributor
from coordinator.state.fleet import Device
from fleet_protocol.frames import Frame
from fleet_protocol.messages import (
    IDLE_HEARTBEAT_INTERVAL_S,
    ChunkRequest,
    EvaluationResult,
    FeatureMoments,
    Job,
    JobDeclined,
    JobId,
    JobPhase,
    Message,
    Offline,
    RunFinished,
    StatusMessage,
    UpdateMessage,
)
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.transfer import Chunk

_MAX_JOB_NUMBER = 2**40
"""A reported job number at or above this is ignored, because it could exhaust the device's job numbers."""
_PARTIAL_TRANSFER_TTL_S = 600.0


class Dispatcher:
    def __init__(
        self,
        context: CoreContext,
        channel: AggregationChannel,
        membership: MembershipTracker,
        data_config_sync: DataConfigSync,
        distributor: ModelDistributor,
    ) -> None:
        self._state = context.state
        self._fleet = context.fleet
        self._sessions = context.sessions
        self._topology = context.topology
        self._payloads = context.payloads
        self._data_config_sync = data_config_sync
        self._distributor = distributor
        self._job_delivery = JobDelivery(context)
        self._update_receiver = UpdateReceiver(context, channel)
        self._liveness = LivenessTracker(context, membership, data_config_sync, distributor)

    def handle_frame(self, device_name: str, frame: Frame, now: float, *, is_accepting_updates: bool) -> None:
        if isinstance(frame, Chunk):
            if is_accepting_updates and device_name in self._fleet.devices:
                self._update_receiver.handle_chunk(self._fleet.devices[device_name], frame, now)
        elif frame.session_id is not None:
            for message in frame.messages:
                self._handle_message(device_name, frame.session_id, message, now, is_accepting_updates)
        device = self._fleet.online.get(device_name)
        if device and device.unavailable_reason and device.job is None:
            self._liveness.mark_unavailable(device, device.unavailable_reason)
        if device := self._fleet.online.get(device_name) or self._fleet.unavailable.get(device_name):
            if decode_reason(device.unavailable_reason) is Reason.LOADING_DATA:
                self._distributor.remove_device(device_name)
            else:
                self._distributor.offer_snapshot(device, now)

    def lease_job(self, device: Device, plan: TrainingPlan, now: float) -> None:
        job = Job(
            id=JobId(run_id=self._state.run_id, number=device.job_count + 1),
            version=self._state.version,
            rollback_epoch=self._state.rollback_epoch,
            graph=self._payloads.get_training_graph(plan).ref,
            weights=self._topology.get_base_weights(plan).ref,
            plan=plan,
        )
        self._fleet.open_job(device, job)
        self._sessions.get_session(device).last_seen_at = now
        self._job_delivery.send_job(device, job, now, is_new=True)

    def reset_liveness_timers(self, now: float) -> None:
        """Restart every heartbeat timeout, since no device could report while the coordinator was disconnected."""
        for device in self._fleet.list_connected_devices():
            session = self._sessions.get_session(device)
            session.last_seen_at = now
            if session.upload:
                session.upload[1].handle_reconnect(now)

    def check_timeouts(self, now: float) -> None:
        """Handle expired heartbeats, backoffs, stalled uploads, unacknowledged jobs and departures."""
        for device in self._fleet.list_connected_devices():
            session = self._sessions.get_session(device)
            if self._liveness.has_heartbeat_timed_out(device, now):
                self._liveness.mark_disconnected(device, "has gone silent")
            elif device.in_backoff and now >= session.backoff_ends_at:
                self._fleet.end_backoff(device)
            elif session.upload:
                self._update_receiver.request_chunks(device, session.upload[1], now)
            elif device.job and now >= session.resend_job_at:
                self._job_delivery.send_job(device, device.job, now)
        for device in self._fleet.offline_with_job.values():
            session = self._sessions.get_session(device)
            if now - session.last_seen_at > _PARTIAL_TRANSFER_TTL_S:
                session.upload = session.job_offer = None
        self._liveness.expire_offline_devices()

    def close_all_jobs(self) -> None:
        for device in self._fleet.list_devices_with_jobs():
            self._sessions.close_job(device)
            # The device may not have downloaded the weights of that job.
            self._sessions.get_session(device).cached_version = None
            if device.is_online:
                self._sessions.mark_reply_pending(device)

    def replace_data_configs(self, devices: list[Device]) -> None:
        for device in devices:
            self._liveness.replace_data_config(device)

    def broadcast_run_finished(self) -> None:
        for device in self._fleet.list_connected_devices():
            self._sessions.queue_message(device, RunFinished(run_id=self._state.run_id))

    def _handle_message(
        self, device_name: str, session_id: str, message: Message, now: float, is_accepting_updates: bool
    ) -> None:
        device = self._fleet.devices.get(device_name)
        if isinstance(message, Offline):
            # The MQTT last will of an earlier session may arrive after a message from the current one.
            if device and (device.is_online or device.unavailable_reason) and device.session_id == session_id:
                self._liveness.mark_disconnected(device, "has left")
            return
        if self._state.stop_reason:
            self._sessions.queue_session_message(device_name, session_id, RunFinished(run_id=self._state.run_id))
        if device is None:
            if not is_accepting_updates or not isinstance(message, StatusMessage | UpdateMessage):
                return
            device = Device(name=device_name, sample_count=0, max_weight_count=message.max_weight_count)
        if self._try_handle_data_message(device, message, now):
            return
        if isinstance(message, StatusMessage | UpdateMessage):
            unavailable_reason = self._liveness.record_data_status(device, session_id, message)
            if unavailable_reason and isinstance(message, StatusMessage):
                if not self._state.stop_reason:
                    self._liveness.handle_unavailable_status(device, session_id, message, unavailable_reason, now)
                return
            self._fleet.set_unavailable_reason(device, unavailable_reason)
        elif not device.sample_count or (device.unavailable_reason and not device.is_online):
            return
        silence_s = now - self._sessions.get_session(device).last_seen_at
        has_reconnected = self._liveness.mark_online(device, session_id, message, now)
        if not is_accepting_updates:
            return
        job = device.job
        match message:
            case StatusMessage():
                self._handle_status(device, message, now, has_reconnected)
                # A device that awaits a reply sends its status before the heartbeat interval has elapsed. A regular
                # heartbeat gets no reply, which avoids signing one.
                is_early = silence_s < 0.9 * IDLE_HEARTBEAT_INTERVAL_S
                if has_reconnected or job or message.phase is not JobPhase.IDLE or is_early:
                    self._sessions.mark_reply_pending(device)
            case UpdateMessage() if job and job.id == message.job_id:
                self._update_receiver.handle_update(device, job, message, now)
            case UpdateMessage():
                self._update_receiver.send_ack(device, message.job_id)
                if job:
                    self._job_delivery.send_job(device, job, now)
            case ChunkRequest():
                self._job_delivery.handle_chunk_request(device, message, now)
            case JobDeclined() if job and job.id == message.job_id:
                # A device declines a job only after downloading its weights, so they can be the base of the next patch.
                self._sessions.get_session(device).cached_version = job.version
                self._sessions.close_job(device)
                self._sessions.start_backoff(device, "declined its job", message.reason, now)
                self._sessions.mark_reply_pending(device)

    def _try_handle_data_message(self, device: Device, message: Message, now: float) -> bool:
        """Handle `message` and return `True` if it does not concern a job. An unavailable device may send these."""
        match message:
            case FeatureMoments():
                self._data_config_sync.handle_feature_moments(device, message, now)
            case EvaluationResult():
                self._distributor.handle_evaluation_result(device, message, now)
            case ChunkRequest() if self._try_serve_chunk_request(device, message, now):
                self._sessions.get_session(device).last_seen_at = now
            case _:
                return False
        return True

    def _try_serve_chunk_request(self, device: Device, request: ChunkRequest, now: float) -> bool:
        if self._data_config_sync.try_serve_chunk_request(device, request):
            return True
        return self._distributor.try_serve_chunk_request(device, request, now)

    def _handle_status(self, device: Device, status: StatusMessage, now: float, has_reconnected: bool) -> None:
        self._liveness.record_hardware_info(device, status.hardware_info, now)
        previous = device.sample_count, device.phase
        device.sample_count = status.sample_count
        device.max_weight_count = status.max_weight_count
        if (
            status.job_id
            and status.job_id.run_id == self._state.run_id
            and device.job_count < status.job_id.number < _MAX_JOB_NUMBER
        ):
            lost_count = status.job_id.number - device.job_count
            self._sessions.log_message(
                f"the disk has lost the last {lost_count} jobs of {device.name}", logging.WARNING
            )
            self._fleet.skip_job_numbers(device, status.job_id.number)
            self._sessions.close_job(device)
        if job := device.job:
            if status.job_id == job.id and status.phase is not JobPhase.IDLE:
                self._fleet.set_phase(device, status.phase)
                self._sessions.get_session(device).resend_job_at = math.inf
            elif has_reconnected and job.version != self._state.version:
                self._sessions.close_job(device)
            else:
                self._job_delivery.send_job(device, job, now)
        if previous != (device.sample_count, device.phase):
            self._fleet.file(device)
