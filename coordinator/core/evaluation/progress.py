"""Tracks the run's clock, the served model and the stop rules.

Evaluation is asynchronous. One version is evaluated at a time, and those published meanwhile are skipped. The served
model is the last evaluated version that had not collapsed, so an export scores exactly what the run reported.
"""

import math
from dataclasses import dataclass

from coordinator.config.settings import StopSettings
from coordinator.core.context import CoreContext
from coordinator.core.evaluation.collapse_detection import has_collapsed, is_comparable, record_data_changes
from coordinator.core.events import EvaluateVersion, VersionEvaluated
from coordinator.core.topology import DeviceEvaluationPolicy
from coordinator.state.checkpoint import (
    EvaluationRecord,
    RunState,
    StopOrigin,
    StopReason,
)
from coordinator.state.forgetting import ForgettingTracker
from model_runtime.spec import Vector


@dataclass(frozen=True)
class EvaluationInterval:
    """The minimum interval between two evaluations, in seconds and in steps trained by the whole fleet."""

    duration_s: float
    step_count: int = 0


def compute_run_fraction(state: RunState, stop_settings: StopSettings) -> float:
    """Return the largest fraction of `stop.versions`, `stop.seconds` or `stop.steps` that the run has used."""
    origin = state.stop_origin
    usage = (
        (state.version - origin.version, stop_settings.versions),
        (state.now_s - origin.elapsed_s, stop_settings.seconds),
        (state.step_count - origin.step_count, stop_settings.steps),
    )
    return max(used / (limit or math.inf) for used, limit in usage)


class RunProgressTracker:
    def __init__(
        self,
        context: CoreContext,
        served_weights: Vector,
        evaluation_interval: EvaluationInterval | None,
        device_evaluation_policy: DeviceEvaluationPolicy,
        now: float,
    ) -> None:
        """`evaluation_interval` is `None` if the run evaluates no versions."""
        self.served_weights = served_weights
        self.unsaved_evaluations: list[EvaluationRecord] = []
        state = self._state = context.state
        self._fleet = context.fleet
        self._topology = context.topology
        self._stop_settings = context.settings.stop
        self._evaluation_interval = evaluation_interval
        self._started_at = None if state.elapsed_s is None else now - state.elapsed_s
        self._stop_reason: StopReason | None = state.stop_reason
        self._reached_rule: StopReason | None = None
        """The reached stop rule. It becomes `_stop_reason` once the run awaits neither a quorum nor a scaling."""
        self._is_at_target = False
        self._latest_record = self._state.create_evaluation_record()
        self._pending_evaluation: tuple[EvaluationRecord, Vector] | None = None
        self._next_evaluation_at = now
        self._next_evaluation_steps = 0
        self._next_evaluation_bytes = 0
        self._device_evaluation_policy = device_evaluation_policy
        self._device_evaluation_request: EvaluateVersion | None = None

    def pop_device_evaluation_request(self) -> EvaluateVersion | None:
        """Return and clear the pending request for devices to evaluate a version that the test set cannot score."""
        request = self._device_evaluation_request
        self._device_evaluation_request = None
        return request

    @property
    def is_stopping(self) -> bool:
        """Whether a stop rule is met, so that training has ended. The last evaluation may still be pending."""
        return self._stop_reason is not None

    @property
    def is_training_halted(self) -> bool:
        """Whether a stop rule is reached. Training resumes if a device joins while the run awaits its quorum."""
        return self.is_stopping or self._reached_rule is not None

    @property
    def is_half_complete(self) -> bool:
        return self.is_training_halted or compute_run_fraction(self._state, self._stop_settings) >= 0.5

    @property
    def is_served_after_quorum(self) -> bool:
        """Whether the served version was published after the last device that the run waited for had joined."""
        state = self._state
        return not (
            state.quorum.is_waiting
            or state.served_evaluation is None
            or self._is_before_origin(state.served_evaluation)
        )

    @property
    def wake_at(self) -> float:
        if self.is_training_halted:
            return math.inf
        return min(self._deadline, self._evaluation_due_at if self._needs_evaluation else math.inf)

    def start_clock(self, now: float) -> None:
        if self._started_at is None:
            self._started_at = now
            self._state.elapsed_s = 0.0

    def advance_clock(self, now: float) -> None:
        state = self._state
        if self.is_stopping or self._started_at is None:
            return
        if state.is_paused:
            self._started_at = now - state.now_s
            return
        elapsed_s = now - self._started_at
        if state.is_budget_awaiting_quorum:
            # No job is leased during this wait, so it must not use up `[stop] seconds`.
            state.stop_origin.elapsed_s += elapsed_s - state.now_s
        state.elapsed_s = elapsed_s

    def check_stop_rules(self, now: float) -> None:
        if not self.is_stopping:
            self._reached_rule = self._find_reached_rule(now)
            if not (self._state.quorum.is_waiting or self._state.scaling_mismatch):
                self._stop_reason = self._reached_rule

    def reset_stop_origin(self) -> None:
        """Measure every stop rule from the current counters, so that a newly joined device trains for a whole run."""
        state = self._state
        if state.elapsed_s is not None:
            state.stop_origin = StopOrigin(
                version=state.version, step_count=state.step_count, elapsed_s=state.elapsed_s
            )
            self._reached_rule = None
            self._is_at_target = False

    def _find_reached_rule(self, now: float) -> StopReason | None:
        stop = self._stop_settings
        origin = self._state.stop_origin
        if self._is_at_target and self._pending_evaluation is None:
            return "accuracy"
        if stop.versions and self._state.version - origin.version >= stop.versions:
            return "versions"
        if stop.steps and self._latest_record.steps - origin.step_count >= stop.steps:
            return "steps"
        return "seconds" if now >= self._deadline else None

    def request_stop(self, reason: StopReason) -> None:
        self._stop_reason = self._stop_reason or reason

    def record_new_version(self, now: float) -> None:
        self._latest_record = self._state.create_evaluation_record()
        self.check_stop_rules(now)

    def restore_served_model(self, weights: Vector, record: EvaluationRecord) -> None:
        """Serve `weights`, which were just published again, with the scores that `record` holds for them."""
        self.served_weights = weights
        self._is_at_target = False
        restored_record = self._state.restore_evaluation(record)
        if restored_record.loss is not None:
            self.unsaved_evaluations.append(restored_record)

    def restart_from(self, initial_weights: Vector) -> None:
        """Serve `initial_weights`, which were just published, and discard the metrics of all earlier versions."""
        state = self._state
        state.initial_version = state.version
        self._latest_record = state.served_evaluation = state.last_evaluation = self._state.create_evaluation_record()
        self.served_weights = initial_weights
        state.best_evaluation = state.initial_loss = state.held_out_metrics = None
        state.forgetting_tracker = ForgettingTracker()
        self._next_evaluation_steps = self._next_evaluation_bytes = 0
        self.reset_stop_origin()

    def start_evaluation_if_due(self, candidate_weights: Vector, now: float) -> EvaluateVersion | None:
        if not self._needs_evaluation or (now < self._evaluation_due_at and not self.is_training_halted):
            return None
        if self._evaluation_interval is None:
            self._state.served_evaluation = self._state.last_evaluation = self._latest_record
            self.served_weights = candidate_weights
            return None
        self._pending_evaluation = self._latest_record, candidate_weights
        self._next_evaluation_at = now + self._evaluation_interval.duration_s
        self._next_evaluation_steps = self._state.step_count + self._evaluation_interval.step_count
        request = EvaluateVersion(self._latest_record.version, candidate_weights)
        if self._device_evaluation_policy == "all":
            self._device_evaluation_request = request
            return None
        return request

    def defer_evaluation(self, step_count: int, traffic_bytes: int) -> None:
        """Delay the next evaluation until the fleet has trained `step_count` steps and sent `traffic_bytes`."""
        state = self._state
        self._next_evaluation_steps = state.step_count + step_count
        self._next_evaluation_bytes = state.bytes_up + state.bytes_down + traffic_bytes

    def skip_evaluation(self) -> None:
        """End the pending evaluation without a score. Its version is served only if no version has a score."""
        state = self._state
        record, weights = self._pop_pending_evaluation()
        if not state.last_evaluation or state.last_evaluation.version <= record.version:
            state.last_evaluation = record
            if record.loss is not None:
                self.unsaved_evaluations.append(record)
            if state.best_evaluation is None:
                state.served_evaluation = record
                self.served_weights = weights

    def record_evaluation(self, result: VersionEvaluated) -> bool:
        """Record `result`, and return whether its version is the first to collapse since a version was last served."""
        state = self._state
        record, weights = self._pop_pending_evaluation()
        if state.last_evaluation and state.last_evaluation.version > record.version:
            return False
        loss = result.loss if math.isfinite(result.loss) else None
        metrics = {
            "accuracy": result.accuracy,
            "loss": loss,
            "recalls": result.recalls,
            "robust": result.robust_metrics,
        }
        decision_record = record.model_copy(update=metrics)
        # If devices re-evaluated a suspected collapse, `record` keeps the test-set score, and the devices' score in
        # `decision_record` determines whether the version is served.
        record = decision_record if record.loss is None else record
        if held_out_metrics := result.held_out_metrics:
            record = self._topology.add_held_out_metrics(record, held_out_metrics)
            decision_record = self._topology.add_held_out_metrics(decision_record, held_out_metrics)
        robust_loss = decision_record.to_robust().loss
        state.initial_loss = state.initial_loss or robust_loss
        record_data_changes(state, self._fleet)
        if (
            state.best_evaluation
            and robust_loss is not None
            and not is_comparable(decision_record, state.best_evaluation)
        ):
            state.best_evaluation = None
        is_servable = not has_collapsed(decision_record, state)
        if (
            not is_servable
            and not held_out_metrics
            and loss is not None
            and self._device_evaluation_policy == "collapses"
        ):
            self._pending_evaluation = record, weights
            self._device_evaluation_request = EvaluateVersion(record.version, weights)
            return False
        was_servable = state.last_evaluation == state.served_evaluation
        state.last_evaluation = record
        self.unsaved_evaluations.append(record)
        if is_servable:
            self._serve_version(record, weights, is_partial=result.is_partial)
        return was_servable and not is_servable

    def _pop_pending_evaluation(self) -> tuple[EvaluationRecord, Vector]:
        pending = self._pending_evaluation
        assert pending is not None
        self._pending_evaluation = None
        return pending

    def _serve_version(self, record: EvaluationRecord, weights: Vector, *, is_partial: bool) -> None:
        state = self._state
        if not is_partial:
            state.forgetting_tracker = state.forgetting_tracker.with_recalls(record.recalls)
        record.forgetting = state.forgetting_tracker.forgetting
        state.served_evaluation = record
        self.served_weights = weights
        state.best_evaluation = max(
            record, state.best_evaluation or record, key=lambda candidate: candidate.selection_metric
        )
        target = self._stop_settings.accuracy
        can_meet_target = not is_partial and not self._is_before_origin(record)
        self._is_at_target = target is not None and can_meet_target and record.has_reached_accuracy(target)

    def _is_before_origin(self, record: EvaluationRecord) -> bool:
        origin_version = self._state.stop_origin.version
        return origin_version > 0 and record.version <= origin_version

    @property
    def is_served_model_final(self) -> bool:
        """Whether the served model can no longer change, although the run is not yet marked as finished."""
        return self.is_stopping and not (self._state.stop_reason or self._pending_evaluation or self._needs_evaluation)

    def mark_finished(self) -> None:
        self._state.stop_reason = self._stop_reason

    @property
    def _deadline(self) -> float:
        if self._started_at is None or not self._stop_settings.seconds or self._state.is_paused:
            return math.inf
        return self._started_at + self._state.stop_origin.elapsed_s + self._stop_settings.seconds

    @property
    def _evaluation_due_at(self) -> float:
        latest = self._latest_record
        has_enough_steps = latest.steps >= self._next_evaluation_steps
        has_enough_traffic = latest.bytes_up + latest.bytes_down >= self._next_evaluation_bytes
        return self._next_evaluation_at if has_enough_steps and has_enough_traffic else math.inf

    @property
    def _needs_evaluation(self) -> bool:
        last_evaluation = self._state.last_evaluation
        is_outdated = last_evaluation is None or last_evaluation.version < self._state.version
        return (
            is_outdated and self._pending_evaluation is None and (self._stop_reason or self._reached_rule) != "accuracy"
        )
