"""The update rules of dual-distill, null-space and fedpr, checked against values derived by hand."""

from types import SimpleNamespace

import numpy as np
import pytest

from coordinator.methods.registry import PRESETS
from edge_agent.training.procedures import ProcedureContext, load_procedure
from fleet_protocol.disclosures import LAYER_INPUTS
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import TrainingPlan
from model_runtime import subspaces
from model_runtime.data import Samples
from model_runtime.spec import DataSpec, ModelSpec, TensorSpec
from model_runtime.steering import LayerInput, LayerSpec
from model_runtime.subspaces import BASES_KEY
from tests.support.method_harness import AggregatorHarness, ConstantLogitsModel, make_vector


def create_spec(width=1, **shapes):
    data = DataSpec(input_shape=(width,), input_type="float32", target_shape=(), target_type="int64")
    return ModelSpec(data=data, trainable=tuple(TensorSpec(name=name, shape=shape) for name, shape in shapes.items()))


class ConstantGradientTrainer:
    """A trainer with a constant gradient, and one layer whose inputs are the samples."""

    def __init__(self, spec, constant_gradient, weights=0):
        self.spec = spec
        self.constant_gradient = make_vector(constant_gradient)
        self.gradient = np.zeros(spec.size, np.float32)
        self.weights = np.zeros(spec.size, np.float32) + make_vector(weights)
        bias = "bias" if any(tensor.name == "bias" for tensor in spec.trainable) else None
        self.layers = (LayerSpec("weight", bias, spec.data.input_shape[0]),)

    def compute_gradient(self, x, y, rng):
        self.gradient[:] = self.constant_gradient
        return 0.0

    def compute_layer_inputs(self, x):
        yield LayerInput("weight", self.layers[0].bias_name, x)


def run_job(
    trainer,
    procedure_name,
    options,
    rows=None,
    *,
    published=None,
    client_state=None,
    attached=None,
    era=0,
    **plan_fields,
):
    """Run one job on `rows`, and return its `losses`, its `delta` and its `returned_vectors`."""
    plan_fields = {"steps": 1, "batch_size": 8, "learning_rate": 1} | plan_fields
    plan = TrainingPlan(procedure=procedure_name, options=options, **plan_fields)
    x = np.zeros((3, *trainer.spec.data.input_shape)) if rows is None else np.array(rows, float)
    samples = Samples(x, np.zeros(len(x)))
    base_weights = trainer.weights.copy()
    published = base_weights if published is None else make_vector(published)
    client_state = {} if client_state is None else client_state
    procedure = load_procedure(plan)
    context = ProcedureContext(base_weights, published, 0, attached or {}, client_state, era=era)
    losses = list(procedure.run_steps(trainer, samples, plan, context))
    final_context = ProcedureContext(base_weights, published, plan.steps, attached or {}, client_state, era=era)
    procedure.finish_job(trainer, samples, plan, final_context)
    delta = trainer.weights - base_weights
    return SimpleNamespace(losses=losses, delta=delta, returned_vectors=final_context.returned_vectors)


def run_dual_distill_job(published_probabilities, client_state, era):
    options = {"received": 1, "earlier": 1}
    published = np.log(published_probabilities)
    return run_job(
        ConstantLogitsModel(), "dual-distill", options, published=published, client_state=client_state, era=era
    )


def test_dual_distill_gradient_combines_label_and_two_teachers():
    """The loss is ln 2 + KL((.9, .1) || q) + KL((.3, .7) || q), where q = (.5, .5).

    Its gradient is 3 q - (1, 0) - (.9, .1) - (.3, .7).
    """
    client_state = {}
    run_dual_distill_job([0.3, 0.7], client_state, era=1)
    result = run_dual_distill_job([0.9, 0.1], client_state, era=1)
    assert result.losses == pytest.approx([1.143494], abs=1e-5)
    assert result.delta == pytest.approx([0.7, -0.7], abs=1e-5)


def test_new_era_replaces_earlier_teacher():
    """The published model becomes both teachers, so the first class's gradient is 1.5 - 1 - 0.9 - 0.9."""
    client_state = {}
    run_dual_distill_job([0.3, 0.7], client_state, era=1)
    assert run_dual_distill_job([0.9, 0.1], client_state, era=2).delta == pytest.approx([1.3, -1.3], abs=1e-5)


def test_temperature_softens_teacher_and_scales_its_gradient():
    """At temperature 2, (.9, .1) becomes (.75, .25). A weight of 3 adds 3 * 2 * (.5 - .75) to the label's -.5."""
    options = {"received": 3, "temperature": 2}
    result = run_job(ConstantLogitsModel(), "dual-distill", options, published=np.log([0.9, 0.1]))
    assert result.delta == pytest.approx([2, -2], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "cost"), [({"earlier": 1}, 1), ({"received": 1}, 5 / 3), ({"received": 1, "earlier": 2, "era": 1}, 2)]
)
def test_each_teacher_costs_one_forward_pass(options, cost):
    plan = TrainingPlan(procedure="dual-distill", steps=1, batch_size=1, learning_rate=1, options=options)
    assert load_procedure(plan).estimate_step_cost(plan) == pytest.approx(cost)


NULL_SPACE_OPTIONS = {"era": 0, "survey": 100, "max_width": 3, "project_every": 1}


def upload_covariance(trainer, client_state):
    returns = {LAYER_INPUTS: subspaces.get_lower_triangle_size(trainer.layers[0])}
    result = run_job(trainer, "null-space", NULL_SPACE_OPTIONS, client_state=client_state, era=1, returns=returns)
    return result.returned_vectors[LAYER_INPUTS]


def compute_projected_step(rows, spec, step, threshold_options=(0.05,), project_every=1, **plan_fields):
    """Return a step in the null space of `rows`, after the device has uploaded their covariance."""
    trainer = ConstantGradientTrainer(spec, -make_vector(step))
    client_state = {}
    run_job(trainer, "null-space", NULL_SPACE_OPTIONS, rows, client_state=client_state)
    (covariance,) = subspaces.unpack_covariances(upload_covariance(trainer, client_state), trainer.layers)
    attached = {BASES_KEY: subspaces.pack_bases([subspaces.compute_null_space(covariance, *threshold_options)])}
    options = NULL_SPACE_OPTIONS | {"era": 1, "project_every": project_every}
    return run_job(trainer, "null-space", options, attached=attached, era=1, **plan_fields).delta


@pytest.mark.parametrize("threshold_options", [(0.05,), (0, 10)], ids=["share", "ratio"])
def test_projected_step_preserves_old_outputs(threshold_options):
    """A centred covariance would give (3, 1, 0), which changes the old outputs by 4."""
    step = compute_projected_step([(1, 1, 0), (1, 1, 1)], create_spec(3, weight=(1, 3)), (3, 1, 2), threshold_options)
    assert step == pytest.approx([1, -1, 0], abs=1e-5)


def test_projection_is_applied_after_adam():
    """Adam's first step is (1, 1). Projecting before Adam would give (1, -1), and change the old output by -1."""
    step = compute_projected_step([(1, 2)], create_spec(2, weight=(1, 2)), (3, 1), optimiser="adam")
    assert step == pytest.approx([0.4, -0.2], abs=1e-5)


def test_bias_is_projected_with_weights_and_other_tensors_are_frozen():
    spec = create_spec(2, weight=(1, 2), bias=(1,), scale=(1,))
    assert compute_projected_step([(0, 1), (1, 1)], spec, (2, 3, 1, 5)) == pytest.approx([0, 1, -1, 0], abs=1e-5)


def test_job_that_ends_between_projections_is_projected():
    step = compute_projected_step(
        [(1, 1, 0), (1, 1, 1)], create_spec(3, weight=(1, 3)), (3, 1, 2), project_every=4, steps=6
    )
    assert step == pytest.approx([6, -6, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("fraction", "spans_null_space", "expected"), [(0.15, True, [0, 0, 0, 1]), (0.65, False, [0, 1, 1, 1])]
)
def test_smaller_basis_is_sent(fraction, spans_null_space, expected):
    layer = LayerSpec("weight", None, 4)
    packed = subspaces.pack_bases([subspaces.compute_null_space(np.diag([0.4, 0.3, 0.2, 0.1]), fraction)])
    basis = subspaces.unpack_bases(packed, [layer])[layer]
    assert (packed.size, basis.spans_null_space) == (2 + 4, spans_null_space)
    assert basis.project(np.ones((1, 4)))[0] == pytest.approx(expected)


def test_job_that_detects_new_data_keeps_weights_and_old_covariance():
    trainer = ConstantGradientTrainer(create_spec(2, weight=(1, 2)), (1, 1))
    client_state = {}
    run_job(trainer, "null-space", NULL_SPACE_OPTIONS, [(1, 0)], client_state=client_state)
    result = run_job(trainer, "null-space", NULL_SPACE_OPTIONS, [(0, 1)], client_state=client_state, era=1)
    assert not result.delta.any()
    assert upload_covariance(trainer, client_state).tolist() == [1, 0, 0]


def test_device_without_client_state_uploads_zero_covariance():
    trainer = ConstantGradientTrainer(create_spec(2, weight=(1, 2)), (1, 1))
    assert not upload_covariance(trainer, client_state={}).any()


PROMPT_WEIGHTS = [2, 0, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(("fraction", "step"), [(0.5, [0, 0, 1, 1]), (0.75, [0, 1, 1, 1]), (0.1, [0, 0, 1, 1])])
def test_prompt_is_projected_off_principal_directions_and_head_is_not(fraction, step):
    trainer = ConstantGradientTrainer(create_spec(prompt=(2, 4), head=(1, 2)), -1, [*PROMPT_WEIGHTS, 1, 0])
    assert run_job(trainer, "fedpr", {"free_share": fraction}).delta == pytest.approx([*step, *step, 1, 1], abs=1e-6)


def test_each_layer_prompt_has_its_own_null_space():
    trainer = ConstantGradientTrainer(create_spec(deep_prompts=(3, 1, 2)), -1, [1, 0, 0, 1, 0, 0])
    assert run_job(trainer, "fedpr", {"free_share": 0.5}).delta == pytest.approx([0, 1, 1, 0, 1, 1], abs=1e-6)


def test_server_projects_every_prompt_step_except_first():
    harness = AggregatorHarness("fedpr", initial_weights=PROMPT_WEIGHTS, free_share=0.75)
    harness.run.spec = create_spec(prompt=(2, 4))
    stepped_weights = make_vector(PROMPT_WEIGHTS) + 1
    assert harness.recipe.refine(stepped_weights, harness.run) == pytest.approx(stepped_weights)
    harness.run.version = 1
    assert harness.recipe.refine(stepped_weights, harness.run) - PROMPT_WEIGHTS == pytest.approx(
        [0, 1, 1, 1] * 2, abs=1e-6
    )


@pytest.mark.parametrize(
    ("method", "shapes", "message"),
    [
        ("fedpr", {"weight": (2, 4), "prompt_scale": (4,)}, '"prompt" in its name'),
        ("null-space", {"weight": (2, 1025), "bias": (2,)}, r"raise \[method\] max_width"),
        ("null-space", {f"{index}.weight": (2, 1024) for index in range(17)}, "34 MiB of covariances"),
    ],
)
def test_unsupported_model_is_rejected_with_remedy(method, shapes, message):
    with pytest.raises(CoveyError, match=message):
        PRESETS[method]().recipe().check_model(create_spec(**shapes))
