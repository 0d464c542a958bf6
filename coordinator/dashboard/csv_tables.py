"""Render a run's records as CSV tables."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence

from coordinator.dashboard.run_records import RunRecords
from coordinator.state.checkpoint import EVALUATION_COLUMNS
from coordinator.state.event_log import (
    JobClosedEvent,
    JobOutcome,
    OfflineEvent,
    RejectionEvent,
    TemperatureEvent,
    TrafficEvent,
)
from coordinator.state.fleet import Device
from fleet_protocol.csv_escaping import escape_csv_formula

CsvRows = Iterable[Sequence[object]]


def _generate_metric_rows(records: RunRecords) -> CsvRows:
    class_count = max((len(evaluation.recalls) for evaluation in records.evaluation_records), default=0)
    yield [
        *EVALUATION_COLUMNS,
        *(f"recall {records.get_class_name(class_index)}" for class_index in range(class_count)),
    ]
    for evaluation in records.evaluation_records:
        yield [*evaluation.to_row().values(), *evaluation.recalls, *[None] * (class_count - len(evaluation.recalls))]


def _generate_device_rows(records: RunRecords) -> CsvRows:
    yield list(records.build_device_row(Device(name="", sample_count=0)))
    for device in records.devices:
        yield list(records.build_device_row(device).values())


def _generate_job_rows(records: RunRecords) -> CsvRows:
    yield JobClosedEvent._fields
    for job in records.history.jobs:
        yield [job.device, job.began, job.ended, JobOutcome(job.outcome).name.lower(), job.staleness]


def _generate_offline_rows(records: RunRecords) -> CsvRows:
    """Yield one row per offline interval. An interval that is still open has an empty end time."""
    yield from [OfflineEvent._fields, *records.history.absences]
    for device in records.devices:
        if device.offline_interval and records.get_device_state(device) != "stopped":
            yield [device.name, device.offline_interval[0], None, device.offline_interval[1]]


CSV_TABLES: dict[str, Callable[[RunRecords], CsvRows]] = {
    "metrics": _generate_metric_rows,
    "devices": _generate_device_rows,
    "jobs": _generate_job_rows,
    "absences": _generate_offline_rows,
    "refusals": lambda records: [RejectionEvent._fields, *records.history.refusals],
    "temperatures": lambda records: [TemperatureEvent._fields, *records.history.temperatures],
    "traffic": lambda records: [TrafficEvent._fields, *records.history.traffic],
}


def render_csv(table_name: str, records: RunRecords) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_cell, row) for row in CSV_TABLES[table_name](records))
    return buffer.getvalue().encode(errors="replace")


def _format_cell(value: object) -> object:
    if isinstance(value, dict):
        value = "; ".join(f"{kind}: {count}" for kind, count in value.items())
    return escape_csv_formula(value) if isinstance(value, str) else value
