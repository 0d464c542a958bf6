"""Trains in the null space of earlier data (Wang et al. 2021), and saves the input covariance of the current data.

The option `survey` is the number of samples from which to estimate the covariance, or 0 for no estimate. `max_width` is
the largest fan-in of a projected layer, and `project_every` is the number of steps between projections.
"""

from collections.abc import Iterator

import numpy as np

from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure, run_supervised_steps
from fleet_protocol import tensors
from fleet_protocol.disclosures import LAYER_INPUTS
from fleet_protocol.plans import TrainingPlan
from model_runtime import subspaces
from model_runtime.data import Array, Samples
from model_runtime.spec import Vector
from model_runtime.steering import LayerSpec, require_extended_trainer
from model_runtime.subspaces import BASES_KEY

_COVARIANCE_ERA_KEY = "surveyed-era"
_COVARIANCE_BATCH_SIZE = 32


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    """Project the change from the base weights periodically, which by linearity equals projecting every step."""
    losses = run_supervised_steps(trainer, samples, plan, context)
    for step_count, loss in enumerate(losses, context.completed_step_count + 1):
        if BASES_KEY in context.attachments and step_count % _get_int_option(plan, "project_every") == 0:
            _project_weights(trainer, plan, context)
        yield loss


def finish_job(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> None:
    if BASES_KEY in context.attachments and context.completed_step_count % _get_int_option(plan, "project_every"):
        _project_weights(trainer, plan, context)
    # The plan names the last era that the coordinator has processed. Its covariance is kept until it is requested.
    era = _get_int_option(plan, "era")
    client_state = context.client_state
    saved_covariance = (
        client_state[LAYER_INPUTS]
        if _COVARIANCE_ERA_KEY in client_state and client_state[_COVARIANCE_ERA_KEY][0] == era
        else None
    )
    if plan.returns and LAYER_INPUTS in plan.returns:
        context.returned_vectors[LAYER_INPUTS] = (
            np.zeros(plan.returns[LAYER_INPUTS], np.float32) if saved_covariance is None else saved_covariance
        )
    elif context.era != era:
        # The data changed after this job was planned, so no basis protects the old data yet. Discard the update.
        trainer.weights[:] = context.base_weights
    elif _get_int_option(plan, "survey"):
        covariance = _estimate_covariance(
            trainer, samples, plan, max(_get_int_option(plan, "survey"), context.min_samples)
        )
        # Hidden layers' inputs change as the model learns, so the weight of earlier estimates is halved each time.
        client_state[LAYER_INPUTS] = covariance if saved_covariance is None else (saved_covariance + covariance) / 2
        client_state[_COVARIANCE_ERA_KEY] = np.array([era], np.float32)


def _project_weights(trainer: Trainer, plan: TrainingPlan, context: ProcedureContext) -> None:
    weights = trainer.weights[: trainer.spec.trainable_size]
    base_weights = context.base_weights[: trainer.spec.trainable_size]
    bases = subspaces.unpack_bases(context.attachments[BASES_KEY], _select_layers(trainer, plan))
    np.add(base_weights, subspaces.project_to_null_space(weights - base_weights, bases, trainer.spec), out=weights)


def _estimate_covariance(trainer: Trainer, samples: Samples, plan: TrainingPlan, sample_count: int) -> Vector:
    """Return each layer's uncentred input covariance over `sample_count` samples, normalised to a trace of 1."""
    layers = _select_layers(trainer, plan)
    covariances: dict[str, Array] = {
        layer.weight_name: np.zeros((subspaces.get_covariance_dimension(layer),) * 2, np.float32) for layer in layers
    }
    indices = np.random.default_rng(plan.seed).permutation(len(samples))[:sample_count]
    for start in range(0, len(indices), _COVARIANCE_BATCH_SIZE):
        x, _ = samples.get_batch(indices[start : start + _COVARIANCE_BATCH_SIZE], trainer.spec.data)
        for name, bias, rows in require_extended_trainer(trainer).compute_layer_inputs(x):
            if name in covariances:
                inputs = np.column_stack([rows, np.ones(len(rows), np.float32)]) if bias else rows
                covariances[name] += inputs.T @ inputs
    return tensors.concatenate(
        subspaces.pack_lower_triangle(covariance / (np.trace(covariance) or 1)) for covariance in covariances.values()
    )


def _select_layers(trainer: Trainer, plan: TrainingPlan) -> list[LayerSpec]:
    return subspaces.select_layers_by_fan_in(
        require_extended_trainer(trainer).layers, _get_int_option(plan, "max_width")
    )


def _get_int_option(plan: TrainingPlan, name: str) -> int:
    return int((plan.options or {}).get(name, 0))


PROCEDURE = TrainingProcedure(
    run_steps,
    finish_job,
    supported_attachments=(BASES_KEY,),
    supported_options=("era", "survey", "max_width", "project_every", "cost"),
    # The cost depends on the model and the bases, so the coordinator computes it.
    estimate_step_cost=lambda plan: (plan.options or {}).get("cost", 1.0),
)
