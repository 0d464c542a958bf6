"""Schedules the event loop's deferred work: periodic tasks, and frames that wait for the next checkpoint."""

import math
import time
from collections.abc import Callable

from coordinator.core.events import SendToDevice
from fleet_protocol.messages import MAX_MESSAGES_PER_ENVELOPE, ChunkRequest, Envelope, Job, Message, NoJob, UpdateAck

_MAX_INTERVAL_S = 10.0
_INTERVAL_PER_CPU_SECOND = 40
_MAX_DELAYED_MESSAGE_COUNT = 4
MAX_SEND_DELAY_S = 0.25
"""This is well below 1 s, after which a device writes an unacknowledged update to its storage."""


class PeriodicTask:
    """Calls a callback periodically. The interval grows with the callback's CPU time, as in a very large fleet."""

    def __init__(self, interval_s: float = 0.25) -> None:
        self.due_at = 0.0
        self._interval_s = interval_s

    def run_if_due(self, callback: Callable[[], None], min_interval_s: float = 0.0) -> None:
        if (now := time.monotonic()) >= self.due_at:
            start_cpu_s = time.thread_time()
            callback()
            adaptive_interval_s = max(min_interval_s, _INTERVAL_PER_CPU_SECOND * (time.thread_time() - start_cpu_s))
            self.due_at = now + max(self._interval_s, min(_MAX_INTERVAL_S, adaptive_interval_s))


class SendQueue:
    """Holds, in order, the frames that may be sent only after the next checkpoint, which is due at `due_at`.

    A reply that contains no job can be delayed at no cost. Such replies wait up to `MAX_SEND_DELAY_S` and share one
    checkpoint, unless a message that a device is waiting for makes it due sooner. Transfer frames (chunks and chunk
    requests) do not depend on saved state, so they need no checkpoint.
    """

    def __init__(self) -> None:
        self.due_at = math.inf
        self._sends: list[SendToDevice] = []
        self._delayed_replies: dict[tuple[str | None, str | None], tuple[Message, ...]] = {}

    def enqueue(self, action: SendToDevice, now: float) -> None:
        frame = action.frame
        if not isinstance(frame, Envelope) or _contains_only(frame, ChunkRequest):
            self._sends.append(action)
        elif _contains_only(frame, UpdateAck, NoJob):
            key = action.device_name, frame.session_id
            messages = (*self._delayed_replies.get(key, ()), *frame.messages)
            self._delayed_replies[key] = messages[-_MAX_DELAYED_MESSAGE_COUNT:]
            self.schedule_save(now)
        else:
            # Merging the delayed replies into this envelope saves a signature. A `Job` supersedes an earlier `NoJob`.
            delayed_messages = self._delayed_replies.pop((action.device_name, frame.session_id), ())
            if any(isinstance(message, Job) for message in frame.messages):
                delayed_messages = tuple(message for message in delayed_messages if not isinstance(message, NoJob))
            messages = (*delayed_messages, *frame.messages)[-MAX_MESSAGES_PER_ENVELOPE:]
            envelope = Envelope(session_id=frame.session_id, messages=messages)
            self._sends.append(SendToDevice(action.device_name, envelope))
            self.due_at = now

    def schedule_save(self, now: float) -> None:
        self.due_at = min(self.due_at, now + MAX_SEND_DELAY_S)

    def drain_transfers(self) -> list[SendToDevice]:
        """Remove and return the frames that are not delayed. Call this only while no checkpoint is due."""
        sends = self._sends
        self._sends = []
        return sends

    def drain_all(self) -> list[SendToDevice]:
        """Remove and return every frame. Call this only after the checkpoint has been saved."""
        replies = [
            SendToDevice(device_name, Envelope(session_id=session_id, messages=messages))
            for (device_name, session_id), messages in self._delayed_replies.items()
        ]
        self._delayed_replies = {}
        self.due_at = math.inf
        return [*replies, *self.drain_transfers()]


def _contains_only(envelope: Envelope, *message_types: type) -> bool:
    return all(isinstance(message, message_types) for message in envelope.messages)
