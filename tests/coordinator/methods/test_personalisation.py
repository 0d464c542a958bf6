"""The update rules of the personalisation methods, run through the real procedures and parts."""

from dataclasses import replace

import numpy as np
import pytest

from coordinator.core.aggregation.validation import UpdateValidator
from coordinator.methods.personal.meta_backward import BallProjectionMean, MetaBackward
from coordinator.methods.registry import PRESETS
from edge_agent.core.events import TrainingRequest
from edge_agent.training.job_runner import StepCallback, run_training_job
from edge_agent.training.meta_learning import MetaGradientEstimator, sample_support_and_query
from edge_agent.training.procedures import ProcedureContext, estimate_step_cost, load_procedure
from fleet_protocol import tensors
from fleet_protocol.messages import Job, JobId
from fleet_protocol.meta_learning import (
    HESSIAN_OPTION,
    INNER_RATE_OPTION,
    INNER_STEPS_OPTION,
    LEARNED_RATES_KEY,
    RATES_GRADIENT_KEY,
)
from fleet_protocol.plans import START_WEIGHTS_KEY, TrainingPlan
from model_runtime.data import Samples
from model_runtime.spec import TensorSpec
from tests.coordinator.methods.fleet_operations import (
    run_until_update_count,
)
from tests.support.method_harness import AggregatorHarness, collect_sent_jobs, create_quadratic_fleet, make_vector
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_quadratic_spec

METHODS = ["finetune", "per-fedavg", "fedmeta-maml", "fedmeta-sgd", "meta-backward"]
BASE_PLAN = TrainingPlan(steps=1, batch_size=1, learning_rate=0.1)
TWO_ROWS = Samples(np.zeros(2), np.arange(2.0))
GRADIENT_FUNCTIONS = (lambda w: w, lambda w: 4 * (w - 1))
"""The gradients of w^2 / 2 and 2 (w - 1)^2."""


class GradientFunctionTrainer(QuadraticTrainer):
    """A trainer whose gradient is one of `gradient_functions` of the weights. A row's target is the index."""

    def __init__(self, *gradient_functions, size=1, statistics=()):
        super().__init__(make_quadratic_spec(size, statistics))
        self.gradient_functions = gradient_functions
        self.random_draws = []

    def compute_gradient(self, x, y, rng):
        size = self.gradient.size
        gradient_function = self.gradient_functions[int(y[0]) % len(self.gradient_functions)]
        self.gradient[:] = gradient_function(self.weights[:size].astype(float))
        self.weights[size:] += 1
        self.random_draws.append(rng.random())
        return 1.0


def create_two_loss_trainer():
    """Row 0 has the loss (w - b)' M (w - b) / 2, and row 1 has |w - (0, 2)|^2 / 2."""
    return GradientFunctionTrainer(lambda w: np.array([[2, 1], [1, 3]]) @ (w - [1, 0]), lambda w: w - [0, 2], size=2)


def run_and_decode_job(trainer, plan, weights, attached=None):
    """Run the job, and return what the coordinator decodes: the delta, the statistics and the returned vectors."""
    weights_blob = tensors.encode_weights(make_vector(weights))
    attached_blobs = {name: tensors.encode_weights(make_vector(values)) for name, values in (attached or {}).items()}
    plan = plan.model_copy(update={"attached": {name: blob.ref for name, blob in attached_blobs.items()} or None})
    job = Job(id=JobId(run_id="a" * 12, number=1), version=0, graph=FAKE_GRAPH.ref, weights=weights_blob.ref, plan=plan)
    attachments = {name: blob.data for name, blob in attached_blobs.items()}
    request = TrainingRequest(job, weights_blob.data, attachments=attachments)
    result = run_training_job(trainer, TWO_ROWS, request, StepCallback())
    return UpdateValidator(trainer.spec).decode_payload(result.payload.data, plan)


def create_plan(harness, device_index=0, plan=BASE_PLAN):
    harness.recipe.select(harness.run)
    return harness.recipe.local(plan, harness.devices[device_index], harness.run)


def run_job(harness, device_index, trainer):
    attached = harness.recipe.attach(harness.devices[device_index], harness.run)
    delta, _, returned = run_and_decode_job(trainer, create_plan(harness, device_index), harness.run.weights, attached)
    harness.add_update(device_index, delta, attached=attached, returned=returned)


def compute_personal_weights(harness, trainer):
    tailoring = harness.recipe.personalise(BASE_PLAN, harness.devices[0], harness.run)
    trainer.weights[:] = harness.run.weights
    context = ProcedureContext(harness.run.weights, harness.run.weights, attachments=tailoring.attached)
    list(load_procedure(tailoring.plan).run_steps(trainer, TWO_ROWS, tailoring.plan, context))
    return trainer.weights


def test_fine_tuning_starts_from_global_model_and_leaves_it_unchanged():
    harness = AggregatorHarness("finetune", adapt_steps=3, adapt_rate=0.1)
    trainer = GradientFunctionTrainer(lambda w: 2 * (w - 1))
    assert compute_personal_weights(harness, trainer) == pytest.approx([1 - 0.8**3])
    assert harness.run.weights.tobytes() == bytes(4)


def test_fine_tuning_can_be_limited_to_last_layer():
    harness = AggregatorHarness("finetune", initial_weights=[0, 0], adapt_steps=1, adapt_rate=0.5, last_layer=True)
    trainer = GradientFunctionTrainer(lambda w: w - 1, size=2)
    layers = (TensorSpec(name="first.weight", shape=(1,)), TensorSpec(name="last.weight", shape=(1,)))
    harness.run.spec = trainer.spec = make_quadratic_spec().model_copy(update={"trainable": layers})
    assert compute_personal_weights(harness, trainer) == pytest.approx([0, 0.5])


def test_fine_tuning_does_not_affect_global_model():
    devices = [(0, 1), (1, 2)]
    fine_tuned, baseline = (
        create_quadratic_fleet(name, devices).run(duration_s=10).weights for name in ("finetune", "default")
    )
    assert fine_tuned.tobytes() == baseline.tobytes()


@pytest.mark.parametrize(("order", "expected"), [("hessian-free", [0.52, -0.74]), ("first-order", [0.2, -1.8])])
def test_fedmeta_uploads_gradients_of_adapted_loss(order, expected):
    # At inner learning rates (0.1, 0.2), the support step reaches (0.2, 0.2).
    # There, the query gradient is v = (0.2, -1.8).
    # With the Hessian M, the weights' gradient is v - M (0.02, -0.36). The learning rates' gradient is (2, 1) * v.
    seed = next(seed for seed in range(99) if sample_support_and_query(2, 1, np.random.default_rng(seed))[0] == [0])
    harness = AggregatorHarness("fedmeta-sgd", initial_weights=[0, 0], order=order, adapt_rate=0.1)
    plan = create_plan(harness, plan=BASE_PLAN.model_copy(update={"seed": seed}))
    delta, _, returned = run_and_decode_job(create_two_loss_trainer(), plan, [0, 0], {LEARNED_RATES_KEY: [0, 0.1]})
    assert -delta == pytest.approx(expected, abs=1e-4)
    assert returned[RATES_GRADIENT_KEY] == pytest.approx([0.4, -1.8])


def test_meta_gradient_differentiates_through_inner_steps():
    def compute_loss(weights, rates):
        for _ in range(3):
            weights = weights - rates * trainer.gradient_functions[0](weights)
        return np.sum((weights - [0, 2]) ** 2) / 2

    trainer = GradientFunctionTrainer(lambda w: w**3 + w[::-1] / 2, lambda w: w - [0, 2], size=2)
    weights = np.array([1, 0.5])
    rates = [0.1, 0.2]
    plan = BASE_PLAN.model_copy(update={"options": {INNER_RATE_OPTION: 0.0, INNER_STEPS_OPTION: 3, HESSIAN_OPTION: 1}})
    trainer.weights[:] = weights
    context = ProcedureContext(weights, weights, attachments={LEARNED_RATES_KEY: make_vector(rates)})
    estimator = MetaGradientEstimator(trainer, TWO_ROWS, plan, context)
    batches = np.array([[0], [1], [0]])  # These are the row indices of the support, query and Hessian batches.
    meta_gradient = estimator.compute_meta_gradient(*batches, np.random.default_rng(0), include_rate_gradient=True)
    perturbations = 1e-6 * np.eye(2)
    weight_gradient = [
        (compute_loss(weights + step, rates) - compute_loss(weights - step, rates)) / 2e-6 for step in perturbations
    ]
    rate_gradient = [
        (compute_loss(weights, rates + step) - compute_loss(weights, rates - step)) / 2e-6 for step in perturbations
    ]
    assert meta_gradient.weight_gradient == pytest.approx(weight_gradient, abs=1e-3)
    assert meta_gradient.rate_gradient == pytest.approx(rate_gradient, abs=1e-3)


def test_multi_step_fedmeta_job_averages_gradients_at_fixed_weights():
    plan = create_plan(AggregatorHarness("fedmeta-sgd", adapt_rate=0.1), plan=BASE_PLAN.model_copy(update={"steps": 5}))
    delta, _, returned = run_and_decode_job(GradientFunctionTrainer(lambda w: w), plan, [1])
    assert (delta[0], returned[RATES_GRADIENT_KEY][0]) == pytest.approx((-(0.9**2), -0.9), abs=1e-4)


@pytest.fixture
def stepped_meta_sgd():
    """A fedmeta-sgd harness after one server step, and the learned offsets of its inner learning rates."""
    harness = AggregatorHarness("fedmeta-sgd", initial_weights=[0, 0], server_rate=0.01, adapt_rate=0.1, adapt_steps=1)
    harness.add_update(0, [3, 3], returned={RATES_GRADIENT_KEY: make_vector([2, -5])})
    harness.apply_server_step()
    return harness, harness.recipe.attach(harness.devices[0], harness.run)[LEARNED_RATES_KEY]


def test_meta_sgd_steps_rates_with_weights(stepped_meta_sgd):
    harness, rate_offsets = stepped_meta_sgd
    # The size of Adam's first step does not depend on the gradient's magnitude.
    assert rate_offsets == pytest.approx(harness.run.weights * [-1, 1], rel=1e-4)
    assert harness.run.weights[0] > 0


def test_meta_sgd_device_adapts_with_learned_rates(stepped_meta_sgd):
    harness, rate_offsets = stepped_meta_sgd
    adapted_weights = compute_personal_weights(harness, GradientFunctionTrainer(lambda w: np.ones(2), size=2))
    assert adapted_weights == pytest.approx(harness.run.weights - (0.1 + rate_offsets), abs=1e-6)


@pytest.mark.parametrize(("order", "direction"), [("hessian-free", 0.5103), ("first-order", 0.729)])
def test_per_fedavg_evaluates_hessian_before_inner_step(order, direction):
    # For w^4 / 4 at 1, the inner step reaches 0.9. The gradient there is v = 0.9^3.
    # With the Hessian, the direction is v (1 - 0.1 * 3).
    plan = create_plan(AggregatorHarness("per-fedavg", order=order, adapt_rate=0.1))
    delta, _, _ = run_and_decode_job(GradientFunctionTrainer(lambda w: w**3), plan, [1])
    assert delta / -0.1 == pytest.approx([direction], abs=5e-5)


@pytest.mark.parametrize(("order", "limit"), [("hessian-free", 0.64), ("first-order", 8 / 11)])
def test_per_fedavg_converges_to_minimum_of_adapted_loss(order, limit):
    # Each optimum is weighted by its curvature c times (1 - 0.1 c)^2, or to first order (1 - 0.1 c).
    harness = AggregatorHarness("per-fedavg", sample_counts=(1, 1), order=order, adapt_rate=0.1)
    for _ in range(80):
        deltas = [
            run_and_decode_job(GradientFunctionTrainer(gradient_function), create_plan(harness), harness.run.weights)[0]
            for gradient_function in GRADIENT_FUNCTIONS
        ]
        harness.add_update(0, np.mean(deltas))
        harness.apply_server_step()
    assert harness.run.weights == pytest.approx([limit], abs=1e-4)


def test_hessian_correction_is_clipped_at_discontinuity():
    plan = create_plan(AggregatorHarness("per-fedavg", order="hessian-free", adapt_rate=0.1))
    delta, _, _ = run_and_decode_job(GradientFunctionTrainer(lambda w: 2 + np.sign(w)), plan, [0])
    assert delta == pytest.approx([0], abs=1e-6)


def test_hessian_probes_leave_statistics_unchanged():
    trainer = GradientFunctionTrainer(lambda w: w, statistics=(TensorSpec(name="batches", shape=(1,)),))
    plan = create_plan(AggregatorHarness("per-fedavg", order="hessian-free"))
    _, statistics, _ = run_and_decode_job(trainer, plan, [1, 0])
    assert statistics == [1]


def test_hessian_probes_share_dropout_mask():
    trainer = GradientFunctionTrainer(lambda w: w)
    run_and_decode_job(trainer, create_plan(AggregatorHarness("per-fedavg", order="hessian-free")), [1])
    _, query_draw, forward_probe_draw, backward_probe_draw = trainer.random_draws
    assert forward_probe_draw == backward_probe_draw != query_draw


@pytest.mark.parametrize("method", ["per-fedavg", "fedmeta-maml", "fedmeta-sgd"])
@pytest.mark.parametrize("order", ["first-order", "hessian-free"])
@pytest.mark.parametrize("inner_steps", [1, 3])
def test_estimated_step_cost_equals_gradient_count(method, order, inner_steps):
    trainer = GradientFunctionTrainer(lambda w: w)
    plan = create_plan(AggregatorHarness(method, order=order, inner_steps=inner_steps))
    run_and_decode_job(trainer, plan, [1])
    assert len(trainer.random_draws) == estimate_step_cost(plan)


@pytest.mark.parametrize(
    ("sample_count", "batch_sizes", "distinct_count"), [(1, [1, 1], 1), (5, [2, 3], 5), (99, [32, 32], 64)]
)
def test_support_and_query_are_disjoint_and_not_empty(sample_count, batch_sizes, distinct_count):
    batches = sample_support_and_query(sample_count, 32, np.random.default_rng(0))
    assert [len(batch) for batch in batches] == batch_sizes
    assert len(set(np.concatenate(batches))) == distinct_count


def get_start_weights(harness):
    return [harness.recipe.attach(device, harness.run)[START_WEIGHTS_KEY][0] for device in harness.devices]


def test_meta_backward_projects_onto_shrinking_balls(monkeypatch):
    class FixedRadiiPreset(MetaBackward):
        def recipe(self):
            # The device models start 0.4 from their mean. The fourth radius keeps the cycle from ending in the test.
            return replace(
                super().recipe(), combine=BallProjectionMean(relative_radii=(0.5 / 0.4, 0.25 / 0.4, 0.1 / 0.4, 0))
            )

    monkeypatch.setitem(PRESETS, "fixed-radii", FixedRadiiPreset)
    harness = AggregatorHarness("fixed-radii", sample_counts=(1, 1), adapt_rate=0.1)
    harness.add_update(0, 0.1)
    harness.add_update(1, 0.9)
    harness.apply_server_step()
    for expected in ([0.11, 0.86], [0.235, 0.735], [0.385, 0.585]):
        for index, gradient_function in enumerate(GRADIENT_FUNCTIONS):
            run_job(harness, index, GradientFunctionTrainer(gradient_function))
        harness.apply_server_step()
        assert get_start_weights(harness) == pytest.approx(expected)
    assert harness.run.weights == pytest.approx([0.485])


@pytest.fixture
def meta_backward_after_first_round():
    """A meta-backward harness in whose first round only devices 0 and 1 of three reported."""
    harness = AggregatorHarness("meta-backward", sample_counts=(1, 1, 1), backward_rounds=3)
    harness.add_update(0, -4)
    harness.add_update(1, 4)
    harness.apply_server_step()
    return harness


def test_meta_backward_averages_absent_and_late_devices(meta_backward_after_first_round):
    harness = meta_backward_after_first_round
    assert [create_plan(harness, index).procedure for index in (1, 2)] == ["ascend", "supervised"]
    harness.add_update(2, 100)
    # The radius is 3 / 4 of 4, so the result is the mean of -4, 4 and 3.
    assert harness.apply_server_step() == pytest.approx([1])


def test_meta_backward_rejects_update_for_closed_round(meta_backward_after_first_round):
    assert "closed" in meta_backward_after_first_round.add_update(1, 0, staleness=1)


def test_meta_backward_averages_each_weight_over_devices_that_train_it():
    harness = AggregatorHarness("meta-backward", sample_counts=(1, 1), initial_weights=[0, 0])
    harness.add_update(0, [2, 2])
    harness.add_update(1, [0, 4], offset=1)
    assert harness.apply_server_step() == pytest.approx([2, 3])
    assert harness.recipe.attach(harness.devices[1], harness.run)[START_WEIGHTS_KEY] == pytest.approx([2, 4])


def test_meta_backward_restarts_cycle_after_last_round():
    fleet = create_quadratic_fleet({"name": "meta-backward", "backward_rounds": 2}, [(1, 1), (3, 1)])
    fleet.run(duration_s=100)
    procedures = [job.plan.procedure for (name, _), job in collect_sent_jobs(fleet).items() if name == "0"]
    assert procedures[:6] == ["supervised", "ascend", "ascend"] * 2
    assert fleet.weights == pytest.approx([2], abs=0.05)


@pytest.mark.parametrize(("training", "deadline_s"), [({}, 300), ({"deadline_seconds": 20}, 20)])
def test_slow_device_cannot_delay_round_past_deadline(training, deadline_s):
    fleet = create_quadratic_fleet(
        "meta-backward", [(0, 1), (1, 1000)], step_count=100, settings_overrides={"training": training}
    )
    assert fleet.run(duration_s=deadline_s + 2).core.state.version == 1


@pytest.mark.parametrize("method", METHODS)
def test_state_survives_coordinator_restart(method, tmp_path):
    def train_weights(run_directory):
        """Train for 12 updates. With `run_directory`, restart the coordinator five times."""
        fleet = create_quadratic_fleet(method, [(0.3, 1), (1, 1.31)], run_directory=run_directory)
        for update_count in (1, 2, 5, 8, 12):
            run_until_update_count(fleet, update_count)
            if run_directory:
                expected_state = snapshot_state(fleet.core.create_checkpoint())
                fleet.restart_coordinator()
                assert snapshot_state(fleet.core.create_checkpoint()) == expected_state
        assert not fleet.core.state.rejected_update_count
        return fleet.weights

    def snapshot_state(checkpoint):
        arrays = checkpoint.arrays | {
            name: vector.load_vector() for name, vector in checkpoint.per_device_vectors.items()
        }
        return {name: array.tolist() for name, array in arrays.items()}, checkpoint.state.builtin_notes.get("cycle")

    restarted_weights = train_weights(tmp_path)
    uninterrupted_weights = train_weights(None)
    assert uninterrupted_weights[0] > 0
    # Only a synchronous method is unaffected by the delay of a restart.
    assert restarted_weights == pytest.approx(uninterrupted_weights, rel=1e-6 if method == "meta-backward" else 0.3)
