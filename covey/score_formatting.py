"""Formats a run's metrics as text, omitting those that are missing or do not apply to the run."""

import math

from coordinator.state.checkpoint import AggregatedMetrics, AggregatedPersonalMetrics, EvaluationRecord, RobustMetrics
from coordinator.state.forgetting import should_report_forgetting
from coordinator.state.summary import RunSummary
from fleet_protocol.messages import HeldOutScore, PersonalScore

_LOSS_TOLERANCE = 0.01

type _Score = RunSummary | EvaluationRecord | AggregatedMetrics | AggregatedPersonalMetrics


def format_scores(summary: RunSummary | EvaluationRecord) -> list[str]:
    texts = []
    if summary.accuracy is not None:
        texts.append(f"accuracy {summary.accuracy:.1%}{_format_robust_accuracy(summary)}")
    if summary.loss is not None or summary.robust is not None:
        texts.append(f"loss {_get_loss(summary):.4g}{_format_robust_loss(summary)}")
    if should_report_forgetting(summary.forgetting):
        texts.append(f"forgetting {100 * (summary.forgetting or 0):.1f} points")
    return texts


def format_held_out_metrics(metrics: AggregatedMetrics, *, has_local_models: bool) -> str:
    if metrics.personal is None:
        return _format_with_worst_tenth(metrics)
    personal = f"personal {_format_with_worst_tenth(metrics.personal)}"
    return personal if has_local_models else f"{personal}; global {_format_with_worst_tenth(metrics)}"


def format_held_out_line(metrics: AggregatedMetrics, *, has_local_models: bool) -> str:
    devices = f"{metrics.devices} device{'s' if metrics.devices > 1 else ''}"
    coverage = f"version {metrics.version} on {metrics.samples} samples of {devices}"
    return f"held out: {format_held_out_metrics(metrics, has_local_models=has_local_models)} ({coverage})"


def format_device_score(score: HeldOutScore | PersonalScore | None) -> str:
    if score is None or score.accuracy is None:
        return "" if score is None or score.loss is None else f"{score.loss:.3g}"
    return f"{score.accuracy:.1%}"


def _format_with_worst_tenth(metrics: AggregatedMetrics | AggregatedPersonalMetrics) -> str:
    if metrics.accuracy is None:
        worst_loss = math.inf if metrics.worst_tenth_loss is None else metrics.worst_tenth_loss
        return f"loss {_get_loss(metrics):.4g}{_format_robust_loss(metrics)}, worst tenth {worst_loss:.4g}"
    return f"{metrics.accuracy:.1%}{_format_robust_accuracy(metrics)}, worst tenth {metrics.worst_tenth:.1%}"


def _get_loss(score: _Score | RobustMetrics) -> float:
    return math.inf if score.loss is None else score.loss


def _format_robust_accuracy(score: _Score) -> str:
    """Return a suffix with the robust accuracy, or "" if it equals the sample-weighted accuracy when formatted."""
    if score.robust is None or score.robust.accuracy is None:
        return ""
    text = f"{score.robust.accuracy:.1%}"
    return "" if text == f"{score.accuracy:.1%}" else f" (robust {text})"


def _format_robust_loss(score: _Score) -> str:
    if score.robust is None or math.isclose(_get_loss(score), _get_loss(score.robust), rel_tol=_LOSS_TOLERANCE):
        return ""
    return f" (robust {_get_loss(score.robust):.4g})"
