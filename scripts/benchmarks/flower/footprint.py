"""Measures a device's installed size, its start-up time, and its CPU time and traffic while idle."""

import time
from collections.abc import Iterator
from functools import partial

from scripts.benchmarks.flower.counters import TrafficCounter, read_cpu_s, read_cpu_s_with_exited_children
from scripts.benchmarks.flower.environments import create_agent_environment, ensure_flower_environment
from scripts.benchmarks.flower.fleet import FrameworkFleet
from scripts.benchmarks.flower.metrics import Metric, create_measurements
from scripts.benchmarks.flower.testbed import Testbed
from scripts.benchmarks.results import COVEY, Measurement

_STAT_BLOCK_BYTES = 512
_IDLE_WARM_UP_S = 5


def measure_install_size(testbed: Testbed) -> Iterator[Measurement]:
    for framework in testbed.frameworks:
        with testbed.context.create_directory("install") as directory:
            environment = create_agent_environment(directory) if framework == COVEY else ensure_flower_environment()
            size_mib = sum(path.lstat().st_blocks for path in environment.rglob("*")) * _STAT_BLOCK_BYTES / 2**20
        yield from create_measurements(framework, {Metric("Device install, MiB", max_value=200): size_mib})


def measure_launch(testbed: Testbed) -> Iterator[Measurement]:
    for workload in testbed.generate_workloads():
        yield from testbed.measure_each_framework(workload, _time_launch)


def measure_idle_device(testbed: Testbed) -> Iterator[Measurement]:
    observe = partial(_observe_idle_device, duration_s=testbed.duration_s or 60)
    for workload in testbed.generate_workloads(first_seed_only=True):
        yield from testbed.measure_each_framework(workload, observe)


def _time_launch(fleet: FrameworkFleet) -> dict[Metric, float]:
    launched_at = time.monotonic()
    fleet.start_server(device_count=1)
    ready_at = time.monotonic()
    fleet.start_device(fleet.workload.largest_device, short_jobs=True)
    fleet.wait_until(lambda: fleet.read_progress().update_count, interval_s=0.01)
    return {
        Metric("Device launch to first update, s", min_ratio=3): time.monotonic() - ready_at,
        Metric("The device's CPU in that time, s"): read_cpu_s_with_exited_children(*fleet.get_device_pids()),
        Metric("Server launch to first score, s"): ready_at - launched_at,
    }


def _observe_idle_device(fleet: FrameworkFleet, duration_s: float) -> dict[Metric, float]:
    fleet.start_server(device_count=2)
    fleet.start_device(fleet.workload.largest_device)
    pids = fleet.get_device_pids()
    traffic = TrafficCounter(pids)
    fleet.wait_until(traffic.read_total_bytes)
    time.sleep(_IDLE_WARM_UP_S)
    initial_cpu_s = read_cpu_s(pids)
    initial_byte_count = traffic.read_total_bytes()
    time.sleep(duration_s)
    fleet.check_running()
    cpu_s = read_cpu_s(pids) - initial_cpu_s
    kilobytes = (traffic.read_total_bytes() - initial_byte_count) / 1e3
    return {
        Metric("Idle device: CPU a minute, s", max_value=0.1): 60 * cpu_s / duration_s,
        Metric("Idle device: traffic a minute, kB", max_value=2): 60 * kilobytes / duration_s,
    }
