"""The personalisation methods with default options, on real models and constrained fleets."""

import pytest

import covey

pytestmark = [
    pytest.mark.full,
    pytest.mark.parametrize("method", ["finetune", "per-fedavg", "fedmeta-maml", "fedmeta-sgd", "meta-backward"]),
]

BASE_OVERRIDES = {
    "fleet.min_samples": 1,
    "stop.accuracy": None,
    "stop.versions": None,
    "stop.steps": 800,
    "evaluation.every_seconds": 1e6,
}


def simulate_held_out_metrics(project_directory, method, overrides, **options):
    """Simulate 800 steps, assert that every device trained without failures, and return the held-out metrics."""
    summary = covey.simulate(
        project_directory, overrides=BASE_OVERRIDES | {"method.name": method} | overrides, **options
    )
    assert all(device.updates and not device.failures_in_a_row for device in summary.devices)
    return summary.held_out


@pytest.fixture(scope="module")
def batch_norm_project(tmp_path_factory):
    project_directory = covey.init(tmp_path_factory.mktemp("normalised"), "digits")
    model_path = project_directory / "model.py"
    model_path.write_text(model_path.read_text().replace("nn.ReLU()", "nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1)"))
    return project_directory


@pytest.fixture(scope="module")
def anomalies_project(tmp_path_factory):
    return covey.init(tmp_path_factory.mktemp("anomalies"), "anomalies")


def test_small_devices_learn_with_batch_norm_and_partial_training(method, batch_norm_project):
    overrides = {"split.samples_per_device": 40, "fleet.group": [{"count": 5}, {"count": 3, "max_weights": 700}]}
    assert simulate_held_out_metrics(batch_norm_project, method, overrides).personal.accuracy > 0.8


def test_personal_models_lower_regression_loss(method, anomalies_project):
    held_out = simulate_held_out_metrics(anomalies_project, method, {}, data_dir=anomalies_project / "logs")
    assert held_out.personal.loss < held_out.loss
