"""Limits on one device's influence through the values and updates that it reports."""

import numpy as np
import pytest

from coordinator.core.evaluation.metric_aggregation import aggregate_scores
from coordinator.methods.anomaly_weight import AnomalyWeight
from coordinator.methods.recipe import ClientUpdate
from coordinator.methods.reported_values import clip_reported_counts, find_implausible_feature_statistics
from coordinator.methods.update_statistics import UpdateStatistics
from coordinator.state.builtin_keys import ANOMALY_REASON_KEY
from coordinator.state.fleet import Device
from fleet_protocol.messages import HeldOutScore
from model_runtime.scaling import FeatureStatistics
from tests.support.method_harness import AggregatorHarness, make_vector


def test_count_is_clipped_to_twice_largest_outside_top_fifth():
    assert clip_reported_counts([10, 20, 30, 40, 10**9]) == [10, 20, 30, 40, 80]
    assert clip_reported_counts([10] * 8 + [10**6, 10**9]) == [10] * 8 + [20, 20]


def test_clipping_needs_at_least_three_devices():
    assert clip_reported_counts([10, 20, 10**9]) == [10, 20, 40]
    assert clip_reported_counts([10, 10**9]) == [10, 10**9]


@pytest.mark.parametrize("loss", [1e200, None])
def test_false_score_has_bounded_weight_in_robust_score(loss):
    honest = HeldOutScore(version=1, samples=10, loss=1, accuracy=1, classes=((10, 10),))
    falsified = HeldOutScore(version=1, samples=10**9, loss=loss, accuracy=0, classes=((0, 10**9),))
    robust_metrics = aggregate_scores([honest] * 9 + [falsified], class_count=1).robust
    assert (robust_metrics.accuracy, robust_metrics.recalls[0]) == pytest.approx((9 / 11, 9 / 11), abs=1e-4)
    assert (robust_metrics.samples, robust_metrics.loss) == (110, pytest.approx((9 + 2 * 10) / 11))


def test_statistics_that_would_erase_feature_are_implausible():
    honest = FeatureStatistics(10, np.zeros(1), np.ones(1))
    falsified = FeatureStatistics(10**9, np.full(1, 1e30), np.full(1, 1e60))
    assert find_implausible_feature_statistics([honest] * 9 + [falsified]) == [False] * 9 + [True]


@pytest.mark.parametrize(("mean", "variance"), [(0.0, 0.0), (1013.25, 1e-26)])
def test_feature_that_varies_on_one_device_is_plausible(mean, variance):
    constant = FeatureStatistics(10, np.full(1, mean), np.full(1, variance))
    varying = FeatureStatistics(10, np.zeros(1), np.full(1, 500.0))
    assert not any(find_implausible_feature_statistics([constant] * 4 + [varying]))


def test_reported_times_stay_finite():
    device = Device(name="a", sample_count=1)
    device.record_timing(1, 1e308, 1.0)
    assert device.job_s == 1e5


class AnomalyWeightHarness:
    """Five devices, whose first updates have set the reference norm to 1. A normal update has a weight factor of 7."""

    def __init__(self):
        self.harness = AggregatorHarness("default", [1] * 5)
        self.anomaly_weight = AnomalyWeight(lambda update, run: 7.0)
        self.initial_factors = [self.compute_factor(index, 1) for index in range(5)]

    def compute_factor(self, index, norm):
        return self.anomaly_weight(ClientUpdate(str(index), 0, 0, 1, 1, 1, 0.0, make_vector(norm)), self.harness.run)

    def run_rounds(self, norm, round_count):
        """Return the weight factors of `round_count` rounds in which device 0 sends an update of `norm`."""
        factors = []
        for _ in range(round_count):
            self.harness.run.rounds += 1
            factors.append(self.compute_factor(0, norm))
        return factors


def test_first_updates_only_calibrate_scale():
    assert AnomalyWeightHarness().initial_factors == [0, 0, 7, 7, 7]


def test_outlier_is_accepted_until_budget_is_exhausted():
    anomaly_harness = AnomalyWeightHarness()
    anomaly_harness.harness.run.rounds = 12
    # The anomaly budget starts at 25 + 12. Each outlier subtracts 5, and each round adds 1.
    assert anomaly_harness.run_rounds(100, 11) == [7] * 9 + [0.01] * 2
    assert anomaly_harness.harness.devices[0].builtin_notes[ANOMALY_REASON_KEY].startswith("scaled down")
    assert anomaly_harness.run_rounds(2, 7) == [0.5] * 6 + [7]  # The budget recovers from -7.
    assert ANOMALY_REASON_KEY not in anomaly_harness.harness.devices[0].builtin_notes


def test_large_update_is_ignored_during_warmup():
    anomaly_harness = AnomalyWeightHarness()
    assert anomaly_harness.run_rounds(3, 1) + anomaly_harness.run_rounds(3.1, 10) == [7] + [0] * 8 + [7] * 2


def test_budget_accumulated_offline_covers_at_most_24_outliers():
    anomaly_harness = AnomalyWeightHarness()
    anomaly_harness.harness.run.rounds = 10_000
    # The last non-negative anomaly budget is 100 - 5 - 4 * 23.
    assert anomaly_harness.run_rounds(100, 40).count(7) == 24


@pytest.mark.parametrize(
    ("class_count", "version", "norm", "factor"),
    [(2, 2, 2, 0), (2, 2, -2, 7), (2, 2, 1.2, 7), (2, 1, 2, 7), (None, 2, 2, 7)],
)
def test_update_that_inflates_classifier_is_ignored(class_count, version, norm, factor):
    run = AggregatorHarness("default", [1] * 5, initial_weights=np.ones(256)).run
    anomaly_weight = AnomalyWeight(lambda update, run: 7.0)
    run.spec = run.spec.model_copy(update={"data": run.spec.data.model_copy(update={"class_count": class_count})})
    run.version = version
    run.past_weights = lambda _: run.weights
    orthogonal_delta = np.resize([1, -1], 256)
    parallel_delta = np.full(256, norm)
    factors = [
        anomaly_weight(ClientUpdate(str(index), 0, 0, 1, 1, 1, 0.0, make_vector(delta)), run)
        for index, delta in enumerate([orthogonal_delta] * 4 + [parallel_delta])
    ]
    assert factors[-1] == factor


def run_quadratic_updates(sign):
    """Return a device and its curvature cosine after 60 updates that descend (`sign` 1) or ascend (-1) a quadratic."""
    rng = np.random.default_rng(0)
    harness = AggregatorHarness("default", initial_weights=np.zeros(600))
    optimum = 5 * rng.normal(size=600)
    for _ in range(60):
        base_weights = make_vector(rng.normal(size=600))
        harness.run.past_weights = lambda version, weights=base_weights: weights
        update = ClientUpdate("0", 0, 0, 1, 1, 1, 0.0, make_vector(sign * (optimum - base_weights)))
        curvature_cosine = UpdateStatistics.from_update(update, harness.run).curvature_cosine
    return harness.devices[0], curvature_cosine


@pytest.mark.parametrize("sign", [1, -1])
def test_curvature_cosine_distinguishes_descent_from_ascent(sign):
    _, curvature_cosine = run_quadratic_updates(sign)
    assert curvature_cosine == pytest.approx(-sign, abs=0.05)


def test_update_history_in_device_notes_is_bounded():
    device, _ = run_quadratic_updates(sign=1)
    assert len(device.builtin_notes["lately"]) < 1400
