"""Tests of the skew metrics against values derived by hand."""

from functools import partial

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from covey.splits.skew_metrics import (
    compute_feature_wasserstein,
    compute_gamma,
    compute_mean_emd,
    compute_min_log_loss,
    compute_min_squared_error,
)
from covey.splits.weight_divergence import compute_weight_divergence
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec
from tests.covey.splits.synthetic_datasets import BALANCED_DATASET, count_classes_per_device


def make_samples(x, y=None):
    x = np.array(x, float).reshape(len(x), -1)
    return Samples(x, np.zeros(len(x)) if y is None else np.array(y))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"kind": "iid"}, 0),
        ({"kind": "dominant"}, 1.4),  # 0.7 excess in one class, and an equal deficit in the others
        ({"kind": "classes", "classes_per_device": 2}, 1.6),  # 2 * 0.4 + 8 * 0.1
        ({"kind": "classes", "classes_per_device": 1}, 1.8),  # 0.9 + 9 * 0.1
    ],
)
def test_emd_of_the_classic_splits(settings, expected):
    assert compute_mean_emd(count_classes_per_device(BALANCED_DATASET, 10, **settings)) == pytest.approx(expected)


def test_emd_weights_devices_by_sample_count():
    assert compute_mean_emd(np.array([[3, 0], [0, 1]])) == 0.75 * 0.5 + 0.25 * 1.5


def test_sharing_data_lowers_emd():
    counts = count_classes_per_device(
        BALANCED_DATASET, 10, kind="classes", classes_per_device=1, shared=0.1, shared_per_device=1
    )
    assert compute_mean_emd(counts) == pytest.approx(0.9, abs=0.001)  # Half of each device is now balanced.


def test_wasserstein_is_mean_transport_distance():
    # In the first feature, half of each device's mass moves by 6. The second feature is identical on both.
    assert compute_feature_wasserstein([make_samples([[0, 1], [0, 2]]), make_samples([[6, 2], [6, 1]])]) == (3 + 0) / 2


def test_gamma_of_two_parabolas():
    # The squared errors are w^2 / 2 and 2 (w - 1)^2. Their mean has its minimum of 0.2 at w = 0.8.
    device_samples = [make_samples([1, -1], [0, 0]), make_samples([2, -2], [2, -2])]
    assert compute_gamma(device_samples, partial(compute_min_squared_error, l2_penalty=0)) == pytest.approx(0.2)


def test_gamma_is_zero_for_identical_devices():
    compute_min_loss = partial(compute_min_log_loss, l2_penalty=0.1)
    assert compute_gamma([make_samples([1, -1], [0, 1])] * 2, compute_min_loss) == pytest.approx(0, abs=1e-6)


def test_gamma_is_log_2_for_devices_with_opposite_labels():
    compute_min_loss = partial(compute_min_log_loss, l2_penalty=0.1)
    assert compute_gamma(
        [make_samples([1, -1], [0, 0]), make_samples([1, -1], [1, 1])], compute_min_loss
    ) == pytest.approx(np.log(2))


@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_min_log_loss_matches_softmax_objective_with_missing_classes(class_count):
    y = np.arange(60) % class_count
    x = np.random.default_rng(0).normal(y[:, None], size=(60, 2))

    def compute_objective(parameters):
        weights = parameters[:8].reshape(2, 4)
        intercepts = parameters[8:]
        return -log_softmax(x @ weights + intercepts, axis=1)[np.arange(60), y].mean() + 0.05 * np.sum(weights**2)

    assert compute_min_log_loss(Samples(x, y), 0.1) == pytest.approx(
        minimize(compute_objective, np.zeros(12)).fun, abs=1e-3
    )


class ScalarLinearTrainer:
    """A trainer for y = w x with half the squared error as its loss."""

    spec = ModelSpec(
        data=DataSpec(input_shape=(), input_type="float32", target_shape=(), target_type="float32"),
        trainable=(TensorSpec(name="w", shape=(1,)),),
    )

    def __init__(self):
        self.weights = np.zeros(1, np.float32)
        self.gradient = np.zeros(1, np.float32)

    def compute_gradient(self, x, y, rng):
        errors = self.weights * x - y
        self.gradient[:] = np.mean(errors * x)
        return np.mean(errors**2) / 2


def compute_quadratic_divergence(step_count, learning_rate):
    plan = TrainingPlan(steps=step_count, batch_size=1, learning_rate=learning_rate)
    return compute_weight_divergence(
        ScalarLinearTrainer(), np.zeros(1, np.float32), [make_samples([1], [0]), make_samples([2], [2])], plan
    )


def test_weight_divergence_is_zero_after_one_step():
    assert compute_quadratic_divergence(1, 0.25).overall == 0


def test_weight_divergence_after_two_steps():
    # The devices reach 0 and 1. Centralised training, with gradient 2.5 w - 2, reaches 0.5 and then 11 / 16.
    divergence = compute_quadratic_divergence(2, 0.25)
    assert divergence.overall == divergence.by_layer["w"] == pytest.approx(3 / 11)


def test_weight_divergence_is_none_on_overflow():
    assert compute_quadratic_divergence(10, 1e20) is None
