"""Tests `[fleet]` conditions on real processes. Times have only lower bounds, which a busy machine cannot break."""

import socket
import threading
import time

import pytest

import covey
from coordinator.config.fleet_settings import DeviceConditions
from covey.fleet.relay import LinkRelayPool


@pytest.fixture
def echo_server():
    """Yield a relay pool and the address of a TCP echo server."""

    def serve_connections():
        while True:
            try:
                connection, _ = server.accept()
                with connection:
                    while data := connection.recv(65_536):
                        connection.sendall(data)
            except ConnectionError:
                continue
            except OSError:
                return

    with socket.create_server(("127.0.0.1", 0)) as server, LinkRelayPool() as relay_pool:
        threading.Thread(target=serve_connections, daemon=True).start()
        yield relay_pool, server.getsockname()


def measure_round_trip_s(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        started_at = time.monotonic()
        connection.sendall(data)
        assert connection.makefile("rb").read(len(data)) == data
        return time.monotonic() - started_at


def test_relay_adds_latency_in_both_directions(echo_server):
    relay_pool, address = echo_server
    port = relay_pool.add_relay("pi", DeviceConditions(latency_ms=150), address)
    assert measure_round_trip_s(port, b"ping") >= 2 * 0.15


def test_relay_limits_rate(echo_server):
    relay_pool, address = echo_server
    port = relay_pool.add_relay("pi", DeviceConditions(rate_mbit=0.8), address)
    assert measure_round_trip_s(port, bytes(range(250)) * 200) >= 0.5  # 50 kB at 100 kB/s


def test_relay_closes_connections_while_link_is_down(echo_server):
    relay_pool, address = echo_server
    port = relay_pool.add_relay("pi", DeviceConditions(), address)
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(b"a")
        assert connection.recv(1) == b"a"
        relay_pool.set_link_down("pi", True)
        assert connection.recv(1) == b""
    with pytest.raises((AssertionError, ConnectionError)):
        measure_round_trip_s(port, b"b")
    relay_pool.set_link_down("pi", False)
    measure_round_trip_s(port, b"c")


def test_emulation_applies_device_conditions(digits):
    groups = [
        {"name": "slow", "slowdown": 10},
        {"name": "narrowband", "rate_mbit": 0.32},
        {"name": "offline", "offline": [[1, 3]]},
        {"name": "crashing", "crashes_at": [1]},
        {"name": "late", "joins_at": 2},
        {"name": "leaving", "leaves_at": 2},
    ]
    settings = {
        "method.name": "fedbuff",
        "fleet.group": groups,
        "fleet.step_seconds": 0.004,
        "stop.accuracy": None,
        "stop.seconds": 9,
    }
    summaries = []
    summary = covey.emulate(digits, overrides=settings, watch=summaries.append)

    def list_presence_changes(group):
        """Return the time and the new value of each change in whether the device is present."""
        states = [
            (snapshot.seconds, device.state not in ("absent", "departed"))
            for snapshot in summaries
            for device in snapshot.devices
            if snapshot.running and device.name.startswith(group)
        ]
        return [
            current
            for previous, current in zip([(0, False), *states], states, strict=False)
            if current[1] != previous[1]
        ]

    for group in ("offline", "crashing"):
        _, (disconnected_at, _), (reconnected_at, _) = list_presence_changes(group)
        assert disconnected_at >= 1 and reconnected_at >= 3
    assert list_presence_changes("late")[0][0] >= 2
    assert [present for _, present in list_presence_changes("leaving")] == [True, False]
    updates = {device.name.partition("-")[0]: device.updates for device in summary.devices}
    assert 0 < updates["slow"] <= 9 / 1.2 and 0 < updates["narrowband"] <= 9 / 1.1
    assert min(updates.values()) > 0
