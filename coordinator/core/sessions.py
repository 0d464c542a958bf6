"""The transient state of each device's session, and the queue of outgoing messages."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.core.events import SendToDevice
from coordinator.state.event_log import JobOutcome
from coordinator.state.fleet import Device, Fleet
from fleet_protocol.backoff import compute_backoff_s
from fleet_protocol.events import LogMessage
from fleet_protocol.messages import (
    MAX_MESSAGES_PER_ENVELOPE,
    CoordinatorMessage,
    Envelope,
    Job,
    JobId,
    NoJob,
    UpdateMessage,
)
from fleet_protocol.transfer import Blob, BlobDownload, Chunk

_INITIAL_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 60.0
_LOG_INTERVAL_S = 60.0


class JobOffer(NamedTuple):
    job: Job
    """The job as it is sent, which may refer to a patch."""
    payload: Blob
    """The weights or the patch. The offer keeps them available after their version has been pruned."""
    should_push: bool
    """Whether `payload` accompanies the first transmission of the job, without a request."""


@dataclass
class DeviceSession:
    """The state of one device that is not checkpointed."""

    last_seen_at: float = -math.inf
    resend_job_at: float = math.inf
    backoff_ends_at: float = -math.inf
    cached_version: int | None = None
    """The version that the device last trained from."""
    job_offer: JobOffer | None = None
    upload: tuple[UpdateMessage, BlobDownload] | None = None
    last_logged_at: float = -math.inf
    suppressed_log_count: int = 0


class SessionTable:
    def __init__(self, run_id: str, fleet: Fleet) -> None:
        self._run_id = run_id
        self._fleet = fleet
        self._sessions: dict[str, DeviceSession] = defaultdict(DeviceSession)
        self._pending_replies: dict[str, Device] = {}
        self._queued_messages: dict[tuple[str, str], list[CoordinatorMessage]] = defaultdict(list)
        self._actions: list[SendToDevice | LogMessage] = []

    def get_session(self, device: Device) -> DeviceSession:
        return self._sessions[device.name]

    def queue_message(self, device: Device, message: CoordinatorMessage) -> None:
        self.queue_session_message(device.name, device.session_id, message)

    def queue_session_message(self, device_name: str, session_id: str, message: CoordinatorMessage) -> None:
        self._queued_messages[device_name, session_id].append(message)

    def queue_chunks(self, device: Device, chunks: Iterable[Chunk]) -> None:
        self._actions += [SendToDevice(device.name, chunk) for chunk in chunks]

    def mark_reply_pending(self, device: Device) -> None:
        """Send `NoJob` to `device` after the current event, unless `device.job` is set by then."""
        self._pending_replies[device.name] = device

    def log_message(self, message: str, level: int = logging.INFO) -> None:
        self._actions.append(LogMessage(message, level))

    def log_throttled(self, device: Device, message: str, now: float, level: int = logging.INFO) -> None:
        """Log `message`, at most once per `_LOG_INTERVAL_S` for `device`, which could otherwise flood the log."""
        session = self.get_session(device)
        if now < session.last_logged_at + _LOG_INTERVAL_S:
            session.suppressed_log_count += 1
            return
        if session.suppressed_log_count:
            message += f" (and {session.suppressed_log_count} more since the last such line)"
        session.suppressed_log_count = 0
        session.last_logged_at = now
        self.log_message(message, level)

    def close_job(self, device: Device, outcome: JobOutcome = JobOutcome.DROPPED) -> None:
        session = self.get_session(device)
        session.upload = session.job_offer = None
        self._fleet.close_job(device, outcome)

    def start_backoff(self, device: Device, description: str, reason: str, now: float) -> None:
        self._fleet.start_backoff(device, reason)
        backoff_s = compute_backoff_s(device.consecutive_failure_count, _INITIAL_BACKOFF_S, _MAX_BACKOFF_S)
        self.get_session(device).backoff_ends_at = now + backoff_s
        self._fleet.event_log.record_rejection(device.name, description, reason)
        self.log_message(f"{device.name} {description}: {reason}", logging.WARNING)

    def drain_actions(self) -> list[SendToDevice | LogMessage]:
        for device in self._pending_replies.values():
            if device.job is None:
                last_job_id = JobId(run_id=self._run_id, number=device.job_count)
                self.queue_message(device, NoJob(last_closed_job_id=last_job_id))
        envelopes = [
            SendToDevice(name, Envelope(session_id=session_id, messages=tuple(messages[-MAX_MESSAGES_PER_ENVELOPE:])))
            for (name, session_id), messages in self._queued_messages.items()
        ]
        # Envelopes go first, because a device ignores a chunk until a message has referred to its payload.
        actions = [*envelopes, *self._actions]
        self._actions.clear()
        self._pending_replies.clear()
        self._queued_messages.clear()
        return actions
