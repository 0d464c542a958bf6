"""Runs one method on one seed. A trial needs none of this machine's files, so that any worker can run it."""

import itertools
import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from coordinator.config.settings import Settings
from coordinator.core.events import SetPaused
from coordinator.export import ExportedModel
from coordinator.methods.preset import Preset
from coordinator.methods.registry import register_method
from coordinator.state.checkpoint import AggregatedMetrics, Checkpoint, EvaluationRecord
from coordinator.state.summary import RunLabel, summarise_run
from covey.fleet.cast import Cast
from covey.fleet.progress_checks import check_run_can_progress
from covey.simulation.simulator import Simulator
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from model_runtime.data import Samples

_PROGRESS_CHECK_INTERVAL_EVENTS = 20_000
_MIN_PLATEAU_EVALUATIONS = 40
_FINAL_EVALUATION_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class TrialSetup:
    """Holds the inputs that all trials of one seed share."""

    fleet: Cast
    exported_files: dict[str, bytes]
    """The content of each file of the exported model, by its path within the export directory."""
    test_set: Samples | None


class TrialResult(DataModel):
    method: str
    seed: int
    scores: list[EvaluationRecord]
    problem: str | None = None
    """The reason why the trial ended before any stop rule was met, if it did."""
    held_out: AggregatedMetrics | None = None
    forgetting: float | None = None
    """`held_out` and `forgetting` are the values at the end of the trial."""
    own_models: bool = False
    """Whether each device trains a local model, in which case there is no global model to evaluate."""
    is_scored_by_devices: bool = False
    first_counted_version: int = 0
    """Earlier versions were published before the quorum had joined, and cannot reach a target."""

    @property
    def last_score(self) -> EvaluationRecord | None:
        """Return the last evaluation, skipping versions that no device could score if `is_scored_by_devices`."""
        records = [record for record in self.scores if record.samples] if self.is_scored_by_devices else self.scores
        return next(reversed(records), None)

    @property
    def counted_scores(self) -> list[EvaluationRecord]:
        return [record for record in self.scores if record.version >= self.first_counted_version]

    def find_first_score_at_target(self, target_accuracy: float) -> EvaluationRecord | None:
        """Return the first of two consecutive scores at or above `target_accuracy`, so that an outlier is ignored."""
        for first, second in itertools.pairwise(self.counted_scores):
            if first.has_reached_accuracy(target_accuracy) and second.has_reached_accuracy(target_accuracy):
                return first
        return None


def run_trial(label: str, settings: Settings, preset: type[Preset], setup: TrialSetup) -> TrialResult:
    register_method(settings.method.name, preset)
    stop = settings.stop
    trial = TrialResult(method=label, seed=settings.seed, scores=[])
    # `CoordinatorCore` would stop at the first score that reaches the target, but a trial requires two.
    updates = {"stop": stop.model_copy(update={"accuracy": None}), "fleet": setup.fleet.settings.fleet}
    fleet = replace(setup.fleet, settings=settings.model_copy(update=updates))
    with tempfile.TemporaryDirectory(prefix="covey-") as export_directory:
        for name, content in setup.exported_files.items():
            path = Path(export_directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        model = ExportedModel(Path(export_directory)).restrict_to_capabilities(settings.build_recipe().abilities)
        checkpoint = Checkpoint.from_initial_weights("0" * 12, fleet.compute_initial_weights(model))
        checkpoint.state.scaling = model.initial_scaling
        simulator = Simulator(fleet, model, setup.test_set, checkpoint, logging.ERROR)
        state = simulator.core.state
        recorder = _TrialRecorder(simulator, trial)
        event_numbers = itertools.count(1)
        while not state.stop_reason and not trial.problem:
            is_scored = recorder.run_next_event()
            trial.first_counted_version = state.stop_origin.version and state.stop_origin.version + 1
            if is_scored and not state.quorum.is_waiting and trial.counted_scores:
                if stop.accuracy and trial.find_first_score_at_target(stop.accuracy):
                    break
                if not (stop.seconds or stop.versions or stop.steps) and _has_plateaued(trial.counted_scores):
                    trial.problem = "it had stopped improving"
            if next(event_numbers) % _PROGRESS_CHECK_INTERVAL_EVENTS == 0:
                trial.problem = trial.problem or _get_stall_reason(fleet, simulator)
        if (
            not state.stop_reason
            and setup.test_set is not None
            and settings.held_out_fraction
            and not state.uses_local_models
        ):
            recorder.evaluate_served_model()
    trial.held_out = state.held_out_metrics
    trial.own_models = state.uses_local_models
    trial.is_scored_by_devices = setup.test_set is None or state.uses_local_models
    trial.forgetting = state.served_evaluation.forgetting if state.served_evaluation else None
    return trial


class _TrialRecorder:
    """Advances a simulator, and appends its evaluations to a `TrialResult`."""

    def __init__(self, simulator: Simulator, trial: TrialResult) -> None:
        self._simulator = simulator
        self._scores = trial.scores
        self._last_evaluation: EvaluationRecord | None = None
        self._last_held_out_metrics: AggregatedMetrics | None = None

    def run_next_event(self) -> bool:
        """Run the simulator's next event, and return whether it produced an evaluation."""
        self._simulator.run_next_event()
        state = self._simulator.core.state
        is_new = state.last_evaluation is not self._last_evaluation
        if is_new and state.last_evaluation:
            self._scores.append(state.last_evaluation)
            self._last_evaluation = state.last_evaluation
        if (metrics := state.held_out_metrics) and metrics is not self._last_held_out_metrics:
            self._last_held_out_metrics = metrics
            for index, record in enumerate(self._scores):
                if record.version == metrics.version:
                    self._scores[index] = record.with_held_out_metrics(
                        metrics, uses_local_models=state.uses_local_models
                    )
        return is_new

    def evaluate_served_model(self) -> None:
        """Pause the run, which deploys the served model. With a test set, devices evaluate only deployed models."""
        simulator = self._simulator
        state = simulator.core.state
        simulator.core.apply_command(SetPaused(True), simulator.now)
        deadline = simulator.now + _FINAL_EVALUATION_TIMEOUT_S
        while (
            simulator.now < deadline
            and not state.stop_reason
            and state.served_evaluation
            and state.served_evaluation.version
        ):
            if state.held_out_metrics and state.held_out_metrics.version == state.served_evaluation.version:
                return
            self.run_next_event()


def _has_plateaued(scores: list[EvaluationRecord]) -> bool:
    """Return whether the best accuracy is in the first half of `scores`, and before the last 40 of them."""
    best_index = max(range(len(scores)), key=lambda index: round(scores[index].accuracy or 0, 3))
    return len(scores) - best_index > max(best_index, _MIN_PLATEAU_EVALUATIONS)


def _get_stall_reason(fleet: Cast, simulator: Simulator) -> str | None:
    label = RunLabel(0, "simulated", fleet.settings.method.name)
    summary = summarise_run(label, simulator.core.state, simulator.core.fleet.devices.values(), is_running=True)
    try:
        check_run_can_progress(fleet, summary)
    except CoveyError as error:
        return str(error)
    return None
