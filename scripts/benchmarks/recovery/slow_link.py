"""Transfers an uncompressed 5 MB model in both directions over a 256 kbit/s link with an outage every 30 s."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import covey
from coordinator.broker.endpoint import LOOPBACK_ADDRESS
from coordinator.config.fleet_settings import DeviceConditions
from coordinator.subprocesses import ProcessGroup
from covey.fleet.relay import LinkRelayPool
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.harness import ENDLESS, EXACT, FleetHarness, use_perceptron
from scripts.benchmarks.results import Measurement

FIVE_MB_WIDTH = 16_667
_OUTAGE_INTERVAL_S = 30
_OUTAGE_DURATION_S = 2
_MAX_OUTAGE_COUNT = 30


@dataclass(frozen=True)
class RoundTrip:
    duration_s: float
    outage_count: int
    bytes_down: int
    bytes_up: int
    staleness: int


def measure_slow_link(context: SuiteContext) -> Iterator[Measurement]:
    with ProcessGroup() as process_group:
        trip = run_round_trip(FleetHarness(context.create_project("digits"), context.work_directory, process_group))
    values = {
        "Seconds": trip.duration_s,
        "Outages": trip.outage_count,
        "MB down": trip.bytes_down / 1e6,
        "MB up": trip.bytes_up / 1e6,
        "Versions published meanwhile": trip.staleness,
    }
    yield Measurement("First update", values)


def run_round_trip(harness: FleetHarness) -> RoundTrip:
    """Run until the slow device's first update is counted. A device on a fast link keeps the versions advancing."""
    use_perceptron(harness.project, FIVE_MB_WIDTH)
    broker_address = (LOOPBACK_ADDRESS, harness.start_broker())
    harness.start_coordinator({**ENDLESS, **EXACT, "training.steps": 1, "training.learning_rate": 1e-4})
    harness.start_agent("quick", "--step-seconds", 1.5)
    harness.wait_for_updates(1)
    with LinkRelayPool() as relays:
        relay_port = relays.add_relay("slow", DeviceConditions(rate_mbit=0.256, latency_ms=50), broker_address)
        harness.start_agent("slow", port=relay_port)
        started_at = time.monotonic()
        for outage_count in range(_MAX_OUTAGE_COUNT):
            while time.monotonic() < started_at + (outage_count + 1) * _OUTAGE_INTERVAL_S:
                time.sleep(1)
                harness.check_running()
                device = covey.status(harness.project).devices[-1]
                if device.name == "slow" and device.updates:
                    traffic = relays.get_transferred_bytes("slow")
                    duration_s = time.monotonic() - started_at
                    return RoundTrip(duration_s, outage_count, traffic["down"], traffic["up"], device.staleness or 0)
            relays.set_link_down("slow", True)
            time.sleep(_OUTAGE_DURATION_S)
            relays.set_link_down("slow", False)
    raise TimeoutError(f"The slow device had delivered no update after {_MAX_OUTAGE_COUNT} outages.")
