"""Summarises the trials of a comparison, by method."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from coordinator.state.checkpoint import AggregatedMetrics, AggregatedPersonalMetrics
from covey.simulation.trial import TrialResult
from fleet_protocol.data_model import DataModel


class MedianRange(DataModel):
    """Summarises a value over the seeds. A trial that missed the target counts as infinity, which is stored as null."""

    median: float | None
    low: float | None
    high: float | None

    @classmethod
    def from_values(cls, values: Sequence[float | None]) -> MedianRange:
        comparable_values = [math.inf if value is None else value for value in values]
        median, low, high = (
            value if math.isfinite(value) else None
            for value in (statistics.median(comparable_values), min(comparable_values), max(comparable_values))
        )
        return cls(median=median, low=low, high=high)

    @classmethod
    def from_non_null_values(cls, values: Sequence[float | None]) -> MedianRange | None:
        non_null_values = [value for value in values if value is not None]
        return cls.from_values(non_null_values) if non_null_values else None


class MethodResult(DataModel):
    method: str
    reached: int
    """The number of trials that reached the target accuracy. The next four fields are the cost of reaching it."""
    seconds: MedianRange
    bytes: MedianRange
    versions: MedianRange
    updates: MedianRange
    accuracy: MedianRange
    loss: MedianRange
    """`accuracy`, `loss` and the fields below are final values. A metric that no trial has is null."""
    personal_accuracy: MedianRange | None = None
    personal_loss: MedianRange | None = None
    global_accuracy: MedianRange | None = None
    global_loss: MedianRange | None = None
    worst_tenth: MedianRange | None = None
    """These five metrics use the devices' held-out samples. `worst_tenth` uses personal models, if there are any."""
    robust_accuracy: MedianRange | None = None
    robust_loss: MedianRange | None = None
    """The robust metrics clip each device's sample count and loss, and are null if no value exceeded its limit."""
    forgetting: MedianRange | None = None
    own_models: bool = False
    """If true, the target, `accuracy` and `loss` use personal models on held-out samples, even with a test set."""


class MethodComparison(DataModel):
    mark: float | None
    """The target accuracy, if any."""
    seeds: list[int]
    methods: list[MethodResult]
    trials: list[TrialResult]
    has_test_set: bool = True
    files: list[Path] = []

    @classmethod
    def from_trials(cls, trials: list[TrialResult], target_accuracy: float | None) -> MethodComparison:
        labels = dict.fromkeys(trial.method for trial in trials)
        seeds = sorted({trial.seed for trial in trials})
        results = [
            _summarise_trials(label, [trial for trial in trials if trial.method == label], target_accuracy)
            for label in labels
        ]
        return cls(mark=target_accuracy, seeds=seeds, methods=results, trials=trials)


def _summarise_trials(label: str, trials: list[TrialResult], target_accuracy: float | None) -> MethodResult:
    records = [
        trial.find_first_score_at_target(target_accuracy) if target_accuracy else next(reversed(trial.scores), None)
        for trial in trials
    ]
    held_out_metrics = [trial.held_out for trial in trials if trial.held_out]
    own_models = trials[0].own_models
    personal_metrics = [metrics.personal for metrics in held_out_metrics if metrics.personal]
    global_metrics = [] if own_models else held_out_metrics
    served_metrics: Sequence[AggregatedPersonalMetrics | AggregatedMetrics] = personal_metrics or global_metrics
    last_records = [trial.last_score for trial in trials if trial.last_score]
    robust_records = (
        [record.to_robust() for record in last_records] if any(record.robust for record in last_records) else []
    )
    return MethodResult(
        method=label,
        reached=sum(record is not None for record in records) if target_accuracy else 0,
        seconds=MedianRange.from_values([record.seconds if record else None for record in records]),
        bytes=MedianRange.from_values([record.bytes_up + record.bytes_down if record else None for record in records]),
        versions=MedianRange.from_values([record.version if record else None for record in records]),
        updates=MedianRange.from_values([record.updates if record else None for record in records]),
        accuracy=MedianRange.from_values([trial.last_score.accuracy if trial.last_score else None for trial in trials]),
        loss=MedianRange.from_values([trial.last_score.loss if trial.last_score else None for trial in trials]),
        personal_accuracy=MedianRange.from_non_null_values([metrics.accuracy for metrics in personal_metrics]),
        personal_loss=MedianRange.from_non_null_values([metrics.loss for metrics in personal_metrics]),
        global_accuracy=MedianRange.from_non_null_values([metrics.accuracy for metrics in global_metrics]),
        global_loss=MedianRange.from_non_null_values([metrics.loss for metrics in global_metrics]),
        worst_tenth=MedianRange.from_non_null_values([metrics.worst_tenth for metrics in served_metrics]),
        robust_accuracy=MedianRange.from_non_null_values([record.accuracy for record in robust_records]),
        robust_loss=MedianRange.from_non_null_values([record.loss for record in robust_records]),
        forgetting=MedianRange.from_non_null_values([trial.forgetting for trial in trials]),
        own_models=own_models,
    )
