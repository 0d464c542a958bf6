"""Receives an update from its device: downloads the payload, validates it and acknowledges it."""

import logging

from coordinator.core.channel import AggregationChannel
from coordinator.core.context import CoreContext
from coordinator.methods.recipe import ClientUpdate
from coordinator.state.event_log import JobOutcome
from coordinator.state.fleet import Device
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Job, JobId, JobPhase, UpdateAck, UpdateMessage
from fleet_protocol.transfer import Blob, BlobDownload, Chunk


class UpdateReceiver:
    def __init__(self, context: CoreContext, channel: AggregationChannel) -> None:
        self._state = context.state
        self._fleet = context.fleet
        self._sessions = context.sessions
        self._channel = channel

    def handle_update(self, device: Device, job: Job, update: UpdateMessage, now: float) -> None:
        """Start or resume the download of `update`, which belongs to the open `job` of `device`."""
        session = self._sessions.get_session(device)
        device.hardware = update.hardware_info or device.hardware
        session.cached_version = None if update.is_base_evicted else job.version
        if session.upload is None or session.upload[0].payload != update.payload:
            try:
                self._channel.validator.validate_metadata(device.name, update, job, self._state.version)
            except ProtocolError as error:
                self._reject_invalid_update(device, job, str(error), now)
                return
            session.upload = update, BlobDownload(update.payload, now, is_first_window_pushed=update.is_payload_pushed)
            self._fleet.set_phase(device, JobPhase.UPLOADING)
        self.request_chunks(device, session.upload[1], now)

    def send_ack(self, device: Device, job_id: JobId) -> None:
        ack = device.last_ack
        if ack is None or ack.job_id != job_id:
            ack = UpdateAck(job_id=job_id, rejection_reason="its job is closed")
        self._sessions.queue_message(device, ack)
        self._sessions.mark_reply_pending(device)

    def request_chunks(self, device: Device, download: BlobDownload, now: float) -> None:
        if request := download.build_next_request(now):
            self._sessions.queue_message(device, request)

    def handle_chunk(self, device: Device, chunk: Chunk, now: float) -> None:
        session = self._sessions.get_session(device)
        if device.job is None or session.upload is None or session.upload[1].ref.digest != chunk.digest:
            return
        update, download = session.upload
        session.last_seen_at = now
        try:
            payload = download.receive_chunk(chunk, now)
        except ProtocolError as error:
            # Chunks are not signed, so the broker may have corrupted this one. The job therefore stays open.
            self._sessions.log_throttled(device, f"invalid chunk from {device.name}: {error}", now, logging.WARNING)
            return
        if payload is None:
            self.request_chunks(device, download, now)
        else:
            self._process_update(device, device.job, update, payload, now)

    def _process_update(self, device: Device, job: Job, update: UpdateMessage, payload: Blob, now: float) -> None:
        try:
            delta, statistics, returned = self._channel.validator.decode_payload(payload.data, job.plan)
        except ProtocolError as error:
            self._reject_invalid_update(device, job, str(error), now)
            return
        staleness = self._state.version - job.version
        client_update = ClientUpdate(
            device=device.name,
            base_version=job.version,
            staleness=staleness,
            steps=update.step_count,
            steps_asked=job.plan.steps,
            samples=update.sample_count,
            loss=update.loss,
            loss_rms=update.loss_rms,
            delta=delta,
            offset=self._channel.validator.spec.get_trained_slice(job.plan.first_tensor).start,
            seconds=update.duration_s,
            returned=returned,
            era=update.era or 0,
            encapsulated_seed=update.encapsulated_seed,
        )
        rejection_reason = self._channel.add_update(client_update, statistics)
        if rejection_reason:
            self._sessions.log_throttled(device, f"{device.name}'s update was not used: {rejection_reason}", now)
            self._fleet.event_log.record_rejection(device.name, "was rejected by the method", rejection_reason)
        else:
            self._state.update_count += 1
            self._state.step_count += update.step_count
            device.update_count += 1
            device.staleness = staleness
            device.staleness_sum += staleness
            device.early_stop_reason = update.early_stop_reason
            if device.updates_since_boost is not None:
                device.updates_since_boost += 1
        device.sample_count = update.sample_count
        device.max_weight_count = update.max_weight_count
        device.consecutive_failure_count = 0
        self._finalize_job(device, job, rejection_reason)

    def _reject_invalid_update(self, device: Device, job: Job, reason: str, now: float) -> None:
        self._finalize_job(device, job, reason)
        self._sessions.start_backoff(device, "sent a bad update", reason, now)

    def _finalize_job(self, device: Device, job: Job, rejection_reason: str | None) -> None:
        outcome = JobOutcome.PARTIAL if device.early_stop_reason else JobOutcome.ACCEPTED
        if rejection_reason:
            outcome = JobOutcome.REFUSED
            self._state.rejected_update_count += 1
            device.rejected_update_count += 1
        device.last_ack = UpdateAck(job_id=job.id, rejection_reason=rejection_reason)
        device.last_error = rejection_reason
        self._sessions.close_job(device, outcome)
        self._fleet.event_log.record_traffic(self._state.bytes_up, self._state.bytes_down)
        self.send_ack(device, job.id)
