"""Detects that an evaluated version has collapsed: its metrics are so much worse that it must not be served."""

from coordinator.state.checkpoint import EvaluationRecord, RunState
from coordinator.state.fleet import Fleet

_MIN_ACCURACY_RATIO = 0.5
_MAX_LOSS_RATIO = 10.0
_NEGLIGIBLE_LOSS_FRACTION = 0.001
"""A loss below this fraction of the initial loss may increase tenfold from rounding error alone."""
_MIN_USEFUL_SKILL = 0.25
_MAX_COLLAPSED_SKILL = 0.02
_STABILIZATION_UPDATE_COUNT = 50
"""The number of updates per device after a data change during which the metrics may change by any amount."""


def record_data_changes(state: RunState, fleet: Fleet) -> None:
    change_count = sum(device.era for device in fleet.devices.values())
    if change_count != state.data_change_count:
        state.data_change_count = change_count
        state.stable_after_update_count = state.update_count + _STABILIZATION_UPDATE_COUNT * len(fleet.devices)


def is_comparable(record: EvaluationRecord, other_record: EvaluationRecord) -> bool:
    """Return whether both records have similar sample counts. Otherwise a worse metric does not indicate a collapse."""
    pairs = ((record, other_record), (record.to_robust(), other_record.to_robust()))
    return any(not (a.samples and b.samples) or 0.8 <= a.samples / b.samples <= 1.25 for a, b in pairs)


def has_collapsed(record: EvaluationRecord, state: RunState) -> bool:
    if state.best_evaluation is None:
        return False
    record = record.to_robust()
    if record.loss is None:
        return state.best_evaluation.to_robust().loss is not None
    baseline = (
        state.best_evaluation
        if state.stable_after_update_count is None
        else _select_baseline_after_data_change(state.served_evaluation, state.stable_after_update_count)
    )
    return baseline is not None and _is_far_below(record, baseline.to_robust(), state.initial_loss or 0.0)


def _select_baseline_after_data_change(
    served: EvaluationRecord | None, stable_after_update_count: int
) -> EvaluationRecord | None:
    """Return `served` if it is stable and useful. After a data change the best score may be unreachable."""
    if served is None or served.updates < stable_after_update_count:
        return None
    return served if served.accuracy is None or served.selection_metric >= _MIN_USEFUL_SKILL else None


def _compute_skill(record: EvaluationRecord) -> float:
    """Return the skill score: the mean recall of the classes, minus that of random guessing."""
    recalls = [recall for recall in record.recalls if recall is not None]
    return (sum(recalls) - 1) / len(recalls) if recalls else 0.0


def _is_far_below(record: EvaluationRecord, baseline: EvaluationRecord, initial_loss: float) -> bool:
    if record.accuracy is not None and baseline.accuracy is not None:
        # With two classes, or a dominant one, a constant prediction keeps over half of the accuracy.
        # A record has no recalls if none of the evaluating devices shares its per-class scores.
        has_recalls = any(recall is not None for recall in record.recalls)
        is_at_chance = (
            has_recalls
            and _compute_skill(baseline) >= _MIN_USEFUL_SKILL
            and _compute_skill(record) <= _MAX_COLLAPSED_SKILL
        )
        # The recalls are the global model's, which may be only the initialization of the personal models.
        is_personal = record.personal_accuracy is not None
        return (is_at_chance and not is_personal) or record.accuracy < _MIN_ACCURACY_RATIO * baseline.accuracy
    if record.loss is None or baseline.loss is None:
        return False
    # A custom loss may be negative, and a ratio is then meaningless.
    return 0 < _MAX_LOSS_RATIO * max(baseline.loss, _NEGLIGIBLE_LOSS_FRACTION * initial_loss) < record.loss
