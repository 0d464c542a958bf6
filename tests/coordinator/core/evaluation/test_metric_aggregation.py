"""Reported scores are weighted by sample count.

The robust score limits each device's weight. It is shown beside the weighted score, and is used for the stop rule and
for collapse detection.
"""

import csv
import io
import math

import numpy as np
import pytest

from coordinator.core.evaluation.metric_aggregation import aggregate_scores
from coordinator.dashboard.csv_tables import render_csv
from coordinator.dashboard.prometheus_metrics import render_prometheus_metrics
from coordinator.dashboard.run_records import RunRecords
from coordinator.state.checkpoint import EvaluationRecord, RobustMetrics
from coordinator.state.summary import RunLabel, summarise_run
from covey.simulation.comparison_results import MethodComparison
from covey.simulation.report import build_table_rows
from covey.simulation.trial import TrialResult
from covey.terminal_view import format_final_summary
from fleet_protocol.messages import HeldOutScore, PersonalScore
from model_runtime.data import Samples
from tests.support.evaluation_fleet import EvaluationFleet
from tests.support.quadratic_model import make_samples_with_optimum

SMALL_DEVICE_SCORE = HeldOutScore(version=1, samples=10, loss=1, accuracy=1, classes=((10, 10),))
LARGE_DEVICE_SCORE = HeldOutScore(version=1, samples=910, loss=100, accuracy=0.4, classes=((364, 910),))


class FixedScoreFleet(EvaluationFleet):
    """Each device reports a constant accuracy, and a loss of 1 - accuracy."""

    def __init__(self, settings, *, small_accuracy, large_accuracy, device_count=5, **options):
        super().__init__(settings | {"fleet": {"wait_for": device_count}}, **options)
        self.accuracies = {f"small-{index}": small_accuracy for index in range(device_count - 1)}
        self.accuracies["large"] = large_accuracy
        for name in self.accuracies:
            self.add_device(name, make_samples_with_optimum(1.0, 5000 if name == "large" else 100))

    def _compute_score(self, name, request):
        accuracy = self.accuracies[name]
        sample_count = 960 if name == "large" else 10
        return HeldOutScore(
            version=request.snapshot.version, samples=sample_count, loss=1 - accuracy, accuracy=accuracy
        )


def test_large_device_has_its_full_weight():
    metrics = aggregate_scores([SMALL_DEVICE_SCORE] * 9 + [LARGE_DEVICE_SCORE], class_count=1)
    assert metrics.samples == 1000
    assert metrics.accuracy == metrics.recalls[0] == pytest.approx((90 + 364) / 1000)
    assert metrics.loss == pytest.approx((90 + 91_000) / 1000)


def test_personal_score_is_weighted_by_sample_count():
    personal = PersonalScore(loss=50, accuracy=0.5, is_served=True)
    metrics = aggregate_scores(
        [SMALL_DEVICE_SCORE] * 9 + [LARGE_DEVICE_SCORE.model_copy(update={"personal": personal})], class_count=1
    )
    assert metrics.personal.accuracy == pytest.approx((90 + 455) / 1000)
    assert metrics.personal.robust.accuracy == pytest.approx((90 + 10) / 110)


def test_robust_score_is_absent_when_nothing_is_clipped():
    assert aggregate_scores([SMALL_DEVICE_SCORE] * 5, class_count=1).robust is None


@pytest.mark.parametrize(
    ("small_accuracy", "large_accuracy", "stop_reason"),
    [(1.0, 0.5, "versions"), (0.5, 1.0, "versions"), (0.9, 0.9, "accuracy")],
)
def test_target_needs_weighted_and_robust_accuracy(small_accuracy, large_accuracy, stop_reason):
    settings = {"stop": {"accuracy": 0.8, "versions": 30}}
    fleet = FixedScoreFleet(settings, small_accuracy=small_accuracy, large_accuracy=large_accuracy)
    assert fleet.run().core.state.stop_reason == stop_reason


def test_fall_on_one_large_device_is_not_a_collapse():
    fleet = FixedScoreFleet({"evaluation": {"every_seconds": 1}}, small_accuracy=1.0, large_accuracy=1.0)
    fleet.run(duration_s=5).accuracies["large"] = 0.0
    state = fleet.run(duration_s=5).core.state
    assert state.served_evaluation == state.last_evaluation
    assert state.served_evaluation.accuracy == pytest.approx(0.04)


def test_fleet_of_four_shows_both_scores():
    fleet = FixedScoreFleet({"stop": {"versions": 5}}, small_accuracy=0.5, large_accuracy=1.0, device_count=4).run()
    summary = summarise_run(RunLabel(1, "fleet", "fedbuff"), fleet.core.state, (), is_running=False)
    # (15 + 960) / 990 weighted, and (15 + 20) / 50 robust.
    assert "accuracy 98.5% (robust 70.0%), loss 0.01515 (robust 0.3)" in format_final_summary(summary)


def test_stored_run_exports_both_scores(tmp_path):
    run_directory = tmp_path / "0001-fleet"
    run_directory.mkdir()
    fleet = FixedScoreFleet(
        {"stop": {"versions": 5}}, small_accuracy=1.0, large_accuracy=0.5, run_directory=run_directory
    )
    records = RunRecords.from_store(fleet.run().store, is_running=False)
    row = list(csv.DictReader(io.StringIO(render_csv("metrics", records).decode())))[-1]
    assert (float(row["accuracy"]), float(row["robust_accuracy"])) == (520 / 1000, 50 / 60)
    metrics = render_prometheus_metrics(records).decode()
    assert f"covey_accuracy_ratio {520 / 1000}\n" in metrics
    assert f"covey_robust_accuracy_ratio {50 / 60}\n" in metrics


def test_comparison_shows_both_scores():
    counters = dict.fromkeys(("version", "seconds", "updates", "steps", "bytes_up", "bytes_down"), 1)
    record = EvaluationRecord(**counters, accuracy=0.5, robust=RobustMetrics(accuracy=0.9, loss=1, samples=10))
    comparison = MethodComparison.from_trials(
        [TrialResult(method="default", seed=0, scores=[record, record])], target_accuracy=0.8
    )
    cells = dict(zip(*build_table_rows(comparison), strict=True))
    assert (cells["last accuracy"], cells["robust accuracy"], cells["seconds to 80%"]) == ("50.0%", "90.0%", "never")


def test_scaling_equals_that_of_all_samples_despite_one_large_wide_device():
    rng = np.random.default_rng(0)
    features = [rng.normal(0, 1, 100) for _ in range(5)] + [rng.normal(300, 100, 5000)]
    fleet = EvaluationFleet({"data": {"standardise": True}, "stop": {"versions": 1}, "fleet": {"wait_for": 6}})
    for index, x in enumerate(features):
        fleet.add_device(str(index), Samples(x, np.ones(len(x))))
    scaling = fleet.run().core.state.scaling
    assert math.isclose(scaling.mean[0], np.concatenate(features).mean(), rel_tol=1e-5)
    assert math.isclose(scaling.std[0], np.concatenate(features).std(), rel_tol=1e-5)


def test_implausible_sums_are_excluded_with_a_warning():
    fleet = EvaluationFleet({"data": {"standardise": True}, "stop": {"versions": 1}, "fleet": {"wait_for": 3}})
    for name, scale in (("a", 1), ("b", 1), ("faulty", 1e30)):
        fleet.add_device(name, Samples(scale * np.resize([-1.0, 1.0], 100), np.ones(100)))
    assert fleet.run().core.state.scaling.std == (1,)
    assert any("feature sums of faulty are excluded" in message for message in fleet.log_messages)
