"""Aggregates the devices' scores on their held-out samples into one score for the fleet."""

import math
from collections.abc import Sequence

import numpy as np

from coordinator.methods.reported_values import clip_reported_counts, clip_reported_losses
from coordinator.state.checkpoint import (
    AggregatedMetrics,
    AggregatedPersonalMetrics,
    RobustMetrics,
)
from fleet_protocol.messages import HeldOutScore


def aggregate_scores(scores: Sequence[HeldOutScore], class_count: int | None) -> AggregatedMetrics:
    """Return the mean of `scores`, weighted by label count. The mean of the worst 10% of devices is unweighted."""
    counts = [score.samples for score in scores]
    accuracies = [score.accuracy or 0.0 for score in scores]
    losses = [math.inf if score.loss is None else score.loss for score in scores]
    class_scores = [score.classes for score in scores if score.classes and len(score.classes) == class_count]
    clipped_counts = clip_reported_counts(counts)
    clipped_losses = clip_reported_losses(losses)
    labelled_fractions = np.array([score.labelled_fraction or 1.0 for score in scores])
    weights = (labelled_fractions * counts).tolist()
    clipped_weights = (labelled_fractions * clipped_counts).tolist()
    recalls = _compute_recalls(class_scores, clip_counts=False)
    robust = RobustMetrics(
        accuracy=_compute_mean(accuracies, clipped_weights) if class_count else None,
        loss=_compute_mean(clipped_losses, clipped_weights),
        samples=sum(clipped_counts),
        recalls=_compute_recalls(class_scores, clip_counts=True),
    )
    is_clipped = (clipped_counts, clipped_losses, robust.recalls) != (counts, losses, recalls)
    tenth_count = math.ceil(len(scores) / 10)
    return AggregatedMetrics(
        version=scores[0].version,
        devices=len(scores),
        samples=sum(counts),
        accuracy=_compute_mean(accuracies, weights) if class_count else None,
        loss=_compute_mean(losses, weights),
        worst_tenth=_compute_mean(sorted(accuracies)[:tenth_count]) if class_count else None,
        worst_tenth_loss=_compute_mean(sorted(losses)[-tenth_count:]),
        recalls=recalls,
        personal=_aggregate_personal_scores(scores, class_count) if any(score.personal for score in scores) else None,
        robust=robust if is_clipped else None,
    )


def _compute_recalls(
    class_scores: Sequence[Sequence[tuple[int, int]]], *, clip_counts: bool
) -> tuple[float | None, ...]:
    if not class_scores:
        return ()
    pairs = np.array(class_scores, float)
    counts = pairs[..., 1]
    totals = [round(total) for total in counts.sum(1)]
    weights = np.divide(clip_reported_counts(totals) if clip_counts else totals, np.maximum(1, totals))
    by_class = zip(weights @ np.minimum(pairs[..., 0], counts), weights @ counts, strict=True)
    return tuple(round(float(correct_count / count), 4) if count else None for correct_count, count in by_class)


def _aggregate_personal_scores(scores: Sequence[HeldOutScore], class_count: int | None) -> AggregatedPersonalMetrics:
    """Aggregate the scores of the personal models, including those that devices do not serve.

    Selecting the better of a device's two scores on the same samples would bias the result.
    """
    personal_scores = []
    for score in scores:
        source = score.personal or score
        changes = {"loss": source.loss, "accuracy": source.accuracy, "classes": None, "personal": None}
        personal_scores.append(score.model_copy(update=changes))
    metrics = aggregate_scores(personal_scores, class_count).model_dump(
        include=set(AggregatedPersonalMetrics.model_fields)
    )
    serving_count = sum(bool(score.personal and score.personal.is_served) for score in scores)
    return AggregatedPersonalMetrics(serving=serving_count, **metrics)


def _compute_mean(values: Sequence[float], weights: Sequence[float] | None = None) -> float | None:
    with np.errstate(all="ignore"):
        mean = float(np.average(values, weights=weights))
    return mean if math.isfinite(mean) else None
