"""Samples memory and disk use over many updates, while agents disconnect and reconnect."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import psutil

from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.harness import BROKER, COMPRESSED, COORDINATOR, ENDLESS, FleetHarness
from scripts.benchmarks.results import Measurement

_STEADY_AGENT = "steady"
_CHURNING_AGENTS = ("roaming-0", "roaming-1")
_READING_COUNT = 40

type UsageMb = dict[str, float]


def measure_soak(context: SuiteContext, updates: int) -> Iterator[Measurement]:
    with ProcessGroup() as process_group:
        harness = FleetHarness(context.create_project("digits"), context.work_directory, process_group)
        readings = run_soak(harness, updates)
    for quarter in (1, 2, 3, 4):
        for resource, peak_mb in compute_peaks(readings, quarter).items():
            yield Measurement(resource, {f"Quarter {quarter}": peak_mb}, "Peak, MB")


def run_soak(harness: FleetHarness, update_count: int) -> list[UsageMb]:
    """Return 40 readings. After each, one agent is killed or stopped, and the previous one is restarted."""
    harness.start_broker()
    harness.start_coordinator({**ENDLESS, **COMPRESSED, "training.steps": 5, "training.learning_rate": 0.01})
    for name in (_STEADY_AGENT, *_CHURNING_AGENTS):
        harness.start_agent(name, "--quiet", "--step-seconds", 0.004)
    readings = []
    offline_agent = None
    for reading_number, name in zip(range(1, _READING_COUNT + 1), itertools.cycle(_CHURNING_AGENTS)):
        harness.wait_for_updates(update_count * reading_number // _READING_COUNT)
        readings.append(_read_usage(harness))
        if reading_number % 3:
            harness.kill(name)
        else:
            harness.stop(name)
        if offline_agent:
            harness.restart(offline_agent)
        offline_agent = name
    return readings


def compute_peaks(readings: list[UsageMb], quarter: int) -> UsageMb:
    """Return each resource's maximum over one `quarter` of `readings`, counted from 1."""
    window = readings[(quarter - 1) * len(readings) // 4 : quarter * len(readings) // 4]
    return {resource: max(reading[resource] for reading in window) for resource in window[0]}


def _read_usage(harness: FleetHarness) -> UsageMb:
    coordinator, agent, broker = (
        psutil.Process(harness.processes[name].pid) for name in (COORDINATOR, _STEADY_AGENT, BROKER)
    )
    state_directories = map(harness.get_state_directory, (_STEADY_AGENT, *_CHURNING_AGENTS))
    byte_counts = {
        "Coordinator memory": coordinator.memory_info().rss,
        "Agent memory": agent.memory_info().rss,
        "Broker memory": broker.memory_info().rss,
        "Coordinator disk": _sum_file_sizes(harness.project / ".covey"),
        "Agents' disk": sum(map(_sum_file_sizes, state_directories)),
        "Broker disk": broker.io_counters().write_bytes,
    }
    return {resource: byte_count / 1e6 for resource, byte_count in byte_counts.items()}


def _sum_file_sizes(directory: Path) -> int:
    byte_count = 0
    for path in directory.rglob("*"):
        # A running process may delete a file between the listing and `stat`.
        with contextlib.suppress(FileNotFoundError):
            byte_count += path.stat().st_size
    return byte_count
