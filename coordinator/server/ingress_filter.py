"""Decodes incoming MQTT messages, and drops those of senders that are not enrolled or exceed their rate limit."""

import logging
from collections import defaultdict
from collections.abc import Callable

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from coordinator.server.rate_limiter import DeviceRateLimiter
from fleet_protocol import frames
from fleet_protocol.errors import ProtocolError
from fleet_protocol.frames import Frame
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.messages import Envelope
from fleet_protocol.mqtt_connection import MqttMessage
from fleet_protocol.provisioning_messages import ProvisioningEnvelope
from fleet_protocol.topics import KEYHOLDER_NAME, TopicScheme

logger = logging.getLogger("covey")

BLOCK_DURATION_S = 60.0
UNENROLLED_SENDER = ""
"""The key that all unenrolled senders share, so that arbitrary names cannot grow the tables of `IngressFilter`."""

_MAX_ERRORS_LOGGED_PER_DEVICE = 8
_MAX_UNENROLLED_ERRORS_LOGGED = 1024
_MAX_LIMITED_DEVICES_LOGGED = 1024


class IngressFilter:
    def __init__(self, topics: TopicScheme, get_public_key: Callable[[str], Ed25519PublicKey]) -> None:
        """`get_public_key` must raise `ProtocolError` for a sender that is not enrolled."""
        self._topics = topics
        self._get_public_key = get_public_key
        self._rate_limiters = defaultdict(DeviceRateLimiter, {UNENROLLED_SENDER: DeviceRateLimiter()})
        self._blocked_until: dict[str, float] = {}
        self._error_logs = defaultdict(
            lambda: LogDeduplicator(_MAX_ERRORS_LOGGED_PER_DEVICE),
            {UNENROLLED_SENDER: LogDeduplicator(_MAX_UNENROLLED_ERRORS_LOGGED)},
        )
        self._limit_log = LogDeduplicator(_MAX_LIMITED_DEVICES_LOGGED)

    def decode_message(self, message: MqttMessage, now: float) -> tuple[str, Frame | ProvisioningEnvelope] | None:
        """Return the sender and the frame of `message`, or `None` if the message is dropped."""
        sender = "an unknown sender"
        try:
            sender = self._topics.parse_sender(message.topic)
            if frame := self._decode_within_limit(sender, message, now):
                return sender, frame
            self._log_rate_limit(sender)
        except ProtocolError as error:
            self._log_dropped_message(sender, str(error))
        sender_key = self._get_sender_key(sender)
        if self._rate_limiters[sender_key].is_flooding(now):
            self._blocked_until[sender_key] = now + BLOCK_DURATION_S
        return None

    def try_acquire_send_quota(self, device_name: str, frame: Frame | ProvisioningEnvelope, now: float) -> bool:
        """Return whether `frame` may be sent to `device_name` within that device's download limit."""
        if device_name == KEYHOLDER_NAME or self._rate_limiters[device_name].try_acquire_send_quota(frame, now):
            return True
        self._log_rate_limit(device_name)
        return False

    def get_blocked_senders(self, now: float) -> set[str]:
        """Return the senders whose traffic would delay other devices even if it were only read and dropped."""
        if self._blocked_until:
            self._blocked_until = {sender: until for sender, until in self._blocked_until.items() if until > now}
        return set(self._blocked_until)

    def _decode_within_limit(
        self, sender: str, message: MqttMessage, now: float
    ) -> Frame | ProvisioningEnvelope | None:
        # The key holder has no limit, because its traffic scales with the fleet and the run waits for it anyway.
        if sender == KEYHOLDER_NAME:
            return frames.decode_frame(message.payload, message.topic, self._get_public_key(sender))
        if sender not in self._rate_limiters:
            self._get_public_key(sender)  # This raises for an unenrolled sender, which must not get a rate limiter.
        limiter = self._rate_limiters[sender]
        payload = message.payload
        # The packet consumes rate-limit tokens before it is parsed and its signature is verified.
        if frames.is_chunk(payload):
            is_accepted = limiter.try_accept_chunk(len(payload), now)
        else:
            is_accepted = limiter.try_accept_messages(1, now)
        if not is_accepted:
            return None
        frame = frames.decode_frame(payload, message.topic, self._get_public_key(sender))
        extra_message_count = len(frame.messages[1:]) if isinstance(frame, Envelope) else 0
        return frame if limiter.try_accept_messages(extra_message_count, now) else None

    def _get_sender_key(self, sender: str) -> str:
        return sender if sender in self._rate_limiters else UNENROLLED_SENDER

    def _log_rate_limit(self, device_name: str) -> None:
        self._limit_log.log_once(
            logger,
            f"{device_name} is being limited, because it exceeds its rate limit; if it is not yours, `covey revoke` it",
        )

    def _log_dropped_message(self, sender: str, reason: str) -> None:
        """Log each distinct `reason` once, up to a limit per sender, so that invalid messages cannot fill the log."""
        self._error_logs[self._get_sender_key(sender)].log_once(logger, f"dropped a message from {sender}: {reason}")
