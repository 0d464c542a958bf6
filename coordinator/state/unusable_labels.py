"""Accounts for the rows that a device cannot use because of their label, which would otherwise inflate its score.

These are rows whose label is not a class, and events of a class that has no window on the device. A device reports
only their counts, so the fraction that it would have held out is added to its score as errors.
"""

from collections.abc import Iterable, Sequence

from coordinator.state.fleet import Device
from fleet_protocol.messages import DatasetStats, HeldOutScore
from model_runtime.layout import Layout
from model_runtime.readers.file_samples import SkipReason

_MAX_COUNT = 2**48 - 1
"""The largest value of a `Count`, which a stored score must not exceed."""


def describe_unusable_labels(dataset_stats: DatasetStats | None) -> str | None:
    """Describe the unusable labels in `dataset_stats` and their remedies, or return `None` if there are none."""
    skipped = dataset_stats.skipped if dataset_stats else {}
    sentences = []
    if row_count := skipped.get(SkipReason.UNKNOWN_LABELS):
        sentences.append(
            f"{row_count:,} rows have a label that is not a class, and count as held-out errors: add the labels, "
            "which its log names, to [data] classes and the model's outputs, or to [data] ignore_labels"
        )
    if event_count := skipped.get(SkipReason.SHORT_EVENTS):
        sentences.append(
            f"{event_count:,} events are of a class that has no window on it, and count as held-out errors: lower "
            "[data] window to the length that its log gives"
        )
    return "; ".join(sentences) or None


def add_unusable_samples(score: HeldOutScore, device: Device, layout: Layout) -> HeldOutScore:
    """Return the `score` of `device`, with the held-out fraction of its unusable samples added as errors."""
    held_out_fraction = score.samples / (score.samples + device.sample_count)
    error_count = round(held_out_fraction * _count_unusable_samples(device.dataset_stats, layout))
    error_count = min(error_count, _MAX_COUNT - score.samples)
    if not error_count or score.accuracy is None:
        return score
    factor = score.samples / (score.samples + error_count)
    personal = score.personal
    if personal and personal.accuracy is not None:
        personal = personal.model_copy(update={"accuracy": personal.accuracy * factor})
    changes = {"samples": score.samples + error_count, "accuracy": score.accuracy * factor, "personal": personal}
    return score.model_copy(update=changes)


def score_devices_without_classes(
    scores: Sequence[HeldOutScore], devices: Iterable[Device], layout: Layout, held_out_fraction: float
) -> list[HeldOutScore]:
    """Return a score of 0 for each of the `devices` with only unusable samples, and so is not among `scores`.

    Their loss is undefined, so each gets the mean loss of `scores`, which leaves the aggregated loss unchanged.
    """
    losses = [score.loss * score.samples for score in scores if score.loss is not None]
    mean_loss = sum(losses) / sum(score.samples for score in scores)
    unusable_counts = (
        _count_unusable_samples(device.dataset_stats, layout)
        for device in devices
        if not (device.sample_count or device.has_departed)
    )
    return [
        HeldOutScore(version=scores[0].version, samples=min(error_count, _MAX_COUNT), loss=mean_loss, accuracy=0.0)
        for unusable_count in unusable_counts
        if (error_count := round(held_out_fraction * unusable_count))
    ]


def _count_unusable_samples(dataset_stats: DatasetStats | None, layout: Layout) -> float:
    """Return the number of samples that the device cannot use because of their label.

    Unknown labels are reported in rows, and every `layout.effective_stride` rows would have produced one sample. Each
    short event counts as one sample.
    """
    skipped = dataset_stats.skipped if dataset_stats else {}
    return skipped.get(SkipReason.UNKNOWN_LABELS, 0) / layout.effective_stride + skipped.get(SkipReason.SHORT_EVENTS, 0)
