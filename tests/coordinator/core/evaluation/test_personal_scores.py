"""The scores that select the served model and stop the run when devices have personal models."""

import pytest

from coordinator.core.events import VersionEvaluated
from coordinator.storage.run_store import MAX_EVALUATION_COUNT
from fleet_protocol.messages import HeldOutScore, PersonalScore
from tests.support.evaluation_fleet import EvaluationFleet
from tests.support.quadratic_model import make_samples_with_optimum

TEST_SET_SETTINGS = {"data": {"test": "test.npz"}}


class ScriptedScoreFleet(EvaluationFleet):
    """Each device reports `shared_accuracy` for the global model, and `personal_accuracy` for its personal model."""

    shared_accuracy = 0.8
    personal_accuracy = 0.9

    def __init__(self, method, settings, **options):
        super().__init__({"method": {"name": method}, "evaluation": {"every_seconds": 1}} | settings, **options)
        self.add_device("pi", make_samples_with_optimum(2.0, 100))

    def _start_coordinator(self, checkpoint):
        super()._start_coordinator(checkpoint)
        # No device here trains a personal model, so none needs a graph for it.
        self.core._evaluation.distributor._get_personalization = lambda device: (None, [])

    def _compute_score(self, name, request):
        personal_score = PersonalScore(
            accuracy=self.personal_accuracy, loss=1, is_served=self.personal_accuracy >= self.shared_accuracy
        )
        return HeldOutScore(
            version=request.snapshot.version, samples=20, loss=2, accuracy=self.shared_accuracy, personal=personal_score
        )

    def score_on_test_set(self, accuracy):
        version = self.run(duration_s=3).evaluations[-1].version
        self.deliver_to_coordinator(VersionEvaluated(version, accuracy, 1.0))
        self.run(duration_s=2)
        return version


@pytest.mark.parametrize(("shared", "personal"), [(0.3, 0.95), (0.95, 0.3)])
def test_run_without_test_set_stops_on_better_of_two_scores(shared, personal):
    fleet = ScriptedScoreFleet("finetune", {"stop": {"accuracy": 0.9}})
    fleet.shared_accuracy = shared
    fleet.personal_accuracy = personal
    state = fleet.run(duration_s=60).core.state
    assert (state.stop_reason, state.served_evaluation.accuracy) == ("accuracy", 0.95)
    assert (state.served_evaluation.held_out_accuracy, state.served_evaluation.personal_accuracy) == (shared, personal)


def test_poor_global_model_is_served_until_personal_models_collapse():
    fleet = ScriptedScoreFleet("finetune", {}).run(duration_s=10)
    fleet.shared_accuracy = 0.1
    state = fleet.run(duration_s=10).core.state
    assert state.served_evaluation == state.last_evaluation and state.served_evaluation.held_out_accuracy == 0.1
    fleet.personal_accuracy = 0.2
    assert fleet.run(duration_s=10).core.state.served_evaluation.personal_accuracy == 0.9


@pytest.mark.parametrize(("personal", "is_served"), [(0.9, True), (0.2, False)])
def test_personal_scores_decide_whether_test_set_drop_is_collapse(personal, is_served):
    fleet = ScriptedScoreFleet("finetune", TEST_SET_SETTINGS)
    for _ in range(2):
        fleet.score_on_test_set(0.8)
    fleet.shared_accuracy = 0.1
    fleet.personal_accuracy = personal
    version = fleet.score_on_test_set(0.1)
    state = fleet.core.state
    record = state.last_evaluation
    assert (record.version, record.accuracy, record.personal_accuracy) == (version, 0.1, personal)
    assert (state.served_evaluation.version == version) == is_served
    assert any("collapsed" in message for message in fleet.log_messages) != is_served


def test_held_out_scores_are_stored_and_survive_history_thinning(tmp_path):
    fleet = ScriptedScoreFleet("finetune", TEST_SET_SETTINGS | {"stop": {"versions": 3}}, run_directory=tmp_path)
    for _ in range(5):
        if not fleet.core.state.stop_reason and fleet.core._progress._pending_evaluation:
            fleet.score_on_test_set(0.7)
    last_record = fleet.run(duration_s=10).store.read_evaluations()[-1]
    assert (
        last_record.version,
        last_record.accuracy,
        last_record.held_out_accuracy,
        last_record.personal_accuracy,
    ) == (3, 0.7, 0.8, 0.9)

    checkpoint = fleet.core.create_checkpoint()
    later_versions = range(4, 2 * MAX_EVALUATION_COUNT)
    checkpoint.evaluations.extend(
        last_record.model_copy(update={"version": version, "seconds": version / 2, "samples": None})
        for version in later_versions
    )
    fleet.store.save_checkpoint(checkpoint)
    stored_records = fleet.store.read_evaluations()
    assert (
        len(stored_records) <= MAX_EVALUATION_COUNT
        and last_record in stored_records
        and stored_records[-1].version == later_versions[-1]
    )
