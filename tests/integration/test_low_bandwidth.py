"""Tests the transfer of a 5 MB model over slow links with outages, and through brokers that limit packet size."""

import math
import socket
import socketserver
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from fleet_protocol.events import Disconnected
from fleet_protocol.frames import compute_packet_sizes
from fleet_protocol.messages import Job
from fleet_protocol.transfer import CHUNK_BYTES, Chunk
from scripts.benchmarks.harness import COORDINATOR, ENDLESS, EXACT, FleetHarness, use_perceptron
from scripts.benchmarks.recovery import slow_link
from tests.support.memory_fleet import MemoryFleet
from tests.support.processes import needs_mosquitto
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_samples_with_optimum

MODEL_BYTES = 5_000_000
LINK_BYTES_PER_S = 256_000 / 8
LINK_LATENCY_S = 0.05
DIRECTIONS = ("down", "up")
NO_COMPRESSION = {"upload": "exact", "download": "exact"}
FULL_COMPRESSION = {"upload": "quantised", "download": "patch"}
LARGE_RUN_SETTINGS = ENDLESS | EXACT | {"training.steps": 1, "training.learning_rate": 1e-4}
BROKER_LIMITS = [
    pytest.param("max_packet_size", True, id="advertises"),
    pytest.param("max_packet_size", False, id="disconnects"),
    pytest.param("message_size_limit", True, id="rejects"),
    pytest.param("message_size_limit", False, id="drops silently"),
]


class SlowLinkFleet(MemoryFleet):
    """Gives the device named `slow` an ordered link of 256 kbit/s. An outage loses all packets in flight."""

    def __init__(
        self, compression, *, weight_count=MODEL_BYTES // 4, max_chunk_bytes=CHUNK_BYTES, max_queue_length=math.inf
    ):
        self.delivered_bytes = Counter()
        """The chunk bytes delivered in each direction before the first update was acknowledged."""
        self.dropped_packet_count = 0
        self._max_chunk_bytes = max_chunk_bytes
        self._max_queue_length = max_queue_length
        self._outage_count = 0
        self._link_free_at = defaultdict(float)
        self._queued_until = defaultdict(list)
        method = {"name": "fedbuff", "buffer_size": 1}
        settings = {"method": method, "training": {"steps": 1}, "compression": compression}
        super().__init__(settings, weight_count=weight_count)

    def simulate_outage(self, duration_s, *, send_last_will=True):
        self.deliver_to_agent("slow", Disconnected("outage"))
        self.disconnect_device("slow", send_last_will=send_last_will)
        self._outage_count += 1
        self._link_free_at.clear()
        self.run(duration_s).reconnect_device("slow")

    def stall_receiver(self, direction, duration_s):
        self._link_free_at[direction] = max(self._link_free_at[direction], self.now) + duration_s

    @property
    def is_first_update_acknowledged(self):
        return ("slow", 1) in self.update_acks

    def _transmit_frame(self, name, frame, deliver):
        if name != "slow":
            super()._transmit_frame(name, frame, deliver)
            return
        direction = "down" if deliver == self.deliver_to_agent else "up"
        outage_count_at_send = self._outage_count

        def deliver_packet(packet):
            if self._outage_count != outage_count_at_send:
                return
            if isinstance(packet, Chunk) and not self.is_first_update_acknowledged:
                self.delivered_bytes[direction] += len(packet.data)
            deliver(name, packet)

        for packet in frame.split_by_size() if isinstance(frame, Chunk) else [frame]:
            queue = self._queued_until[direction]
            queue[:] = [sent_at for sent_at in queue if sent_at > self.now]
            is_too_large = isinstance(packet, Chunk) and len(packet.data) > self._max_chunk_bytes
            if is_too_large or len(queue) >= self._max_queue_length:
                self.dropped_packet_count += 1
            elif name not in self.disconnected_devices:
                transmission_s = sum(compute_packet_sizes(packet)) / LINK_BYTES_PER_S
                sent_at = max(self._link_free_at[direction], self.now) + transmission_s
                self._link_free_at[direction] = sent_at
                queue.append(sent_at)
                self._schedule_after(sent_at - self.now + LINK_LATENCY_S, partial(deliver_packet, packet))


@pytest.fixture
def incompressible_gradients(monkeypatch):
    def compute_gradient(self, x, y, rng):
        self.gradient[:] = rng.random(self.gradient.size, "float32") - 0.5
        return 1.0

    monkeypatch.setattr(QuadraticTrainer, "compute_gradient", compute_gradient)


def run_with_outage_every_30_s(compression, *, send_last_will=True):
    """Return the fleet once the slow device's first update has been accepted."""
    fleet = SlowLinkFleet(compression)
    fleet.add_device("fast", make_samples_with_optimum(1.0), job_duration_s=8)
    fleet.run(duration_s=10).add_device("slow", make_samples_with_optimum(1.0))
    while not fleet.run(duration_s=28).is_first_update_acknowledged:
        assert fleet.now < 480
        fleet.simulate_outage(2, send_last_will=send_last_will)
    assert fleet.update_acks["slow", 1] is None
    return fleet


@pytest.mark.parametrize("send_last_will", [True, False])
def test_large_model_is_transferred_once_despite_outages(send_last_will, incompressible_gradients):
    fleet = run_with_outage_every_30_s(NO_COMPRESSION, send_last_will=send_last_will)
    assert fleet.core.fleet.devices["slow"].staleness > 2 * 16
    # Only the few blocks that probe a stalled transfer arrive twice.
    for direction in DIRECTIONS:
        assert MODEL_BYTES < fleet.delivered_bytes[direction] < 1.005 * MODEL_BYTES


def test_compressed_large_model_is_transferred_within_150_s_despite_outages(incompressible_gradients):
    assert run_with_outage_every_30_s(FULL_COMPRESSION).now < 150


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("completed_fraction", [0.1, 0.5, 0.9])
def test_interrupted_transfer_resends_only_missing_chunks(direction, completed_fraction):
    model_bytes = 2_000_000
    fleet = SlowLinkFleet(NO_COMPRESSION, weight_count=model_bytes // 4)
    fleet.add_device("slow", make_samples_with_optimum(1.0))
    while fleet.delivered_bytes[direction] < completed_fraction * model_bytes:
        fleet.process_next_event()
    fleet.simulate_outage(20)
    while not fleet.is_first_update_acknowledged:
        assert fleet.process_next_event(deadline=300)
    assert fleet.update_acks["slow", 1] is None
    assert model_bytes < fleet.delivered_bytes[direction] < model_bytes + FAKE_GRAPH.ref.size_bytes + 4096


def test_silently_dropped_large_packets_delay_round_trip_by_at_most_40_s():
    model_bytes = 1_000_000
    fleet = SlowLinkFleet(NO_COMPRESSION, weight_count=model_bytes // 4, max_chunk_bytes=16_000)
    fleet.add_device("slow", make_samples_with_optimum(1.0))
    round_trip_s = 2 * model_bytes / LINK_BYTES_PER_S
    assert fleet.run(duration_s=round_trip_s + 40).update_acks["slow", 1] is None


def test_stalled_receiver_recovers_chunks_dropped_from_full_queue():
    fleet = SlowLinkFleet(NO_COMPRESSION, weight_count=500_000, max_queue_length=10)
    fleet.add_device("slow", make_samples_with_optimum(1.0))
    while not fleet.run(duration_s=50).is_first_update_acknowledged:
        assert fleet.now < 1000
        for direction in DIRECTIONS:
            fleet.stall_receiver(direction, duration_s=15)
    assert fleet.update_acks["slow", 1] is None
    assert fleet.dropped_packet_count > 10


def test_offline_devices_receive_only_latest_version_after_reconnecting():
    method = {"name": "fedbuff", "buffer_size": 1, "concurrency": 101}
    fleet = MemoryFleet({"method": method, "compression": FULL_COMPRESSION})
    offline_names = [f"pi-{index}" for index in range(100)]
    for name in offline_names:
        fleet.add_device(name, make_samples_with_optimum(1.0), job_duration_s=1)
        fleet.run(duration_s=0).disconnect_device(name)
    fleet.add_device("online", make_samples_with_optimum(1.0), job_duration_s=0.1)
    fleet.run(duration_s=1).sent_messages.clear()
    assert fleet.run(duration_s=21).core.state.version > 200
    assert {name for name, _ in fleet.sent_messages} == {"online"}

    fleet.sent_messages.clear()
    for name in offline_names:
        fleet.reconnect_device(name)
    latest_version = fleet.core.state.version
    fleet.run(duration_s=0)
    sent_jobs = [(name, message.version) for name, message in fleet.sent_messages if isinstance(message, Job)]
    assert sorted(sent_jobs) == [(name, latest_version) for name in sorted(offline_names)]


@contextmanager
def serve_mqtt_3_proxy(broker_port):
    """Yield the port of a proxy that closes MQTT 5 connections, so that the broker cannot advertise its limit."""

    def forward_bytes(source, destination):
        with suppress(OSError):
            while data := source.recv(65_536):
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    class Mqtt3ProxyHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", broker_port)) as broker_socket:
                if b"MQTT\x05" not in self.request.recv(16, socket.MSG_PEEK):
                    threading.Thread(target=forward_bytes, args=(broker_socket, self.request), daemon=True).start()
                    forward_bytes(self.request, broker_socket)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Mqtt3ProxyHandler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def large_model_template(create_paused_project):
    return create_paused_project(LARGE_RUN_SETTINGS, partial(use_perceptron, width=slow_link.FIVE_MB_WIDTH))


def assert_model_crosses_limited_broker(harness, model_bytes, limit_option, is_mqtt_5):
    broker_port = harness.start_broker(f"{limit_option} 16000")
    with serve_mqtt_3_proxy(broker_port) as proxy_port:
        port = broker_port if is_mqtt_5 else proxy_port
        harness.start_coordinator(LARGE_RUN_SETTINGS, port=port)
        harness.start_agent("pi", port=port)
        summary = harness.wait_for_updates(1)
        is_limit_advertised = limit_option == "max_packet_size" and is_mqtt_5
        if is_limit_advertised:
            assert "keep trying" not in harness.read_log(COORDINATOR) + harness.read_log("pi")
    assert summary.refused == 0
    assert min(summary.bytes_down, summary.bytes_up) > model_bytes


@needs_mosquitto
@pytest.mark.parametrize(("limit_option", "is_mqtt_5"), BROKER_LIMITS[:2])
def test_19_kb_model_crosses_broker_with_16_kb_limit(harness, limit_option, is_mqtt_5):
    assert_model_crosses_limited_broker(harness, 19_000, limit_option, is_mqtt_5)


@needs_mosquitto
@pytest.mark.full
@pytest.mark.parametrize(("limit_option", "is_mqtt_5"), BROKER_LIMITS)
def test_large_model_crosses_broker_with_16_kb_limit(large_model_template, create_harness, limit_option, is_mqtt_5):
    assert_model_crosses_limited_broker(create_harness(large_model_template), MODEL_BYTES, limit_option, is_mqtt_5)


@needs_mosquitto
@pytest.mark.full
@pytest.mark.timeout(1000)
def test_large_model_crosses_real_slow_link_with_outage_every_30_s(digits, tmp_path, children):
    result = slow_link.run_round_trip(FleetHarness(digits, tmp_path, children))
    assert result.outage_count >= 10
    assert result.staleness > 2 * 16
    for transferred_bytes in (result.bytes_down, result.bytes_up):
        assert MODEL_BYTES < transferred_bytes < 1.2 * MODEL_BYTES
