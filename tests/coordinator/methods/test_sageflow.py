"""The staleness groups, entropy filter and public set of sageflow."""

import math

import numpy as np
import pytest

import covey
from coordinator.export import ExportedModel
from coordinator.methods.server_model import PublicSetScore, ServerModel
from coordinator.project import Project
from coordinator.workspace.project_workspace import Workspace
from tests.support.method_harness import AggregatorHarness

SAGEFLOW_OVERRIDES = {"method.name": "sageflow"}


def test_models_are_weighted_by_loss_within_groups_and_by_staleness_across_groups():
    losses = {0: 9, 1: 0.5, 3: 2, 5: 7}
    harness = AggregatorHarness(
        "sageflow", sample_counts=[100] * 3, mixing=0.5, public_scorer=lambda w: PublicSetScore(losses[int(w[0])], 0.1)
    )
    harness.add_update(0, 1)
    harness.add_update(1, 3)
    harness.add_update(2, 5, staleness=3)
    fresh_group_mean = (1 / 0.5 + 3 / 2) / (1 / 0.5 + 1 / 2)
    assert harness.apply_server_step() == pytest.approx([0.5 * (200 * fresh_group_mean + 100 / 2 * 5) / 250])  # 1.06


def test_each_weight_is_averaged_over_devices_that_train_it():
    harness = AggregatorHarness("sageflow", sample_counts=(1, 1), initial_weights=[0, 0])
    harness.add_update(0, [3, 3], staleness=3)
    harness.add_update(1, [0, 6], offset=1)
    assert harness.apply_server_step() == pytest.approx([3, (3 / 2 + 6) / 1.5])


@pytest.mark.parametrize(
    ("latest_entropy", "entropy", "is_admitted"),
    [(0.1, 1.0, False), (0.1, 0.5 / math.log(10), True), (0.1, 0.5, False), (0.9, 0.9, True), (0.9, 1.0, False)],
)
def test_entropy_limit_follows_latest_version(latest_entropy, entropy, is_admitted):
    harness = AggregatorHarness(
        "sageflow", public_scorer=lambda weights: PublicSetScore(1, entropy if weights[0] else latest_entropy)
    )
    assert (harness.add_update(0, 1) is None) == is_admitted


def test_public_set_is_sampled_from_training_data_by_default(digits):
    public_set = Project.load(digits, SAGEFLOW_OVERRIDES).settings.public_set
    train_arrays = np.load(digits / "train.npz")
    assert len(public_set) == 200
    assert {image.tobytes() for image in public_set.x} <= {image.tobytes() for image in train_arrays["x"]}


def test_configured_public_set_is_used(digits):
    train_arrays = np.load(digits / "train.npz")
    np.savez(digits / "small.npz", x=train_arrays["x"][:7], y=train_arrays["y"][:7])
    assert len(Project.load(digits, SAGEFLOW_OVERRIDES | {"data.public": "small.npz"}).settings.public_set) == 7


def test_public_set_is_not_loaded_for_other_methods(digits):
    assert Project.load(digits).settings.public_set is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": "elsewhere.npz"}, "there is none"),
        ({"data.public": "./test.npz"}, "would be the test set"),
        ({"data.train": "test.npz"}, "would be the test set"),
        ({"data.public": "missing.npz"}, "does not exist"),
    ],
)
def test_invalid_public_set_is_rejected(digits, overrides, message):
    with pytest.raises(covey.CoveyError, match=message):
        Project.load(digits, SAGEFLOW_OVERRIDES | overrides)


@pytest.fixture
def server_model(digits, digits_export):
    public_set = Project.load(digits, SAGEFLOW_OVERRIDES).settings.public_set
    return ServerModel(ExportedModel(digits_export), public_set, lambda: None)


@pytest.fixture
def zero_weights(digits_export):
    return np.zeros(ExportedModel(digits_export).spec.size, np.float32)


def test_uniform_prediction_has_maximum_entropy(server_model, zero_weights):
    score = server_model.evaluate_on_public_set(zero_weights)
    assert (score.entropy, score.loss) == pytest.approx((1, math.log(10)))


def test_entropy_is_normalised_by_class_count(server_model, zero_weights):
    zero_weights[-1] = math.log(91)  # With this last bias, one probability is 0.91 and the other nine are 0.01.
    assert server_model.evaluate_on_public_set(zero_weights).entropy * math.log(10) == pytest.approx(0.500, abs=1e-3)


def test_entropy_separates_trained_model_from_poisoned_model(digits, one_export, server_model):
    summary = covey.simulate(digits, overrides=SAGEFLOW_OVERRIDES | {"stop.accuracy": 0.85})
    assert summary.stopped_by == "accuracy"
    with Workspace(digits).open_run() as store:
        trained_weights = store.read_served_weights()
    assert server_model.evaluate_on_public_set(trained_weights).entropy < 0.6
    assert server_model.evaluate_on_public_set(-0.1 * trained_weights).entropy > 0.99
