"""The methods that reduce client drift: feddc and fedftg."""

import numpy as np
import pytest

import covey
from coordinator.methods.distillation import apply_distillation_step, compute_class_fractions, compute_soft_targets
from coordinator.methods.drift.feddc import DEVICE_DRIFTS
from coordinator.methods.drift.fedftg import compute_label_probabilities
from coordinator.methods.drift.generator import (
    NOISE_DIMENSION,
    ConditionalGenerator,
    compute_diversity_loss,
    compute_hard_sample_logit_gradients,
)
from coordinator.methods.registry import PRESETS
from model_runtime.data import Samples
from model_runtime.spec import TensorSpec
from model_runtime.steering import log_softmax
from tests.coordinator.methods.digits_fleet import DigitsFleet, snapshot_method_state
from tests.coordinator.methods.fleet_operations import (
    add_limited_device,
    roll_back_to_initial_weights,
    run_until_update_count,
)
from tests.support.memory_fleet import MemoryFleet
from tests.support.method_harness import collect_sent_jobs, create_quadratic_fleet
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum

CLASS_COUNTS = np.array([[90, 10, 0], [10, 30, 0]])


class CurvatureTrainer(MemoryFleet.trainer_factory):
    """A trainer for the loss x (w - y)^2 / 2."""

    def compute_gradient(self, x, y, rng):
        self.gradient[:] = x.mean() * (self.weights - y.mean())
        return 0.0


def create_two_loss_fleet(run_directory=None):
    """Return a fleet with the losses w^2 / 2 and 2 (w - 1)^2, whose optimum is 0.8. fedavg converges to 0.604."""
    training = {"steps": 10, "learning_rate": 0.1}
    settings = {"method": {"name": "feddc", "penalty": 0.1}, "training": training, "fleet": {"wait_for": 2}}
    fleet = MemoryFleet(settings, run_directory=run_directory)
    fleet.trainer_factory = CurvatureTrainer
    for name, curvature, optimum in (("0", 1.0, 0.0), ("1", 4.0, 1.0)):
        fleet.add_device(name, Samples(np.array([curvature]), np.array([optimum])), 1 + optimum / 2)
    return fleet


def train_to_version(fleet, version):
    """Run `fleet` until it publishes `version`, and return its only weight."""
    return fleet.run_until_version(version).weights[0]


def estimate_derivative(function, point, direction):
    return (function(point + 1e-6 * direction) - function(point - 1e-6 * direction)) / 2e-6


def test_feddc_adds_mean_drift_and_converges_to_optimum():
    fleet = create_two_loss_fleet()
    # Device 0 stays at 0, and device 1's distance to 4 / 4.1 shrinks by a factor of 0.59 per step.
    # The mean model and the mean drift each contribute half of device 1's delta.
    assert train_to_version(fleet, 1) == pytest.approx(4 / 4.1 * (1 - 0.59**10), abs=1e-5)
    assert train_to_version(fleet, 2) == pytest.approx(1.039511, abs=1e-5)
    assert train_to_version(fleet, 150) == pytest.approx(0.8, abs=1e-5)
    drifts = [DEVICE_DRIFTS.get_vector(name, fleet.method_run)[0] for name in "01"]
    assert drifts == pytest.approx([-0.8 / 1.1, 0.8 / 1.1], abs=1e-4)


def test_feddc_is_unchanged_by_restarts(tmp_path):
    fleet = create_two_loss_fleet(tmp_path)
    for update_count in (1, 2, 3, 5):
        run_until_update_count(fleet, update_count)
        fleet.restart_coordinator()
    assert train_to_version(fleet, 4) == train_to_version(create_two_loss_fleet(), 4)


def test_feddc_is_reset_by_rollback():
    fleet = create_two_loss_fleet().run_until_version(4)
    roll_back_to_initial_weights(fleet)
    # The rollback publishes version 5.
    assert train_to_version(fleet, 6) == train_to_version(create_two_loss_fleet(), 1)


def test_slow_or_offline_device_does_not_delay_round():
    fleet = create_quadratic_fleet("feddc", [(0, 1), (0, 1), (0, 1), (1, 1000)])
    train_to_version(fleet, 1)
    assert fleet.now <= 301
    fleet.disconnect_device("3")
    train_to_version(fleet, 3)
    assert fleet.now <= 303
    # The deadline is three times the median job duration of 1 s.
    assert collect_sent_jobs(fleet)["3", 2].plan.deadline_s == pytest.approx(3)


def test_configured_deadline_takes_precedence():
    fleet = create_quadratic_fleet("feddc", [(0, 1), (1, 1)], settings_overrides={"training": {"deadline_seconds": 40}})
    fleet.run(duration_s=5)
    assert {job.plan.deadline_s for job in collect_sent_jobs(fleet).values()} == {40}


def test_feddc_averages_each_layer_over_devices_that_train_it():
    layers = (TensorSpec(name="first.weight", shape=(1,)), TensorSpec(name="last.weight", shape=(1,)))
    spec = make_quadratic_spec().model_copy(update={"trainable": layers})
    fleet = create_quadratic_fleet({"name": "feddc", "penalty": 1.0}, [(1, 1), (1, 1)], learning_rate=0.1, spec=spec)
    add_limited_device(fleet, "small", make_samples_with_optimum(1), max_weights=1)
    assert fleet.run(duration_s=60).weights == pytest.approx([1, 1], abs=1e-3)
    assert fleet.core.fleet.devices["small"].update_count


@pytest.mark.parametrize(("training", "message"), [({"proximal": 0.1}, "penalty"), ({"optimiser": "adam"}, "sgd")])
def test_feddc_rejects_settings_that_corrupt_correction(training, message):
    with pytest.raises(covey.CoveyError, match=message):
        create_quadratic_fleet("feddc", [(0, 1)], settings_overrides={"training": training})


def test_labels_are_sampled_in_proportion_to_class_counts():
    assert compute_label_probabilities(CLASS_COUNTS) == pytest.approx([100 / 140, 40 / 140, 0])


def test_teachers_are_weighted_by_class_counts():
    probabilities = np.repeat([[[0.8, 0.1, 0.1]], [[0.2, 0.7, 0.1]]], 3, axis=1)
    targets = compute_soft_targets(compute_class_fractions(CLASS_COUNTS)[:, [0, 1, 2]], probabilities)
    assert targets == pytest.approx(np.array([[0.74, 0.16, 0.1], [0.35, 0.55, 0.1], [0, 0, 0]]))


def test_diversity_loss_penalises_equal_outputs():
    noise = np.array([[0.0], [1.0]])
    # The exponent is minus the mean of 0, 2, 2 and 0.
    assert compute_diversity_loss(noise, np.array([[0.0], [2.0]]))[0] == pytest.approx(np.exp(-1))
    assert compute_diversity_loss(noise, np.ones((2, 1)))[0] == 1


def test_generator_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(6, NOISE_DIMENSION))
    labels = np.arange(6) % 3
    teacher_weights = rng.random((2, 6))
    student = rng.normal(size=(5, 3))
    teachers = rng.normal(size=(2, 5, 3))
    weights = ConditionalGenerator(3, 5, None, rng).weights.astype(float)

    def compute_loss(weights):
        x = ConditionalGenerator(3, 5, weights, rng)(noise, labels)
        distances = np.abs(x @ student - x @ teachers).mean(axis=2)
        cross_entropies = -log_softmax(x @ teachers)[:, np.arange(6), labels]
        return (teacher_weights * (cross_entropies - distances)).sum() / 6 + compute_diversity_loss(noise, x)[0]

    generator = ConditionalGenerator(3, 5, weights, rng)
    direction = rng.normal(size=weights.size)
    x = generator(noise, labels)
    student_gradient, teacher_gradients = compute_hard_sample_logit_gradients(
        x @ student, x @ teachers, teacher_weights, labels
    )
    output_gradient = (
        student_gradient @ student.T
        + np.einsum("ksc,kdc->sd", teacher_gradients, teachers)
        + compute_diversity_loss(noise, x)[1]
    )
    assert generator.compute_gradient(noise, labels, output_gradient) @ direction == pytest.approx(
        estimate_derivative(compute_loss, weights, direction), 1e-4
    )


def test_distillation_to_one_hot_targets_equals_supervised_step(task):
    trainer = task.trainer
    initial_weights = task.model.initial_weights
    rng = np.random.default_rng(0)
    x, y = task.train_samples.get_batch(slice(32), trainer.spec.data)
    trainer.weights[:] = initial_weights
    trainer.compute_gradient(x, y, rng)
    expected = initial_weights - 0.1 * trainer.gradient
    apply_distillation_step(trainer, x, np.eye(10)[y], 0.1, rng)
    assert trainer.weights == pytest.approx(expected, abs=1e-6)


def create_class_pair_shards(task):
    return [task.get_class_shard([label, label + 1]) for label in range(0, 10, 2)]


@pytest.fixture(scope="module")
def trained_fedftg_fleet(task):
    fleet = DigitsFleet(task, {"name": "fedftg"}, create_class_pair_shards(task), training={"steps": 30})
    return fleet.run_until_version(15)


def test_fedftg_learns_digits(task, trained_fedftg_fleet):
    assert task.compute_accuracy(trained_fedftg_fleet.weights) > 0.7


def test_fedftg_generator_produces_requested_classes(task, trained_fedftg_fleet):
    fleet = trained_fedftg_fleet
    rng = np.random.default_rng(0)
    labels = np.arange(100) % 10
    generator = ConditionalGenerator(10, 64, fleet.method_run.builtin_arrays["generator"], rng)
    noise = rng.normal(size=(100, NOISE_DIMENSION))
    images = 8 + 8 * generator(noise, labels).reshape(100, *fleet.spec.data.input_shape)
    predicted_labels = task.trainer.compute_logits(images, fleet.weights).argmax(axis=1)
    assert (predicted_labels == labels).mean() > 0.7


def create_fedftg_fleet_in_second_round(task, run_directory=None):
    """Return a fleet that keeps two teachers, and has buffered four of its second round's five updates."""
    method = {"name": "fedftg", "teachers": 2, "iterations": 1, "input_range": [0, 16]}
    fleet = DigitsFleet(task, method, create_class_pair_shards(task), run_directory)
    run_until_update_count(fleet, 9)
    return fleet


def test_fedftg_keeps_configured_teacher_count_until_round_ends(task):
    fleet = create_fedftg_fleet_in_second_round(task)
    arrays, _ = snapshot_method_state(fleet)
    assert set(arrays) == {"generator", "sum", "teacher/0", "teacher/1", "counts/0", "counts/1"}
    arrays, _ = snapshot_method_state(fleet.run_until_version(2))
    assert set(arrays) == {"generator"}


def test_fedftg_resumes_round_after_restart(task, tmp_path):
    fleet = create_fedftg_fleet_in_second_round(task, tmp_path)
    state = snapshot_method_state(fleet)
    fleet.restart_coordinator()
    assert snapshot_method_state(fleet) == state
    arrays, _ = snapshot_method_state(fleet.run_until_version(2))
    assert set(arrays) == {"generator"}


def test_fedftg_starts_no_iteration_after_time_limit(task):
    methods = [{"name": "fedftg", "tuning_seconds": 1e-9}, {"name": "fedftg", "iterations": 1}, {"name": "fedftg"}]
    time_limited, one_iteration, ten_iterations = (
        DigitsFleet(task, method, create_class_pair_shards(task)).run_until_version(1).weights.tolist()
        for method in methods
    )
    assert time_limited == one_iteration != ten_iterations


def test_fedftg_declares_class_count_disclosure():
    assert PRESETS["fedftg"]().recipe().disclosures == ("class-counts",)


def test_fedftg_needs_public_set_only_without_input_range():
    assert PRESETS["fedftg"]().recipe().needs_public_set
    assert not PRESETS["fedftg"](input_range=(0, 1)).recipe().needs_public_set


def test_fedftg_requires_classifier():
    with pytest.raises(covey.CoveyError, match="classifier"):
        PRESETS["fedftg"]().recipe().check_model(make_quadratic_spec())


def test_fedftg_rejects_batch_norm(task):
    spec = task.model.spec.model_copy(update={"statistics": (TensorSpec(name="running_var", shape=(1,)),)})
    with pytest.raises(covey.CoveyError, match="BatchNorm"):
        PRESETS["fedftg"]().recipe().check_model(spec)


def test_fedftg_rejects_reversed_input_range():
    with pytest.raises(ValueError, match=r"input_range is \[1.0, 0.0\]"):
        PRESETS["fedftg"](input_range=(1, 0))
