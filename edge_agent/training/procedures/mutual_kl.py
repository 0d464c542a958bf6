"""Implements mutual learning: on the public set, minimises the KL divergence from the peers' mean probabilities."""

from collections.abc import Iterator

from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure, run_supervised_steps
from edge_agent.training.public_distillation import (
    PUBLIC_SET_ATTACHMENTS,
    PUBLIC_SET_OPTIONS,
    compute_public_outputs,
    estimate_mean_step_cost,
    get_plan_option,
    is_warm_up_complete,
    run_interleaved_steps,
)
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.distillation_losses import compute_kl_gradient, sharpen_probabilities


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    if not is_warm_up_complete(plan, context):
        return run_supervised_steps(trainer, samples, plan, context)

    def compute_logit_gradient(consensus: Array, logits: Array) -> Array:
        return compute_kl_gradient(sharpen_probabilities(consensus, get_plan_option(plan, "temperature")), logits)

    return run_interleaved_steps(trainer, samples, plan, context, compute_logit_gradient)


PROCEDURE = TrainingProcedure(
    run_steps,
    compute_public_outputs,
    PUBLIC_SET_ATTACHMENTS,
    (*PUBLIC_SET_OPTIONS, "temperature"),
    estimate_mean_step_cost,
)
