"""Times the commands and calls that read a stored run, after filling it with synthetic records up to every limit."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import covey
from coordinator.dashboard.html_page import serialize_json
from coordinator.dashboard.prometheus_metrics import render_prometheus_metrics
from coordinator.dashboard.run_records import RunRecords
from coordinator.dashboard.snapshot import build_dashboard_snapshot
from coordinator.state.checkpoint import EvaluationRecord
from coordinator.state.event_log import (
    MAX_EVENT_COUNTS,
    JobClosedEvent,
    LogEntry,
    OfflineEvent,
    RejectionEvent,
    TemperatureEvent,
    TrafficEvent,
)
from coordinator.state.fleet import Device
from coordinator.storage.recovery import open_for_reading, open_for_writing, recover_checkpoint
from coordinator.storage.run_store import MAX_EVALUATION_COUNT
from coordinator.workspace.project_workspace import Workspace
from fleet_protocol.messages import HardwareInfo
from scripts.benchmarks.components.commands import time_command
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.paths import COVEY_EXECUTABLE
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.timing import measure_call_ms

_RUN_DURATION_S = 100_000


def measure_long_runs(context: SuiteContext) -> Iterator[Measurement]:
    device_counts = map(int, context.select_cases(["10", "1000", "10000"]))
    project = context.create_project("digits")
    covey.simulate(project, overrides={"stop.versions": 2})
    (run_directory,) = Workspace(project).list_runs().values()
    for device_count in device_counts:
        _fill_run(run_directory, device_count)
        yield from _time_reads(project, run_directory, f"{device_count:,} devices")


def _time_reads(project: Path, run_directory: Path, column: str) -> Iterator[Measurement]:
    commands = {
        "`covey status`": ("status", project),
        "`covey status --json`": ("status", project, "--json"),
        "`covey report`": ("report", project, "-o", project / "report.html"),
        "`covey report --table jobs`": ("report", project, "--table", "jobs", "-o", project / "jobs.csv"),
    }
    with open_for_reading(run_directory) as store:
        for label, arguments in commands.items():
            yield time_command(label, column, COVEY_EXECUTABLE, *arguments)
        read_records = partial(RunRecords.from_store, store, is_running=True)
        calls = {
            "`covey.status`": lambda: covey.status(project),
            "`covey.history`": lambda: covey.history(project),
            "The dashboard's data": lambda: serialize_json(build_dashboard_snapshot(read_records())),
            "`/metrics`": lambda: render_prometheus_metrics(read_records(include_history=False)),
        }
        for label, function in calls.items():
            yield Measurement(label, {column: measure_call_ms(function)}, "Call, CPU ms")


def _fill_run(run_directory: Path, device_count: int) -> None:
    names = [f"device-{index:05}" for index in range(device_count)]
    hardware = HardwareInfo(model="Raspberry Pi 5", version="0.1.0", backend="onnxruntime-cpu", temperature_c=60)
    devices = [
        Device(name=name, sample_count=500, update_count=90, loss=0.4, staleness=1, hardware=hardware) for name in names
    ]
    fields = {"updates": 1, "steps": 1, "bytes_up": 1, "bytes_down": 1, "accuracy": 0.9, "recalls": (0.9,) * 10}
    evaluations = [
        EvaluationRecord(version=version, seconds=version * _RUN_DURATION_S / MAX_EVALUATION_COUNT, loss=0.3, **fields)
        for version in range(MAX_EVALUATION_COUNT)
    ]
    event_factories = {
        JobClosedEvent: lambda name, time_s: JobClosedEvent(name, time_s, time_s + 5, 0, 1),
        OfflineEvent: lambda name, time_s: OfflineEvent(name, time_s, time_s + 5, None),
        RejectionEvent: lambda name, time_s: RejectionEvent(name, time_s, "declined its job", "it is too hot"),
        TemperatureEvent: lambda name, time_s: TemperatureEvent(name, time_s, 60),
        TrafficEvent: lambda _, time_s: TrafficEvent(time_s, int(time_s), int(time_s)),
    }
    log_entries: list[LogEntry] = [
        create_event(name, index * _RUN_DURATION_S / MAX_EVENT_COUNTS[event_type])
        for event_type, create_event in event_factories.items()
        for index, name in zip(range(MAX_EVENT_COUNTS[event_type]), itertools.cycle(names))
    ]
    with open_for_writing(run_directory) as store:
        checkpoint = recover_checkpoint(store)
        checkpoint.state.elapsed_s = _RUN_DURATION_S
        store.save_checkpoint(replace(checkpoint, devices=devices, evaluations=evaluations, log_entries=log_entries))
