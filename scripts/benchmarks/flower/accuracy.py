"""Measures the time, CPU time and traffic to reach 80 % accuracy on eight devices, and a device's peak memory."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scripts.benchmarks.flower.counters import TrafficCounter, read_cpu_s
from scripts.benchmarks.flower.fleet import FrameworkFleet, TimedAccuracy
from scripts.benchmarks.flower.metrics import Metric
from scripts.benchmarks.flower.testbed import Testbed
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.timing import read_peak_rss_mib

_TARGET_ACCURACY = 0.8
_TIMEOUT_S = 900
_SAMPLING_INTERVAL_S = 0.05
"""This is shorter than Flower's evaluation, so counters are read after a round, before the next one's downloads."""
_SAMPLES_PER_POLL = 10


class CounterSample(NamedTuple):
    timestamp: float
    cpu_s: float
    byte_count: int


def measure_time_to_accuracy(testbed: Testbed) -> Iterator[Measurement]:
    for workload in testbed.generate_workloads():
        yield from testbed.measure_each_framework(workload, _train_to_target)


def find_first_at_target(scores: list[TimedAccuracy]) -> TimedAccuracy | None:
    """Return the first of two consecutive `scores` at or above 80 %."""
    pairs = itertools.pairwise(scores)
    return next((first for first, second in pairs if min(first.accuracy, second.accuracy) >= _TARGET_ACCURACY), None)


def compute_costs(samples: list[CounterSample], started_at: float, ended_at: float) -> tuple[float, int]:
    """Return the CPU seconds interpolated from `started_at` to `ended_at`, and the next sample's byte count."""
    timestamps, cpu_times_s, byte_counts = zip(*samples, strict=True)
    start_cpu_s, end_cpu_s = np.interp([started_at, ended_at], timestamps, cpu_times_s)
    end_index = min(np.searchsorted(timestamps, ended_at), len(samples) - 1)
    return end_cpu_s - start_cpu_s, byte_counts[end_index]


def _train_to_target(fleet: FrameworkFleet) -> dict[Metric, float]:
    fleet.start()
    pids = fleet.get_server_pids() + fleet.get_device_pids()
    traffic = TrafficCounter(fleet.get_device_pids())
    samples = []

    def sample_and_poll() -> TimedAccuracy | None:
        for _ in range(_SAMPLES_PER_POLL):
            samples.append(CounterSample(time.monotonic(), read_cpu_s(pids), traffic.read_total_bytes()))
            time.sleep(_SAMPLING_INTERVAL_S)
        fleet.read_progress()  # This updates `first_job_at`.
        return find_first_at_target(fleet.read_accuracies())

    elapsed_s = fleet.wait_until(sample_and_poll, _TIMEOUT_S, interval_s=0).elapsed_s
    cpu_s, byte_count = compute_costs(samples, fleet.first_job_at, fleet.first_job_at + elapsed_s)
    return {
        Metric("Time to 80 %, devices connected, s", min_ratio=3): elapsed_s,
        Metric("CPU to 80 %, server and devices, s"): cpu_s,
        Metric("Traffic to 80 %, MB", min_ratio=5): byte_count / 1e6,
        Metric("Device peak RSS, MiB", max_value=100): max(map(read_peak_rss_mib, fleet.get_device_pids())),
    }
