"""Trains a group's model with distillation from the global model, so that it does not forget the other classes.

The option `anchor` is the weight of the distillation loss, between 0 and 1.
"""

from collections.abc import Iterator

import numpy as np

from edge_agent.training.distillation import (
    TeacherModel,
    compute_distillation_gradient,
    estimate_distillation_step_cost,
)
from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure, run_supervised_steps
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.steering import require_extended_trainer


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    """Minimise (1 - anchor) * task loss + anchor * cross-entropy with the global model's predictions."""
    model = require_extended_trainer(trainer)
    anchor = (plan.options or {})["anchor"]
    teacher = TeacherModel(anchor / (1 - anchor), context.global_weights)

    def compute_gradient(_: Trainer, samples: Samples, indices: Array, rng: np.random.Generator) -> float:
        loss = compute_distillation_gradient(model, samples, indices, rng, [teacher]).task_loss
        model.gradient *= 1 - anchor
        return loss

    return run_supervised_steps(trainer, samples, plan, context, compute_gradient)


PROCEDURE = TrainingProcedure(
    run_steps, supported_options=("anchor",), estimate_step_cost=lambda _: estimate_distillation_step_cost(1)
)
