"""Build the JSON document, of bounded size, that the dashboard page renders."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from coordinator.dashboard.run_records import RunRecords
from coordinator.state.checkpoint import EvaluationRecord
from coordinator.state.event_log import MAX_EVENT_COUNTS, JobClosedEvent, OfflineEvent
from coordinator.state.fleet import Device
from coordinator.state.forgetting import MIN_REPORTED_FORGETTING
from coordinator.state.summary import describe_device_error, get_anomaly_reason

MAX_DEVICE_COUNT = 2000
_MAX_EVALUATION_COUNT = 400
_MAX_REJECTION_COUNT = 100
_MAX_TRAFFIC_INTERVALS = 40
_MAX_TEMPERATURE_SERIES = 6
_MAX_CHART_VALUE = 1e100
_CHARTED_METRICS = (
    "accuracy",
    "loss",
    "forgetting",
    "held_out_accuracy",
    "held_out_loss",
    "worst_tenth",
    "personal_accuracy",
    "personal_loss",
    "personal_worst_tenth",
)


def build_dashboard_snapshot(records: RunRecords) -> dict[str, Any]:
    history = records.history
    held_out = records.state.held_out_metrics
    return {
        "project": records.project_name,
        "run": records.summary.model_dump(mode="json", exclude={"devices", "held_out"}),
        "held_out": held_out and held_out.model_dump(mode="json", exclude={"recalls"}),
        "has_test_set": records.has_test_set,
        "target_accuracy": records.target_accuracy,
        "notable_forgetting": MIN_REPORTED_FORGETTING,
        "scores": [
            _serialize_evaluation(evaluation) for evaluation in _downsample_evaluations(records.evaluation_records)
        ],
        "recalls": [
            [records.get_class_name(index), _round_value(recall)] for index, recall in enumerate(records.recalls)
        ],
        "states": Counter(map(records.get_device_state, records.devices)),
        "discounted": sum(get_anomaly_reason(device) is not None for device in records.devices),
        "samples": sum(device.sample_count for device in records.devices),
        "devices": _build_device_rows(records),
        "jobs_kept_from": history.jobs[0].ended if len(history.jobs) >= MAX_EVENT_COUNTS[JobClosedEvent] else 0,
        "absences_kept_from": history.absences[0].ended
        if len(history.absences) >= MAX_EVENT_COUNTS[OfflineEvent]
        else 0,
        "staleness": sorted(Counter(job.staleness for job in history.jobs if job.staleness is not None).items()),
        "traffic": _compute_traffic_rates(records),
        "temperatures": _build_temperature_series(records),
        "refusals": [rejection._asdict() for rejection in reversed(history.refusals[-_MAX_REJECTION_COUNT:])],
    }


def _round_value(value: object) -> object:
    """Round a float to four significant digits to shrink the document. Return `None` if it is too large to chart."""
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < _MAX_CHART_VALUE else None
    return value


def _downsample_evaluations(evaluations: list[EvaluationRecord]) -> list[EvaluationRecord]:
    """Downsample `evaluations`. Those with device results may be rare, so they are downsampled separately."""
    selected: list[EvaluationRecord] = []
    for has_device_results in (False, True):
        if group := [evaluation for evaluation in evaluations if bool(evaluation.samples) == has_device_results]:
            stride = math.ceil(len(group) / _MAX_EVALUATION_COUNT)
            selected += [*group[:-1:stride], group[-1]]
    return sorted(selected, key=lambda evaluation: evaluation.version)


def _serialize_evaluation(evaluation: EvaluationRecord) -> dict[str, object]:
    metrics = {
        name: _round_value(value) for name in _CHARTED_METRICS if (value := getattr(evaluation, name)) is not None
    }
    return {"seconds": round(evaluation.seconds, 3), "version": evaluation.version, **metrics}


def _build_device_rows(records: RunRecords) -> list[dict[str, object]]:
    """Return the device rows, with devices that have problems first.

    A job is [start, duration, outcome, staleness] and an absence is [start, duration, reason], in integer milliseconds.
    """
    jobs = defaultdict(list)
    absences = defaultdict(list)
    now = records.summary.seconds
    for name, start_s, end_s, outcome, staleness in records.history.jobs:
        jobs[name].append((int(1000 * start_s), int(1000 * (end_s - start_s)), outcome, staleness))
    open_intervals = (
        OfflineEvent(device.name, device.offline_interval[0], now, device.offline_interval[1])
        for device in records.devices
        if device.offline_interval
    )
    for name, start_s, end_s, reason in (*records.history.absences, *open_intervals):
        if (duration_ms := int(1000 * (end_s - start_s))) > 0:
            absences[name].append((int(1000 * start_s), duration_ms, reason))
    sorted_devices = sorted(
        records.devices, key=lambda device: (_is_healthy(device), -records.contribution_fractions.get(device.name, 0.0))
    )
    return [
        {name: _round_value(value) for name, value in records.build_device_row(device).items() if value is not None}
        | {"jobs": jobs[device.name], "absences": absences[device.name]}
        | ({"job_since": round(device.leased_at, 3)} if device.job else {})
        for device in sorted_devices[:MAX_DEVICE_COUNT]
    ]


def _is_healthy(device: Device) -> bool:
    return not (
        describe_device_error(device)
        or device.unavailable_reason
        or device.rejected_update_count
        or device.offline_interval
    )


def _compute_traffic_rates(records: RunRecords) -> list[list[float]]:
    """Return [end time in seconds, uplink bytes/s, downlink bytes/s] for equal intervals of the run."""
    summary = records.summary
    if not summary.seconds:
        return []
    seconds, *totals = np.array(
        [(0, 0, 0), *records.history.traffic, (summary.seconds, summary.bytes_up, summary.bytes_down)]
    ).T
    edges = np.linspace(0, summary.seconds, min(_MAX_TRAFFIC_INTERVALS, max(1, len(seconds) // 4)) + 1)
    rates = (np.diff(np.interp(edges, seconds, total)) / edges[1] for total in totals)
    return [[round(end, 3), round(up, 1), round(down, 1)] for end, up, down in zip(edges[1:], *rates, strict=True)]


def _build_temperature_series(records: RunRecords) -> list[dict[str, object]]:
    """Return the series of the currently hottest devices. An offline device's series ends when it disconnected."""
    last_readings = {}
    for device in records.devices:
        if device.hardware and device.hardware.temperature_c is not None:
            last_seen_at = (
                device.offline_interval[0]
                if device.offline_interval and not device.unavailable_reason
                else records.summary.seconds
            )
            last_readings[device.name] = last_seen_at, device.hardware.temperature_c
    hottest_names = sorted(last_readings, key=lambda name: -last_readings[name][1])[:_MAX_TEMPERATURE_SERIES]
    series: dict[str, list[tuple[float, int]]] = {name: [] for name in sorted(hottest_names)}
    for name, seconds, celsius in records.history.temperatures:
        if name in series and seconds < last_readings[name][0]:
            series[name].append((round(seconds, 3), celsius))
    return [{"name": name, "points": [*points, last_readings[name]]} for name, points in series.items()]
