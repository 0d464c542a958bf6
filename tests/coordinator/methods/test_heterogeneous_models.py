"""Devices of different architectures, which exchange only their outputs on a public set."""

import logging
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from coordinator.methods.recipe import ClientUpdate
from coordinator.methods.registry import PRESETS
from coordinator.project import Project
from coordinator.state.checkpoint import CANDIDATE_KEY, Checkpoint
from coordinator.state.fleet import Device, Fleet
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import export_model
from covey.fleet.cast import build_fleet
from covey.simulation.simulator import Simulator
from edge_agent.training.client_state import LOCAL_MODEL_KEY
from edge_agent.training.procedures import ProcedureContext, estimate_step_cost, load_procedure
from fleet_protocol.disclosures import PUBLIC_OUTPUTS
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples
from model_runtime.distillation_losses import CONSENSUS_KEY, PUBLIC_INPUTS_KEY, compute_cross_correlation_loss
from tests.support.method_harness import ConstantLogitsModel

UNCORRELATED_LOGITS = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
SPEC = ConstantLogitsModel.spec
ONE_SAMPLE = Samples(np.zeros((1, 1)), np.zeros(1, np.int64))


class ConsensusHarness:
    """A method's parts, with three devices and a public set of `row_count` rows."""

    def __init__(self, method, row_count=1, **options):
        self.recipe = PRESETS[method](**options).recipe()
        self.devices = {name: Device(name=name, sample_count=1, is_online=True) for name in "abc"}
        server_model = SimpleNamespace(public_samples=ONE_SAMPLE.select_rows(np.zeros(row_count, int)))
        self.run = SimpleNamespace(
            fleet=Fleet(self.devices.values()),
            spec=SPEC,
            batch_size=32,
            workbench=server_model,
            builtin_arrays={},
            builtin_notes={},
            tables={},
        )

    def add_outputs(self, name, logits):
        update = ClientUpdate(name, 0, 0, 1, 1, 1, 0.0, np.zeros(2), returned={PUBLIC_OUTPUTS: np.float32(logits)})
        self.recipe.combine.fold(update, 1.0, self.run)

    def plan_job(self, name, step_count=1):
        """Return the plan and the attached vectors of a job for the device `name`."""
        plan = TrainingPlan(steps=step_count, batch_size=32, learning_rate=1.0, seed=0)
        device = self.devices[name]
        return self.recipe.local(plan, device, self.run), self.recipe.attach(device, self.run)


def test_cross_correlation_targets_minus_one_off_diagonal():
    # Both off-diagonal correlations are 0, so each is 1 from its target.
    loss, _ = compute_cross_correlation_loss(UNCORRELATED_LOGITS, UNCORRELATED_LOGITS, 0.0051)
    assert loss == pytest.approx(2 * 0.0051, rel=1e-4)


def test_cross_correlation_ignores_scale_and_offset():
    loss, _ = compute_cross_correlation_loss(3 * UNCORRELATED_LOGITS + 5, UNCORRELATED_LOGITS, 0.0051)
    assert loss == pytest.approx(2 * 0.0051, rel=1e-4)


def test_cross_correlation_penalises_swapped_classes():
    # Both diagonal entries are 1 from their target, and both off-diagonal entries are 2 from theirs.
    loss, _ = compute_cross_correlation_loss(UNCORRELATED_LOGITS, UNCORRELATED_LOGITS[:, ::-1], 0.0051)
    assert loss == pytest.approx(2 + 8 * 0.0051, rel=1e-4)


def test_cross_correlation_gradient_is_finite_for_constant_logits():
    _, gradient = compute_cross_correlation_loss(0 * UNCORRELATED_LOGITS, UNCORRELATED_LOGITS, 0.0051)
    assert np.isfinite(gradient).all()


def test_cross_correlation_gradient_matches_finite_differences():
    logits, consensus, direction = np.random.default_rng(0).standard_normal((3, 9, 4))
    forward_loss, _ = compute_cross_correlation_loss(logits + 1e-6 * direction, consensus, 0.3)
    backward_loss, _ = compute_cross_correlation_loss(logits - 1e-6 * direction, consensus, 0.3)
    _, gradient = compute_cross_correlation_loss(logits, consensus, 0.3)
    assert (gradient * direction).sum() == pytest.approx((forward_loss - backward_loss) / 2e-6)


def test_mutual_kl_targets_mean_of_latest_peer_probabilities():
    harness = ConsensusHarness("mutual-kl", warm_up_steps=0)
    trainer = ConstantLogitsModel()
    for name, probabilities in (("b", [0.5, 0.5]), ("a", [0.01, 0.99]), ("b", [0.9, 0.1]), ("c", [0.3, 0.7])):
        harness.add_outputs(name, np.log(probabilities))
    plan, attached = harness.plan_job("a", step_count=2)
    context = ProcedureContext(trainer.weights, None, attachments=attached)
    steps = load_procedure(plan).run_steps(trainer, ONE_SAMPLE, plan, context)
    next(steps)
    assert trainer.weights == pytest.approx([0.5, -0.5])  # The first step trains on the local sample, of class 0.
    trainer.weights[:] = 0
    next(steps)
    assert -trainer.weights == pytest.approx([0.5 - 0.6, 0.5 - 0.4], abs=1e-6)


def test_fccl_trains_with_adam():
    plan, _ = ConsensusHarness("fccl").plan_job("a")
    assert (plan.optimiser, plan.learning_rate) == ("adam", 0.001)


def test_fccl_trains_on_label_and_two_teachers():
    harness = ConsensusHarness("fccl", warm_up_steps=0, last_teacher=1, own_teacher=1)
    trainer = ConstantLogitsModel()
    harness.add_outputs("b", [1, 0])
    plan, attached = harness.plan_job("a")
    # With these settings the delta equals the negative gradient.
    plan = plan.model_copy(update={"optimiser": "sgd", "learning_rate": 1.0})
    client_state = {}
    for base_weights in np.log([[0.3, 0.7], [0.9, 0.1]]):  # The first job's model remains a teacher in the second.
        trainer.weights[:] = 0
        context = ProcedureContext(base_weights, None, attachments=attached, client_state=client_state)
        list(load_procedure(plan).run_steps(trainer, ONE_SAMPLE, plan, context))
    assert -trainer.weights == pytest.approx([3 * 0.5 - (1 + 0.9 + 0.3), 3 * 0.5 - (0 + 0.1 + 0.7)])


def test_device_ignores_consensus_during_warmup():
    harness = ConsensusHarness("mutual-kl", warm_up_steps=4)
    trainer = ConstantLogitsModel()
    client_state = {}
    predicted_classes = []
    harness.add_outputs("b", [-50, 50])
    plan, attached = harness.plan_job("a", step_count=2)
    for _ in range(3):
        trainer.weights[:] = 0
        context = ProcedureContext(trainer.weights, None, attachments=attached, client_state=client_state)
        list(load_procedure(plan).run_steps(trainer, ONE_SAMPLE, plan, context))
        load_procedure(plan).finish_job(trainer, ONE_SAMPLE, plan, replace(context, completed_step_count=2))
        predicted_classes.append(context.returned_vectors[PUBLIC_OUTPUTS].argmax())
    assert predicted_classes == [0, 0, 1]


def test_fccl_consensus_is_mean_of_peer_logits():
    harness = ConsensusHarness("fccl")
    harness.add_outputs("a", [1, 2])
    harness.add_outputs("b", [3, 4])
    _, attached = harness.plan_job("c")
    assert attached[CONSENSUS_KEY] == pytest.approx([2, 3])


def test_device_gets_no_consensus_after_its_only_peer_leaves():
    harness = ConsensusHarness("fccl")
    harness.add_outputs("a", [1, 2])
    harness.add_outputs("b", [3, 4])
    del harness.run.fleet.member_sample_counts["b"]
    _, attached = harness.plan_job("a")
    assert attached.keys() == {PUBLIC_INPUTS_KEY}


def test_step_cost_includes_public_steps_and_outputs():
    plan, _ = ConsensusHarness("mutual-kl", row_count=960, public_share=0.5).plan_job("a", step_count=100)
    assert 100 * estimate_step_cost(plan) == pytest.approx(50 + 50 * 4 / 3 + 960 / 32 / 3)


def test_oversized_public_set_is_rejected():
    image_spec = SPEC.model_copy(update={"data": SPEC.data.model_copy(update={"input_shape": (4, 128, 128)})})
    with pytest.raises(CoveyError, match="lower public_samples to 256"):
        PRESETS["fccl"]().recipe().check_model(image_spec)


@pytest.mark.parametrize(("public", "message"), [(None, "there is none"), ("test.npz", "would be the test set")])
def test_missing_or_test_public_set_is_rejected(digits, public, message):
    with pytest.raises(CoveyError, match=message):
        Project.load(digits, {"method.name": "mutual-kl", "data.public": public})


LAYERS_BY_FILE = {  # 2,986, 1,210 and 650 weights.
    "model.py": "nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)",
    "dense.py": "nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10)",
    "linear.py": "nn.Flatten(), nn.Linear(64, 10)",
}
MODEL_SOURCE_TEMPLATE = """from torch import nn
class Model(nn.Sequential):
    def forward(self, x): return super().forward(x / 8 - 1)
def build(): return Model({})
"""
MIXED_FLEET_OVERRIDES = {
    "model.smaller": ["dense.py", "linear.py"],
    "data.public": "public.npz",
    "stop.accuracy": None,
    "fleet.step_seconds": 0.01,
    "fleet.group": [{"count": 2}, {"count": 2, "max_weights": 2000}, {"count": 2, "max_weights": 700}],
}


@pytest.fixture(scope="module")
def project_directory(digits_template, tmp_path_factory):
    project_directory = shutil.copytree(digits_template, tmp_path_factory.mktemp("mixed") / "project")
    for name, layers in LAYERS_BY_FILE.items():
        (project_directory / name).write_text(MODEL_SOURCE_TEMPLATE.format(layers))
    train_samples = Samples(**np.load(project_directory / "train.npz"))
    np.savez(project_directory / "public.npz", x=train_samples.x[:500])
    np.savez(project_directory / "train.npz", x=train_samples.x[500:], y=train_samples.y[500:])
    return project_directory


@pytest.fixture(scope="module")
def train_method(project_directory, tmp_path_factory):
    """Return a cached function that trains six devices with skewed classes, and scores them on the test set."""
    test_set = Samples(**np.load(project_directory / "test.npz"))
    with ProcessGroup() as processes:
        project = Project.load(project_directory, MIXED_FLEET_OVERRIDES | {"method.name": "fccl"})
        model = export_model(project, None, tmp_path_factory.mktemp("export"), processes)

    @cache
    def train_method(method):
        fleet = build_fleet(Project.load(project_directory, MIXED_FLEET_OVERRIDES | {"method.name": method}), None)
        checkpoint = Checkpoint.from_initial_weights("0" * 12, model.initial_weights)
        simulator = Simulator(fleet, model, test_set, checkpoint, logging.ERROR)
        while simulator.worker.gradient_count < 6 * 1500:
            simulator.run_next_event()
        local_weights = {
            name: client_state.get_run_vectors("0" * 12)[LOCAL_MODEL_KEY]
            for name, client_state in simulator.worker.client_states.items()
        }
        x, y = test_set.get_batch(slice(None), model.spec.data)
        logits = np.array(
            [
                simulator.worker.get_local_model(name).evaluator.compute_outputs(weights, x)
                for name, weights in local_weights.items()
            ]
        )
        distilled_weights = simulator.core.create_checkpoint().arrays[CANDIDATE_KEY]
        return SimpleNamespace(
            weight_counts=sorted(weights.size for weights in local_weights.values()),
            accuracy=np.mean(logits.argmax(2) == y),
            correlation=np.mean([np.corrcoef(logits[:, :, label]) for label in range(10)]),
            distilled_accuracy=model.evaluate(distilled_weights, test_set).accuracy,
        )

    return train_method


def test_each_device_trains_largest_architecture_that_fits(train_method):
    # The BatchNorm layer adds 17 values: 8 means, 8 variances and a batch counter.
    assert train_method("mutual-kl").weight_counts == [650, 650, 1210, 1210, 2986 + 17, 2986 + 17]


def test_mutual_kl_transfers_classes_between_architectures(train_method):
    result = train_method("mutual-kl")
    assert result.accuracy > train_method("alone").accuracy + 0.2
    assert result.distilled_accuracy > 0.85


def test_fccl_correlates_logits_and_distils_better_global_model(train_method):
    result = train_method("fccl")
    assert 1 - result.correlation < (1 - train_method("alone").correlation) / 2
    assert result.distilled_accuracy > result.accuracy + 0.1 > 0.55


@pytest.mark.full
def test_agents_of_three_architectures_upload_only_outputs(project_directory):
    summary = covey.emulate(
        project_directory, overrides=MIXED_FLEET_OVERRIDES | {"method.name": "mutual-kl", "stop.steps": 5000}
    )
    assert all(device.updates and not device.failures_in_a_row for device in summary.devices)
    assert summary.held_out.personal.accuracy > 0.8
    # The outputs are 500 rows of 10 floats. The weights of the smallest model would add 2,600 bytes.
    assert 20_000 < summary.bytes_up / summary.updates < 22_600
