"""Verifies and signs the coordinator's MQTT frames, and routes provisioning messages to `ProvisioningService`."""

import logging
import time
from collections.abc import Iterable, Iterator

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from coordinator.broker.endpoint import COORDINATOR_CLIENT_NAME
from coordinator.core.events import DeviceFrameReceived, EnrolmentCounts
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.provisioning.service import ProvisioningService, is_token_sender
from coordinator.server.ingress_filter import IngressFilter
from fleet_protocol import frames
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage, compute_mqtt_packet_bytes
from fleet_protocol.provisioning_messages import ProvisioningEnvelope
from fleet_protocol.topics import KEYHOLDER_NAME, TOKEN_PREFIX, TopicScheme

logger = logging.getLogger("covey")

_CONNECT_TIMEOUT_PER_URL_S = 4.0


class CoordinatorTransport:
    def __init__(
        self,
        identity: ProjectIdentity,
        broker: BrokerConnectionConfig,
        provisioning_service: ProvisioningService | None = None,
    ) -> None:
        """Without `provisioning_service`, as for an emulated fleet, provisioning messages are ignored."""
        self._identity = identity
        self._provisioning_service = provisioning_service
        self._topics = TopicScheme(identity.project_id)
        self.connection = MqttConnection(
            broker, f"{identity.project_id}-{COORDINATOR_CLIENT_NAME}", [self._topics.uplink_wildcard]
        )
        self._ingress_filter = IngressFilter(self._topics, self._get_public_key)
        self._blocked_senders: set[str] = set()

    def poll_events(self, timeout_s: float) -> Iterator[tuple[Connected | Disconnected | DeviceFrameReceived, int]]:
        """Wait up to `timeout_s`, and yield each `CoordinatorCore` event with the size of its MQTT packet in bytes."""
        was_connected = self.connection.is_connected
        for event in self.connection.poll(timeout_s):
            if isinstance(event, MqttMessage):
                if frame_event := self._route_message(event):
                    yield frame_event, compute_mqtt_packet_bytes(event.topic, len(event.payload))
                continue
            if isinstance(event, Disconnected) and was_connected:
                logger.warning("lost the broker (%s); will keep trying", event.reason)
            elif isinstance(event, Connected) and self._provisioning_service:
                self._provisioning_service.request_reports()
            yield event, 0
        blocked_senders = self._ingress_filter.get_blocked_senders(time.monotonic())
        if blocked_senders != self._blocked_senders:
            self._subscribe_excluding(blocked_senders)
        if self._provisioning_service:
            for device_name, frame in self._provisioning_service.drain_outgoing_messages():
                self.send_frame(device_name, frame)

    def poll_revocations(self) -> set[str]:
        """Return the devices that were revoked since the last call. Call this a few times per second."""
        if self._blocked_senders:  # A device may have been enrolled, or the connection re-established.
            self._subscribe_excluding(self._blocked_senders)
        return self._provisioning_service.poll_changes(time.monotonic()) if self._provisioning_service else set()

    def find_unenrolled_devices(self, device_names: Iterable[str]) -> list[str]:
        return [name for name in device_names if self._provisioning_service and name not in self._identity.registry]

    def count_enrolment(self) -> EnrolmentCounts:
        """Count the enrolled devices and the unused token uses. An emulated fleet's quorum comes from its settings."""
        if self._provisioning_service is None:
            return EnrolmentCounts(0)
        device_count = sum(name != KEYHOLDER_NAME for name in self._identity.registry.list_names())
        valid_tokens = [token for token in self._identity.token_store.list_tokens() if not token.rejection_reason]
        return EnrolmentCounts(device_count, sum(token.max_use_count - len(token.enrolments) for token in valid_tokens))

    def send_frame(self, device_name: str | None, frame: frames.Frame | ProvisioningEnvelope) -> int:
        """Publish `frame` to `device_name`, or to all devices if that is `None`. Return the number of bytes sent."""
        if device_name and not self._ingress_filter.try_acquire_send_quota(device_name, frame, time.monotonic()):
            return 0
        topic = self._topics.get_downlink_topic(device_name) if device_name else self._topics.broadcast_topic
        size_bytes = 0
        for payload in frames.encode_packets(frame, topic, self._identity.signing_key, self.connection.chunk_bytes):
            size_bytes += compute_mqtt_packet_bytes(topic, len(payload))
            self.connection.publish(topic, payload)
        return size_bytes

    def _route_message(self, message: MqttMessage) -> DeviceFrameReceived | None:
        now = time.monotonic()
        decoded = self._ingress_filter.decode_message(message, now)
        if decoded is None:
            return None
        sender, frame = decoded
        if not isinstance(frame, ProvisioningEnvelope):
            return None if is_token_sender(sender) else DeviceFrameReceived(sender, frame)
        if self._provisioning_service:
            self._provisioning_service.handle_envelope(sender, frame, now)
        return None

    def _get_public_key(self, sender: str) -> Ed25519PublicKey:
        if self._provisioning_service:
            return self._provisioning_service.get_public_key(sender)
        if is_token_sender(sender):
            raise ProtocolError("this coordinator does not accept enrolment tokens")
        return self._identity.registry.get_public_key(sender)

    def _subscribe_excluding(self, blocked_senders: set[str]) -> None:
        """Subscribe to the uplink topic of every sender except `blocked_senders`.

        A broker cannot throttle one publisher, and all traffic shares one connection, so the others are listed by name.
        """
        self._blocked_senders = blocked_senders
        if not blocked_senders:
            self.connection.set_subscriptions([self._topics.uplink_wildcard])
            return
        token_senders = (TOKEN_PREFIX + token.id for token in self._identity.token_store.list_tokens())
        senders = {*self._identity.registry.list_names(), *token_senders} - blocked_senders
        self.connection.set_subscriptions([self._topics.get_uplink_topic(sender) for sender in senders])


def check_broker_connection(identity: ProjectIdentity, broker: BrokerConnectionConfig) -> None:
    """Raise `CoveyError` unless the broker accepts a connection from the coordinator."""
    connection = CoordinatorTransport(identity, broker).connection
    deadline = time.monotonic() + _CONNECT_TIMEOUT_PER_URL_S * len(broker.split_by_url())
    try:
        while not connection.is_connected:
            for event in connection.poll(1.0):
                if isinstance(event, Disconnected) and time.monotonic() >= deadline:
                    raise CoveyError(
                        f"Cannot reach the broker at {connection.url} ({event.reason}).",
                        hint="Check [broker] url, and that the broker is running as `covey broker-config` describes; "
                        "or remove that setting and Covey will start one.",
                    )
    finally:
        connection.close()
