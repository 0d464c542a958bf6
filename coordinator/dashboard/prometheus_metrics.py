"""Render a run in the Prometheus text format. An unknown value is omitted instead of being reported as zero."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from coordinator.dashboard.run_records import RunRecords
from fleet_protocol.messages import JobPhase

MetricType = Literal["gauge", "counter"]
MetricSamples = Iterable[tuple[Mapping[str, str], float | None]]

_DEVICE_STATES = (*(phase.value for phase in JobPhase), "resting", "unavailable", "absent", "departed")
_DEVICE_METRICS: tuple[tuple[str, str, MetricType, str], ...] = (
    ("present", "present", "gauge", "1 while the device is online and accepts jobs."),
    ("samples", "samples", "gauge", "The device's training sample count."),
    ("updates", "updates", "counter", "Updates accepted from the device."),
    ("refused_updates", "refused", "counter", "Updates rejected from the device."),
    ("share_ratio", "share", "gauge", "The device's share of the model."),
    ("discounted", "discounted", "gauge", "1 while the method scales its updates down or ignores them."),
    ("staleness_versions", "staleness", "gauge", "The staleness of its last accepted update."),
    ("training_loss", "training_loss", "gauge", "The mean loss of the last accepted job."),
    ("held_out_accuracy_ratio", "held_out_accuracy", "gauge", "Accuracy on the device's held-out samples."),
    ("held_out_loss", "held_out_loss", "gauge", "Loss on the device's held-out samples."),
    ("personal_accuracy_ratio", "personal_accuracy", "gauge", "The personal model's held-out accuracy."),
    ("personal_loss", "personal_loss", "gauge", "The personal model's held-out loss."),
    ("serves_personal", "serves_personal", "gauge", "1 if its personal model did no worse than the global one."),
    ("group", "group", "gauge", "The index of its group of similar devices."),
    ("temperature_celsius", "temperature_c", "gauge", "The last reported board temperature."),
    ("throttled", "throttled", "gauge", "1 while the board is throttled."),
    ("undervoltage", "undervoltage", "gauge", "1 while the supply voltage is too low."),
)
"""Each entry is the metric name, the key in `RunRecords.build_device_row`, the metric type and the help text."""


def render_prometheus_metrics(records: RunRecords) -> bytes:
    return generate_latest(_RunCollector(records))


class _RunCollector(Collector):
    def __init__(self, records: RunRecords) -> None:
        self._records = records

    def collect(self) -> Iterator[Metric]:
        families = (
            *_collect_run_metrics(self._records),
            *_collect_evaluation_metrics(self._records),
            *_collect_device_metrics(self._records),
        )
        return (family for family in families if family.samples)


def _build_metric(name: str, help_text: str, samples: MetricSamples, metric_type: MetricType = "gauge") -> Metric:
    family = Metric(f"covey_{name}", help_text, metric_type)
    sample_name = f"{family.name}_total" if metric_type == "counter" else family.name
    for labels, value in samples:
        if value is not None:
            family.add_sample(sample_name, dict(labels), value)
    return family


def _build_scalar_metric(name: str, help_text: str, value: float | None, metric_type: MetricType = "gauge") -> Metric:
    return _build_metric(name, help_text, [({}, value)], metric_type)


def _collect_run_metrics(records: RunRecords) -> Iterator[Metric]:
    summary = records.summary
    state_counts = Counter(device.state for device in records.devices)
    labels = {"project": records.project_name, "run": str(summary.run), "kind": summary.kind, "method": summary.method}
    yield _build_metric("run_info", "Labels that identify the run.", [(labels, 1)])
    yield _build_scalar_metric("running", "1 until the run has ended.", summary.running)
    yield _build_scalar_metric("paused", "1 while the run is paused.", summary.paused)
    yield _build_scalar_metric("privacy_epsilon", "The largest epsilon that any device has spent.", summary.epsilon)
    yield _build_scalar_metric("privacy_budget_epsilon", "The privacy budget.", summary.budget)
    yield _build_scalar_metric("run_seconds", "Elapsed run time, excluding pauses and downtime.", summary.seconds)
    yield _build_scalar_metric("version", "The newest version.", summary.versions)
    yield _build_scalar_metric("served_version", "The version that is served.", summary.served_version)
    yield _build_scalar_metric("updates", "Updates accepted.", summary.updates, "counter")
    yield _build_scalar_metric("refused_updates", "Updates rejected.", summary.refused, "counter")
    yield _build_scalar_metric("steps", "Training steps in the accepted updates.", records.state.step_count, "counter")
    staleness = sum(device.staleness_sum for device in records.devices)
    yield _build_scalar_metric(
        "update_staleness_versions", "The total staleness of the accepted updates.", staleness, "counter"
    )
    traffic = [({"direction": "up"}, summary.bytes_up), ({"direction": "down"}, summary.bytes_down)]
    yield _build_metric("traffic_bytes", "MQTT traffic to and from the coordinator.", traffic, "counter")
    yield _build_metric(
        "devices", "Devices in each state.", [({"state": state}, state_counts[state]) for state in _DEVICE_STATES]
    )


def _collect_evaluation_metrics(records: RunRecords) -> Iterator[Metric]:
    yield _build_scalar_metric("accuracy_ratio", "The served model's accuracy.", records.summary.accuracy)
    yield _build_scalar_metric("loss", "The served model's loss.", records.summary.loss)
    if robust := records.summary.robust:
        yield _build_scalar_metric(
            "robust_accuracy_ratio", "Its accuracy with each device's sample count clipped.", robust.accuracy
        )
        yield _build_scalar_metric(
            "robust_loss", "Its loss with each device's sample count and loss clipped.", robust.loss
        )
    # The number label distinguishes classes that have the same name.
    recalls = [
        ({"number": str(index), "class": records.get_class_name(index)}, recall)
        for index, recall in enumerate(records.recalls)
    ]
    yield _build_metric("class_recall_ratio", "The recall of each class.", recalls)
    yield _build_scalar_metric(
        "forgetting_ratio", "The mean drop of classes' recalls from their best.", records.summary.forgetting
    )
    pooled = records.state.held_out_metrics
    if pooled and (personal := pooled.personal):
        yield _build_scalar_metric(
            "personal_accuracy_ratio", "Pooled held-out accuracy of personal models.", personal.accuracy
        )
        yield _build_scalar_metric("personal_loss", "Pooled held-out loss of personal models.", personal.loss)
        yield _build_scalar_metric(
            "personal_worst_tenth_accuracy_ratio", "Over the worst 10% of personal models.", personal.worst_tenth
        )
        yield _build_scalar_metric(
            "personal_worst_tenth_loss", "Over the worst 10% of personal models.", personal.worst_tenth_loss
        )
    if pooled and not records.state.uses_local_models:
        yield _build_scalar_metric(
            "held_out_accuracy_ratio", "Pooled over the devices' held-out samples.", pooled.accuracy
        )
        yield _build_scalar_metric("held_out_loss", "Pooled over the devices' held-out samples.", pooled.loss)
        yield _build_scalar_metric("worst_tenth_accuracy_ratio", "Over the worst 10% of devices.", pooled.worst_tenth)
        yield _build_scalar_metric("worst_tenth_loss", "Over the worst 10% of devices.", pooled.worst_tenth_loss)


def _collect_device_metrics(records: RunRecords) -> Iterator[Metric]:
    rows = {
        device.name: records.build_device_row(device) | {"present": device.is_online, "staleness": device.staleness}
        for device in records.devices
    }
    for name, key, metric_type, help_text in _DEVICE_METRICS:
        yield _build_metric(
            f"device_{name}",
            help_text,
            (({"device": device_name}, row[key]) for device_name, row in rows.items()),
            metric_type,
        )
    hardware_samples = (
        (
            {
                "device": device.name,
                "board": device.hardware.model,
                "agent": device.hardware.version,
                "backend": device.hardware.backend,
            },
            1,
        )
        for device in records.devices
        if device.hardware
    )
    yield _build_metric("device_info", "The hardware and software that the device reports.", hardware_samples)
    skipped_samples = (
        ({"device": device.name, "kind": kind}, count)
        for device in records.devices
        if device.dataset_stats
        for kind, count in device.dataset_stats.skipped.items()
    )
    yield _build_metric("device_skipped", "Items that the device's data reader skipped or repaired.", skipped_samples)
