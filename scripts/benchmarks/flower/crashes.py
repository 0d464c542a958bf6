"""Measures the recovery from SIGKILL of one of eight training devices, and then of the server."""

import time
from collections.abc import Iterator

from scripts.benchmarks.flower.fleet import FrameworkFleet
from scripts.benchmarks.flower.metrics import Metric
from scripts.benchmarks.flower.testbed import Testbed
from scripts.benchmarks.harness import COORDINATOR
from scripts.benchmarks.results import Measurement

_MIN_OBSERVATION_DURATION_S = 3.0
_ACK_DELIVERY_DELAY_S = 0.3
_RECOVERY_TIMEOUT_S = 300


def measure_crashes(testbed: Testbed) -> Iterator[Measurement]:
    for workload in testbed.generate_workloads():
        yield from testbed.measure_each_framework(workload, _kill_device_and_server)


def _kill_device_and_server(fleet: FrameworkFleet) -> dict[Metric, float]:
    fleet.start()
    fleet.wait_for_new_versions(1)
    return _kill_device(fleet) | _kill_server(fleet)


def _kill_device(fleet: FrameworkFleet) -> dict[Metric, float]:
    name = fleet.workload.largest_device
    healthy_gap_s = _observe_max_version_gap_s(fleet)
    _wait_for_next_job(fleet, name)
    fleet.kill(name)
    stall_s = max(0.0, _observe_max_version_gap_s(fleet) - healthy_gap_s)
    restarted_at = time.monotonic()
    fleet.restart(name)
    _wait_for_next_job(fleet, name)
    return {
        Metric("Longest wait for a version, no failure, s"): healthy_gap_s,
        Metric("Device killed mid-job: longest wait beyond that, s", max_value=1): stall_s,
        Metric("Device killed mid-job: restart to training again, s", max_value=2): time.monotonic() - restarted_at,
    }


def _kill_server(fleet: FrameworkFleet) -> dict[Metric, float]:
    fleet.kill(COORDINATOR)
    time.sleep(_ACK_DELIVERY_DELAY_S)
    lost_update_count = max(0, fleet.count_acknowledged_updates() - fleet.count_stored_updates())
    initial_job_counts = fleet.count_jobs()
    exited_devices = set()
    restarted_at = time.monotonic()
    fleet.restart(COORDINATOR)
    # `wait_until` would treat a device that exits as an error, and here it is restarted.
    while True:
        for name in initial_job_counts:
            if fleet.processes[name].poll() is not None:
                exited_devices.add(name)
                fleet.restart(name)
        if all(count > initial_job_counts[name] for name, count in fleet.count_jobs().items()):
            break
        if time.monotonic() > restarted_at + _RECOVERY_TIMEOUT_S or fleet.processes[COORDINATOR].poll() is not None:
            raise RuntimeError(f"The fleet did not resume training after the restart. Logs: {fleet.work_directory}")
        time.sleep(0.05)
    return {
        Metric("Server killed: devices that exit", max_value=0): len(exited_devices),
        Metric("Server killed: acknowledged updates lost", max_value=0): lost_update_count,
        Metric("Server killed: restart to all training again, s"): time.monotonic() - restarted_at,
    }


def _wait_for_next_job(fleet: FrameworkFleet, name: str) -> None:
    initial_count = fleet.count_jobs()[name]
    fleet.wait_until(lambda: fleet.count_jobs()[name] > initial_count, interval_s=0.02)


def _observe_max_version_gap_s(fleet: FrameworkFleet) -> float:
    """Return the longest wait for a new version, over at least two versions and `_MIN_OBSERVATION_DURATION_S`."""
    started_at = last_version_at = time.monotonic()
    gaps_s = []
    while len(gaps_s) < 2 or last_version_at < started_at + _MIN_OBSERVATION_DURATION_S:
        fleet.wait_for_new_versions(1)
        gaps_s.append(time.monotonic() - last_version_at)
        last_version_at += gaps_s[-1]
    return max(gaps_s)
