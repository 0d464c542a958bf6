"""Measures the updates per second from eight devices that send random deltas instead of training."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks.flower.counters import read_cpu_s
from scripts.benchmarks.flower.covey_fleet import CoveyFleet
from scripts.benchmarks.flower.fleet import FrameworkFleet
from scripts.benchmarks.flower.metrics import Metric, create_measurements
from scripts.benchmarks.flower.testbed import Testbed, create_tmpfs_directory
from scripts.benchmarks.flower.workload import PROGRAMS_DIRECTORY
from scripts.benchmarks.results import COVEY, Measurement
from scripts.benchmarks.timing import read_peak_rss_mib

_WARM_UP_VERSION_COUNT = 3


class _Throughput(NamedTuple):
    updates_per_s: float
    server_ms_per_update: float
    device_ms_per_update: float


def measure_lenet_throughput(testbed: Testbed) -> Iterator[Measurement]:
    return _measure_throughput(testbed, "LeNet", None, testbed.duration_s or 5)


def measure_large_throughput(testbed: Testbed) -> Iterator[Measurement]:
    return _measure_throughput(testbed, "45 MB", PROGRAMS_DIRECTORY / "large_model.py", testbed.duration_s or 15)


def _measure_throughput(
    testbed: Testbed, model: str, model_file: Path | None, duration_s: float
) -> Iterator[Measurement]:
    def measure_on_disk(fleet: FrameworkFleet) -> dict[Metric, float]:
        throughput = _observe_throughput(fleet, duration_s)
        values = {
            Metric(f"Updates/s, {model}", higher_is_better=True, min_ratio=2): throughput.updates_per_s,
            Metric(f"Server CPU an update, {model}, ms"): throughput.server_ms_per_update,
            Metric(f"Device CPU an update, {model}, ms"): throughput.device_ms_per_update,
        }
        return values | _read_peak_memory(fleet) if model_file else values

    for workload in testbed.generate_workloads(model_file=model_file, trains=False):
        yield from testbed.measure_each_framework(workload, measure_on_disk)
        if COVEY in testbed.frameworks:
            with create_tmpfs_directory() as directory, testbed.open_fleet(COVEY, workload, directory) as fleet:
                updates_per_s = _observe_throughput(fleet, duration_s).updates_per_s
            metric = Metric(f"Updates/s, {model}, on tmpfs", higher_is_better=True)
            yield from create_measurements(COVEY, {metric: updates_per_s})


def _observe_throughput(fleet: FrameworkFleet, duration_s: float) -> _Throughput:
    """Measure from one new version to another, because updates arrive in bursts."""
    fleet.start()
    server_pids = fleet.get_server_pids()
    device_pids = fleet.get_device_pids()
    start = fleet.wait_for_new_versions(_WARM_UP_VERSION_COUNT)
    initial_server_cpu_s = read_cpu_s(server_pids)
    initial_device_cpu_s = read_cpu_s(device_pids)
    time.sleep(duration_s)
    end = fleet.wait_for_new_versions(1)
    update_count = end.update_count - start.update_count
    return _Throughput(
        update_count / (end.elapsed_s - start.elapsed_s),
        1000 * (read_cpu_s(server_pids) - initial_server_cpu_s) / update_count,
        1000 * (read_cpu_s(device_pids) - initial_device_cpu_s) / update_count,
    )


def _read_peak_memory(fleet: FrameworkFleet) -> dict[Metric, float]:
    server_mib = sum(map(read_peak_rss_mib, fleet.get_server_pids()))
    peaks = {Metric("Server peak RSS, 45 MB, MiB", max_value=750): server_mib}
    if isinstance(fleet, CoveyFleet):
        peaks[Metric("Of that, the broker's, MiB")] = read_peak_rss_mib(fleet.find_broker().pid)
        peaks[Metric("Before that, the exporter's, MiB")] = fleet.exporter_peak_mib
    device_mib = max(map(read_peak_rss_mib, fleet.get_device_pids()))
    peaks[Metric("Device peak RSS, 45 MB, with 45 MB of noise, MiB")] = device_mib
    return peaks
