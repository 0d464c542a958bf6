"""Tests `MqttConnection` against real brokers."""

import contextlib
import socket
import subprocess
import threading
import time

import pytest

from coordinator.broker import find_free_port
from coordinator.broker.mosquitto import find_mosquitto
from coordinator.config.fleet_settings import DeviceConditions
from covey.fleet.relay import LinkRelayPool
from fleet_protocol import frames
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.events import Connected, Disconnected
from fleet_protocol.keys import generate_private_key, load_signing_key
from fleet_protocol.mqtt_connection import MqttConnection, MqttMessage
from fleet_protocol.transfer import CHUNK_BYTES, Blob, BlobDownload
from tests.support.processes import BROKER_PROGRAMS, needs_mosquitto, start_broker, wait_for_event


def open_connection(port, name, topic, will=None):
    connection = MqttConnection(BrokerConnectionConfig(url=f"mqtt://127.0.0.1:{port}"), name, [topic], will)
    wait_for_event(connection, lambda event: event == Connected())
    return connection


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
def test_connection_recovers_after_broker_restart(program, tmp_path, children):
    broker, endpoint = start_broker(program, tmp_path, children)
    port = endpoint.port
    connection = open_connection(port, "echo", "here")
    broker._process.kill()
    broker._process.wait()
    wait_for_event(connection, lambda event: isinstance(event, Disconnected))
    connection.publish("here", b"lost, and not queued")
    broker.supervise_process()
    wait_for_event(connection, lambda event: event == Connected())
    connection.publish("here", b"x" * 70_000)
    assert wait_for_event(connection, lambda event: isinstance(event, MqttMessage)) == MqttMessage(
        "here", b"x" * 70_000
    )
    connection.close()


@pytest.mark.parametrize("program", BROKER_PROGRAMS)
@pytest.mark.parametrize("is_clean_close", [True, False])
def test_will_is_delivered_after_clean_or_abrupt_close(program, is_clean_close, tmp_path, children):
    port = start_broker(program, tmp_path, children)[1].port
    will = MqttMessage("news", b"goodbye")
    listener = open_connection(port, "listener", "news")
    departing_client = open_connection(port, "leaver", "other", will)
    if not is_clean_close:
        departing_client._client.socket().shutdown(socket.SHUT_RDWR)
    departing_client.close()
    assert wait_for_event(listener, lambda event: isinstance(event, MqttMessage)) == will
    listener.close()


@needs_mosquitto
def test_unauthorized_publish_is_reported(tmp_path, children):
    port = find_free_port()
    (tmp_path / "acl").write_text("topic read here\n")
    (tmp_path / "conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nuser root\nacl_file acl\n")
    children.start_process([find_mosquitto(), "-c", "conf"], tmp_path / "log", subprocess.DEVNULL)
    connection = open_connection(port, "pi", "here")
    connection.publish("here", b"hello")
    assert "Not authorized" in wait_for_event(connection, lambda event: isinstance(event, Disconnected)).reason
    connection.close()


@needs_mosquitto
def test_connection_retries_after_disconnect_during_subscription(tmp_path, children):
    port = find_free_port()
    with socket.create_server(("127.0.0.1", port)) as unstable_server:
        connection = MqttConnection(BrokerConnectionConfig(url=f"mqtt://127.0.0.1:{port}"), "pi", ["here"])

        def disconnect_on_subscribe():
            while len(subscriptions) < 3:
                with unstable_server.accept()[0] as stream, contextlib.suppress(OSError):
                    is_mqtt_5 = b"MQTT\x05" in stream.recv(1000)
                    stream.sendall(b"\x20\x03\0\0\0" if is_mqtt_5 else b"\x20\x02\0\0")
                    subscriptions.extend(filter(None, [stream.recv(1000)]))

        subscriptions = []
        threading.Thread(target=disconnect_on_subscribe, daemon=True).start()
        assert isinstance(
            wait_for_event(connection, lambda event: len(subscriptions) == 3 or event == Connected()), Disconnected
        )
    start_broker("mosquitto", tmp_path, children, port=port)
    wait_for_event(connection, lambda event: event == Connected())
    connection.publish("here", b"hello")
    assert wait_for_event(connection, lambda event: isinstance(event, MqttMessage)).payload == b"hello"
    connection.close()


@needs_mosquitto
def test_network_failure_does_not_reduce_chunk_size(tmp_path, children):
    port = start_broker("mosquitto", tmp_path, children)[1].port
    with LinkRelayPool() as relays:
        connection = open_connection(
            relays.add_relay("pi", DeviceConditions(latency_ms=20), ("127.0.0.1", port)), "pi", "here"
        )
        for _ in range(2):
            connection.publish("here", bytes(CHUNK_BYTES))
            wait_for_event(connection, lambda event: isinstance(event, MqttMessage))
            connection.publish("here", b"sent after the probe's acknowledgement")
            wait_for_event(connection, lambda event: isinstance(event, MqttMessage))
            for payload_bytes in (0, CHUNK_BYTES):
                relays.set_link_down("pi", True)
                connection.publish("here", bytes(payload_bytes))
                wait_for_event(connection, lambda event: isinstance(event, Disconnected))
                relays.set_link_down("pi", False)
                wait_for_event(connection, lambda event: event == Connected())
        assert connection.chunk_bytes == CHUNK_BYTES
        connection.close()


@needs_mosquitto
@pytest.mark.full
@pytest.mark.parametrize("direction", ["up", "down"])
def test_slow_transfer_does_not_trigger_keepalive_timeout(direction, tmp_path, children, monkeypatch):
    """The link is equivalent to 256 kbit/s, with time scaled by a factor of 30."""
    monkeypatch.setattr("fleet_protocol.mqtt_connection.KEEPALIVE_S", 2)
    port = start_broker("mosquitto", tmp_path, children)[1].port
    blob = Blob.from_bytes(bytes(20_000_000))
    key = load_signing_key(generate_private_key())
    received_blob = None
    with LinkRelayPool() as relays:
        slow = open_connection(
            relays.add_relay("pi", DeviceConditions(rate_mbit=30 * 0.256), ("127.0.0.1", port)), "slow", "down"
        )
        fast = open_connection(port, "quick", "up")
        download = BlobDownload(blob.ref, time.monotonic(), is_first_window_pushed=False)
        while not received_blob:
            if request := download.build_next_request(time.monotonic()):
                sender = slow if direction == "up" else fast
                for chunk in blob.get_chunks(request.byte_ranges):
                    for payload in frames.encode_packets(chunk, direction, key):
                        sender.publish(direction, payload)
            for event in slow.poll(0.002) + fast.poll(0.002):
                assert isinstance(event, MqttMessage)
                received_blob = download.receive_chunk(
                    frames.decode_frame(event.payload, direction, key.public_key()), time.monotonic()
                )
        slow.close()
        fast.close()


def test_handshake_with_silent_server_times_out():
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        connection = MqttConnection(
            BrokerConnectionConfig(url=f"mqtt://127.0.0.1:{silent_server.getsockname()[1]}"), "pi", ["here"]
        )
        assert "MQTT handshake" in wait_for_event(connection, lambda event: isinstance(event, Disconnected)).reason
        connection.close()
