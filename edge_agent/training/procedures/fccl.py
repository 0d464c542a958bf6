"""Implements FCCL: correlates logits with the fleet's on the public set, and distils two earlier models locally.

The option `off_diagonal` is the weight of the off-diagonal terms of the cross-correlation loss.
"""

from collections.abc import Iterator

import numpy as np

from edge_agent.training.distillation import (
    TeacherModel,
    compute_distillation_gradient,
    estimate_distillation_step_cost,
)
from edge_agent.training.procedures import (
    ProcedureContext,
    Trainer,
    TrainingProcedure,
    compute_batch_gradient,
    run_supervised_steps,
)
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
from model_runtime.distillation_losses import compute_cross_correlation_loss
from model_runtime.steering import require_extended_trainer

_WARMED_MODEL_KEY = "warmed-model"
_TEACHER_OPTIONS = ("last_teacher", "own_teacher")
"""The loss weights of two teachers: the model at the start of the job, and the model after its local warm-up."""


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    if not is_warm_up_complete(plan, context):
        return run_supervised_steps(trainer, samples, plan, context)
    last_loss_weight, local_loss_weight = (get_plan_option(plan, name) for name in _TEACHER_OPTIONS)
    teachers = [TeacherModel(last_loss_weight, context.base_weights)] if last_loss_weight else []
    if local_loss_weight:
        warmed_weights = context.client_state.setdefault(_WARMED_MODEL_KEY, context.base_weights)
        teachers.append(TeacherModel(local_loss_weight, warmed_weights))

    def compute_distilled_gradient(
        trainer: Trainer, samples: Samples, indices: Array, rng: np.random.Generator
    ) -> float:
        return compute_distillation_gradient(
            require_extended_trainer(trainer), samples, indices, rng, teachers
        ).task_loss

    def compute_logit_gradient(consensus: Array, logits: Array) -> Array:
        return compute_cross_correlation_loss(logits, consensus, get_plan_option(plan, "off_diagonal"))[1]

    compute_private_gradient = compute_distilled_gradient if teachers else compute_batch_gradient
    return run_interleaved_steps(trainer, samples, plan, context, compute_logit_gradient, compute_private_gradient)


def estimate_step_cost(plan: TrainingPlan) -> float:
    teacher_count = sum(bool(get_plan_option(plan, name)) for name in _TEACHER_OPTIONS)
    return estimate_mean_step_cost(plan, estimate_distillation_step_cost(teacher_count))


PROCEDURE = TrainingProcedure(
    run_steps,
    compute_public_outputs,
    PUBLIC_SET_ATTACHMENTS,
    (*PUBLIC_SET_OPTIONS, *_TEACHER_OPTIONS, "off_diagonal"),
    estimate_step_cost,
)
