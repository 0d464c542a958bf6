"""Trains a device's local model alternately on its own samples and on the fleet's consensus for a public set.

The public set is a set of inputs that every device receives, and the consensus is the mean of the other devices'
outputs on it. A public step trains on that set, and a private step on the device's samples.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from edge_agent.training.distillation import FORWARD_PASS_COST
from edge_agent.training.procedures import (
    GradientFunction,
    ProcedureContext,
    Trainer,
    compute_batch_gradient,
    count_min_steps,
    generate_shuffled_batches,
    run_supervised_steps,
)
from fleet_protocol.disclosures import PUBLIC_OUTPUTS
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.distillation_losses import CONSENSUS_KEY, PUBLIC_INPUTS_KEY
from model_runtime.steering import require_extended_trainer

PUBLIC_SET_ATTACHMENTS = (PUBLIC_INPUTS_KEY, CONSENSUS_KEY)
PUBLIC_SET_OPTIONS = ("warm_up_steps", "public_share", "public_batch", "public_rows", "strength")
"""The plan options that every procedure with a public set supports.

`public_share` is the fraction of steps that are public, `public_batch` is their batch size, and `strength` multiplies
their gradient. `public_rows` is the size of the public set.
"""
_TOTAL_STEPS_KEY = "steps-taken"


def get_plan_option(plan: TrainingPlan, name: str) -> float:
    return (plan.options or {})[name]


def is_warm_up_complete(plan: TrainingPlan, context: ProcedureContext) -> bool:
    """Return whether public steps may begin.

    The device counts the steps, so it repeats the warm-up if it loses its local model.
    """
    return (
        _get_total_step_count(context) >= get_plan_option(plan, "warm_up_steps")
        and CONSENSUS_KEY in context.attachments
    )


def run_interleaved_steps(
    trainer: Trainer,
    samples: Samples,
    plan: TrainingPlan,
    context: ProcedureContext,
    compute_public_logit_gradient: Callable[[Array, Array], Array],
    compute_private_gradient: GradientFunction = compute_batch_gradient,
) -> Iterator[float]:
    """Yield the loss of each step. A public step repeats the loss of the last private step.

    `compute_public_logit_gradient` takes the consensus and the logits for a batch of public rows.
    """
    inputs = _get_public_inputs(trainer, context)
    public_fraction = get_plan_option(plan, "public_share")
    consensus = context.attachments[CONSENSUS_KEY].reshape(len(inputs), -1)
    batch_size = min(int(get_plan_option(plan, "public_batch")), len(inputs))
    batch_rng = np.random.default_rng([plan.seed, context.completed_step_count])
    batches = (
        indices
        for indices in generate_shuffled_batches(len(inputs), batch_size, batch_rng)
        if len(indices) == batch_size
    )
    step_indices = itertools.count()
    loss = 0.0

    def compute_gradient(trainer: Trainer, samples: Samples, indices: Array, rng: np.random.Generator) -> float:
        nonlocal loss
        step_index = next(step_indices)
        is_below_minimum = context.completed_step_count + step_index < count_min_steps(plan, context.min_samples)
        if is_below_minimum or int((step_index + 1) * public_fraction) == int(step_index * public_fraction):
            loss = compute_private_gradient(trainer, samples, indices, rng)
        else:
            indices = next(batches)
            require_extended_trainer(trainer).compute_injected_gradient(
                inputs[indices], None, partial(compute_public_logit_gradient, consensus[indices]), rng
            )
            trainer.gradient *= get_plan_option(plan, "strength")
        return loss

    return run_supervised_steps(trainer, samples, plan, context, compute_gradient)


def compute_public_outputs(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> None:
    context.client_state[_TOTAL_STEPS_KEY] = np.array(
        [_get_total_step_count(context) + context.completed_step_count], np.float32
    )
    context.returned_vectors[PUBLIC_OUTPUTS] = (
        require_extended_trainer(trainer).compute_logits(_get_public_inputs(trainer, context)).ravel()
    )


def estimate_mean_step_cost(plan: TrainingPlan, private_step_cost: float = 1.0) -> float:
    """Return the mean relative cost of a step after warm-up, including its part of computing the public outputs."""
    public_fraction = get_plan_option(plan, "public_share")
    public_row_count = get_plan_option(plan, "public_rows")
    public_cost = (
        (1 + FORWARD_PASS_COST) * min(get_plan_option(plan, "public_batch"), public_row_count) / plan.batch_size
    )
    output_cost = FORWARD_PASS_COST * public_row_count / plan.batch_size / plan.steps
    return (1 - public_fraction) * private_step_cost + public_fraction * public_cost + output_cost


def _get_total_step_count(context: ProcedureContext) -> float:
    return float(context.client_state[_TOTAL_STEPS_KEY][0]) if _TOTAL_STEPS_KEY in context.client_state else 0.0


def _get_public_inputs(trainer: Trainer, context: ProcedureContext) -> Array:
    return context.attachments[PUBLIC_INPUTS_KEY].reshape(-1, *trainer.spec.data.input_shape)
