"""An MQTT connection that reconnects automatically and is polled from its owner's thread.

No message is retained, and nearly all use QoS 0: the protocol has its own acknowledgements, so the broker stores
nothing for an offline device. There is no network thread that could fail unnoticed, and a busy owner applies TCP
backpressure instead of growing a queue.
"""

import contextlib
import os
import random
import select
import socket
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from fleet_protocol.backoff import ReconnectBackoff
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.packet_limit import PacketSizeProber
from fleet_protocol.publish_backlog import PublishBacklog

KEEPALIVE_S = 60
MAX_PACKET_BYTES = 72 * 1024
"""The size of a chunk, plus a margin for its header and topic."""
_INITIAL_HANDSHAKE_TIMEOUT_S = 3.0
_MAX_HANDSHAKE_TIMEOUT_S = 30.0
_MAX_READS_PER_POLL = 256
_TOPICS_PER_PACKET = 8
_NOT_AUTHORIZED_CODE = 0x87
_MQTT_HEADER_BYTES = 6


@dataclass(frozen=True)
class MqttMessage:
    topic: str
    payload: bytes


ConnectionEvent = Connected | Disconnected | MqttMessage


def compute_mqtt_packet_bytes(topic: str, payload_bytes: int) -> int:
    return _MQTT_HEADER_BYTES + len(topic) + payload_bytes


class MqttConnection:
    def __init__(
        self,
        broker: BrokerConnectionConfig,
        client_id: str,
        subscriptions: Sequence[str],
        will: MqttMessage | None = None,
    ) -> None:
        self.is_connected = False
        self._client_id = client_id
        self._subscriptions = subscriptions
        self._will = will
        self._client: mqtt.Client | None = None
        self._active_topics: set[str] = set()
        self.url = broker.url
        """The URL of the latest connection attempt."""
        self.set_broker(broker)
        self._urls_without_v5: set[str] = set()
        self._responsive_urls: set[str] = set()
        self._events: list[ConnectionEvent] = []
        self._failure_reason: str | None = None
        self._is_unauthorized = False
        self._backoff = ReconnectBackoff(random.Random())
        self._handshake_timeout_s = _INITIAL_HANDSHAKE_TIMEOUT_S
        self._deadline = 0.0
        """The retry time while disconnected, the handshake deadline while connecting, or else the connect time."""
        self._backlog = PublishBacklog()
        self._prober = PacketSizeProber()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)

    @property
    def chunk_bytes(self) -> int:
        """The largest chunk size that the broker is estimated to accept."""
        return self._prober.chunk_bytes

    def set_broker(self, broker: BrokerConnectionConfig) -> None:
        """Use `broker` from the next connection on. The current URL is still tried first if `broker` lists it."""
        configs = broker.split_by_url()
        self._tls_context = broker.create_tls_context() if any(config.uses_tls for config in configs) else None
        self._broker_configs = deque(sorted(configs, key=lambda config: config.url != self.url))

    def interrupt_poll(self) -> None:
        """Make `poll` return immediately. This is safe from any thread and from a signal handler."""
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def poll(self, timeout_s: float) -> list[ConnectionEvent]:
        """Wait up to `timeout_s` for network activity, and return the resulting events."""
        if self._client is None and time.monotonic() >= self._deadline:
            self._connect()
        if self._failure_reason is None:
            max_wait_s = KEEPALIVE_S / 4 if self.is_connected else self._deadline - time.monotonic()
            self._run_network_io(max(0.0, min(timeout_s, max_wait_s)))
        if self._client is not None and not self.is_connected and time.monotonic() >= self._deadline:
            self._increase_handshake_timeout()
            self._record_ambiguous_failure("the server did not complete the MQTT handshake")
        if self._failure_reason is not None:
            self._close_client(self._failure_reason)
        events = self._events
        self._events = []
        return events

    def publish(self, topic: str, payload: bytes) -> None:
        """Publish without a delivery guarantee.

        The message is dropped while disconnected or while the backlog is full.
        """
        if self._client is None or not self.is_connected or self._backlog.is_full(topic):
            return
        is_probe = self._prober.should_probe(len(payload))
        # For any other message, paho would build the callback's arguments only for them to be ignored.
        self._client.on_publish = self._on_publish if is_probe or self._prober.pending_probe_sizes else None
        message_info = self._client.publish(topic, payload, qos=int(is_probe))
        if is_probe:
            self._prober.pending_probe_sizes[message_info.mid] = len(payload)
        elif message_info.rc == mqtt.MQTT_ERR_SUCCESS:
            self._backlog.add_message(message_info, topic, len(payload))

    def set_subscriptions(self, topics: Collection[str]) -> None:
        """Replace the subscriptions with `topics` until this connection ends."""
        if self._client is None or not self.is_connected:
            return
        added_topics = sorted(set(topics) - self._active_topics)
        removed_topics = sorted(self._active_topics - set(topics))
        self._active_topics = set(topics)
        for start in range(0, len(added_topics), _TOPICS_PER_PACKET):
            self._client.subscribe([(topic, 0) for topic in added_topics[start : start + _TOPICS_PER_PACKET]])
        for start in range(0, len(removed_topics), _TOPICS_PER_PACKET):
            self._client.unsubscribe(removed_topics[start : start + _TOPICS_PER_PACKET])

    def close(self) -> None:
        """Flush the queue and the will message for up to one second, and disconnect."""
        if self._client is not None and self.is_connected:
            if self._will is not None:
                self.publish(self._will.topic, self._will.payload)
            self._client.disconnect()
            deadline = time.monotonic() + 1
            while self._client.socket() is not None and time.monotonic() < deadline:
                self._run_network_io(0.05)
        self._close_client("closed")
        self._wake_reader.close()
        self._wake_writer.close()

    def _connect(self) -> None:
        # A new client inherits no queue, session or partially read packet from the previous connection.
        broker = self._broker_configs[0]
        self.url = broker.url
        path = broker.websocket_path
        client = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            protocol=mqtt.MQTTv311 if self.url in self._urls_without_v5 else mqtt.MQTTv5,
            transport="websockets" if path else "tcp",
            reconnect_on_failure=False,
        )
        client.ws_set_options(path or "/")
        client.username_pw_set(broker.username, broker.password)
        client.connect_timeout = self._handshake_timeout_s
        client.on_socket_open = _disable_nagle
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        if self._will is not None:
            client.will_set(self._will.topic, self._will.payload)
        if broker.uses_tls:
            client.tls_set_context(self._tls_context)
        try:
            client.connect(broker.host, broker.port, KEEPALIVE_S, properties=_build_connect_properties(client))
        except (OSError, UnicodeError) as error:
            if isinstance(error, TimeoutError):
                self._increase_handshake_timeout()
            self._record_failure(getattr(error, "strerror", None) or str(error))
        else:
            # amqtt misparses an MQTT 5 CONNECT and stalls. It listens only on loopback, so a short timeout is safe.
            may_stall = self.url not in self._urls_without_v5 | self._responsive_urls and not broker.uses_tls
            self._client = client
            self._deadline = time.monotonic() + (0.3 if may_stall else self._handshake_timeout_s)

    def _run_network_io(self, timeout_s: float) -> None:
        client = self._client
        stream = client.socket() if client else None
        poller = select.poll()
        poller.register(self._wake_reader, select.POLLIN)
        if client and stream:
            poller.register(stream, select.POLLIN | (select.POLLOUT if client.want_write() else 0))
        ready = dict(poller.poll(0 if _has_buffered_data(stream) else timeout_s * 1000))
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)
        if client is None:
            return
        for _ in range(_MAX_READS_PER_POLL):
            event_count = len(self._events)
            client.loop_read()
            if len(self._events) == event_count:
                break
        client.loop_write()
        client.loop_misc()

    def _on_connect(self, client: mqtt.Client, _data: Any, _flags: Any, code: ReasonCode, properties: Any) -> None:
        if not code.is_failure:
            self._prober.limit_chunk_size(getattr(properties, "MaximumPacketSize", MAX_PACKET_BYTES))
            client.subscribe([(topic, 0) for topic in self._subscriptions])
            self._active_topics = set(self._subscriptions)
        elif code != "Unsupported protocol version":
            self._record_failure(f"the broker refused the connection: {code}", code)

    def _on_subscribe(self, _client: Any, _data: Any, _id: int, codes: list[ReasonCode], _properties: Any) -> None:
        if failure_codes := [code for code in codes if code.is_failure]:
            self._record_failure(f"the broker refused a subscription: {failure_codes[0]}", failure_codes[0])
        elif not self.is_connected:
            self.is_connected = True
            self._deadline = time.monotonic()
            self._responsive_urls.add(self.url)
            self._events.append(Connected())

    def _on_publish(self, _client: Any, _data: Any, mid: int, code: ReasonCode, _properties: Any) -> None:
        if code.is_failure:
            self._record_failure(f"the broker refused a message: {code}", code)
        else:
            self._prober.record_ack(mid)

    def _on_message(self, _client: Any, _data: Any, message: mqtt.MQTTMessage) -> None:
        # An oversized payload is truncated, which leaves enough bytes for it to be rejected and attributed to its
        # sender.
        self._events.append(MqttMessage(message.topic, bytes(message.payload)[:MAX_PACKET_BYTES]))

    def _on_disconnect(self, client: mqtt.Client, _data: Any, flags: Any, code: ReasonCode, _properties: Any) -> None:
        is_server_initiated = flags.is_disconnect_packet_from_server
        if self._tls_context and self._tls_context.last_alert:
            self._record_failure(f"the broker refused this side's certificate: {self._tls_context.last_alert}")
        self._record_ambiguous_failure(
            f"the broker closed the connection: {code}" if is_server_initiated else "the broker disconnected", code
        )

    def _record_ambiguous_failure(self, reason: str, code: ReasonCode | None = None) -> None:
        if not self.is_connected and self._failure_reason is None:
            # A broker without MQTT 5 may just disconnect, so a failed handshake switches the protocol version.
            self._urls_without_v5 ^= {self.url}
        self._record_failure(reason, code)

    def _increase_handshake_timeout(self) -> None:
        """Increase the timeout so that a slow link can connect. It starts short, to report a wrong address quickly."""
        self._handshake_timeout_s = min(_MAX_HANDSHAKE_TIMEOUT_S, 1.4 * self._handshake_timeout_s)

    def _record_failure(self, reason: str, code: ReasonCode | None = None) -> None:
        if self._failure_reason is None:
            self._failure_reason = reason
            self._is_unauthorized = code is not None and code.value == _NOT_AUTHORIZED_CODE

    def _close_client(self, reason: str) -> None:
        if self._client is not None and (stream := self._client.socket()) is not None:
            stream.close()
        if self._prober.handle_disconnect():
            reason += "; if its packet size limit is under 2 KiB, raise it"
        if not self.is_connected:
            self._broker_configs.rotate(-1)
        now = time.monotonic()
        self._deadline = now + self._backoff.compute_next_delay_s(
            connected_duration_s=now - self._deadline if self.is_connected else 0
        )
        self._client = None
        self.is_connected = False
        self._failure_reason = None
        self._backlog = PublishBacklog()
        self._events.append(Disconnected(reason, self._is_unauthorized))
        self._is_unauthorized = False


def _build_connect_properties(client: mqtt.Client) -> Properties | None:
    """Return CONNECT properties that make the broker drop oversized packets, which paho would read in full."""
    if client.protocol != mqtt.MQTTv5:
        return None
    properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
    properties.MaximumPacketSize = MAX_PACKET_BYTES
    return properties


def _disable_nagle(_client: mqtt.Client, _data: Any, stream: Any) -> None:
    # paho's WebSocket wrapper has a file descriptor but no `setsockopt`.
    with socket.socket(fileno=os.dup(stream.fileno())) as raw_socket:
        raw_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _has_buffered_data(stream: Any) -> bool:
    return hasattr(stream, "pending") and stream.pending() > 0
