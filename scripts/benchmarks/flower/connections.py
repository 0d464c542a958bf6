"""Measures Covey alone with many live agents: memory, CPU time per update, and recovery from a broker restart."""

import re
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import covey
from scripts.benchmarks.flower.counters import read_cpu_s
from scripts.benchmarks.flower.covey_fleet import CoveyFleet
from scripts.benchmarks.flower.metrics import Metric, create_measurements
from scripts.benchmarks.flower.testbed import Testbed, create_tmpfs_directory
from scripts.benchmarks.flower.workload import Workload
from scripts.benchmarks.harness import COORDINATOR
from scripts.benchmarks.results import COVEY, Measurement
from scripts.benchmarks.timing import read_rss_mib

_BASELINE_DEVICE_COUNT = 100
_MAX_BASELINE_DURATION_S = 45
_SHARD_COUNT = 100
_SAMPLES_PER_SHARD = 300
_POOL_COUNT = 4
_STEP_S = 0.15
_RSS_READING_COUNT = 20


class _LoadObservation(NamedTuple):
    updates_per_s: float
    cpu_ms_per_update: float
    rss_readings_mib: list[float]


def measure_connections(testbed: Testbed) -> Iterator[Measurement]:
    if COVEY not in testbed.frameworks:
        return
    duration_s = testbed.duration_s or 600
    baseline_count = min(_BASELINE_DEVICE_COUNT, testbed.connection_count)
    table = f"{testbed.connection_count:,} connections"
    # The broker and the agent pools inherit this limit.
    _, max_file_count = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_file_count, max_file_count))
    for workload in testbed.generate_workloads(first_seed_only=True):
        with _open_pooled_fleet(testbed, workload, baseline_count) as fleet:
            baseline = _observe_load(fleet, min(duration_s, _MAX_BASELINE_DURATION_S))
        with _open_pooled_fleet(testbed, workload, testbed.connection_count) as fleet:
            load = _observe_load(fleet, duration_s)
            absent_count = sum(device.state in ("absent", "departed") for device in covey.status(fleet.project).devices)
            cpu_ratio = load.cpu_ms_per_update / baseline.cpu_ms_per_update
            values = {
                Metric("Updates/s", higher_is_better=True): load.updates_per_s,
                Metric("Devices absent at the end", max_value=0): absent_count,
                Metric("Server CPU an update, ms"): load.cpu_ms_per_update,
                Metric(f"The same, relative to {baseline_count} devices", max_value=1.25): cpu_ratio,
                Metric("Coordinator RSS at the end, MiB"): load.rss_readings_mib[-1],
                Metric("Coordinator RSS growth, %", max_value=5): compute_growth_percent(load.rss_readings_mib),
            }
            yield from create_measurements(COVEY, values, table)
            for rss_mib in load.rss_readings_mib:
                yield Measurement("Coordinator RSS throughout, MiB", {COVEY: rss_mib}, table)
            values = {Metric("Broker killed to all reconnected, s", max_value=30): _time_broker_restart(fleet)}
            yield from create_measurements(COVEY, values, table)


def compute_growth_percent(readings: list[float]) -> float:
    """Return the growth from the peak of the second quarter of `readings` to the peak of the last quarter."""
    quarter = len(readings) // 4
    return 100 * (max(readings[-quarter:]) / max(readings[quarter : 2 * quarter]) - 1)


@contextmanager
def _open_pooled_fleet(testbed: Testbed, workload: Workload, device_count: int) -> Iterator[CoveyFleet]:
    # Real devices have their own storage, so these must not compete for the coordinator's disk.
    with create_tmpfs_directory() as directory:
        split = {"seed": workload.seed, "fleet.devices": _SHARD_COUNT, "split.samples_per_device": _SAMPLES_PER_SHARD}
        partitions = covey.partition(workload.task_directory, directory / "shards", overrides=split)
        shards = {f"device-{index:04}": partitions[index % _SHARD_COUNT].file for index in range(device_count)}
        with testbed.open_fleet(COVEY, replace(workload, shards=shards)) as fleet:
            fleet.start_server(device_count)
            for index in range(min(_POOL_COUNT, device_count)):
                fleet.start_agent_pool(f"pool-{index}", list(shards)[index::_POOL_COUNT], directory, _STEP_S)
            fleet.wait_for_new_versions(3, interval_s=1)
            yield fleet


def _observe_load(fleet: CoveyFleet, duration_s: float) -> _LoadObservation:
    """Measure from one new version to another, because updates arrive in bursts."""
    pids = fleet.get_server_pids()
    start = fleet.wait_for_new_versions(1, interval_s=0.25)
    initial_cpu_s = read_cpu_s(pids)
    rss_readings_mib = []
    for _ in range(_RSS_READING_COUNT):
        time.sleep(duration_s / _RSS_READING_COUNT)
        fleet.check_running()
        rss_readings_mib.append(read_rss_mib(fleet.processes[COORDINATOR].pid))
    end = fleet.wait_for_new_versions(1, interval_s=0.25)
    update_count = end.update_count - start.update_count
    cpu_ms_per_update = 1000 * (read_cpu_s(pids) - initial_cpu_s) / update_count
    return _LoadObservation(update_count / (end.elapsed_s - start.elapsed_s), cpu_ms_per_update, rss_readings_mib)


def _time_broker_restart(fleet: CoveyFleet) -> float:
    """Kill the broker, which the coordinator restarts, and return the seconds until every agent has reconnected."""
    pool_names = fleet.processes.keys() - {COORDINATOR}
    killed_at = time.monotonic()
    fleet.find_broker().kill()

    def poll_reconnection_time() -> float | None:
        announcements = (re.findall(r"all connected at (\S+)\n", fleet.read_log(name)) for name in pool_names)
        latest_times = [max(map(float, times), default=0.0) for times in announcements]
        return max(latest_times) if min(latest_times) > killed_at else None

    return fleet.wait_until(poll_reconnection_time, 300, interval_s=0.25) - killed_at
