"""Learns from labels and two teachers (Huang et al. 2022): the job's model, and one from before the data changed.

The options `received` and `earlier` are the loss weights of those two teachers. `first_era` is the device's era at its
first job, and `era` is its current era as the coordinator knows it.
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
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.spec import Vector
from model_runtime.steering import require_extended_trainer

_TEACHER_KEY = "earlier-teacher"
_TEACHER_ERA_KEY = "earlier-teacher-era"


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    student = require_extended_trainer(trainer)
    options = plan.options or {}
    temperature = options.get("temperature", 1.0)
    teachers = []
    if options.get("received"):
        teachers.append(TeacherModel(options["received"], context.global_weights))
    if options.get("earlier") and context.era != options.get("first_era", 0):
        teachers.append(TeacherModel(options["earlier"], _get_earlier_teacher(context)))

    def compute_gradient(_: Trainer, samples: Samples, indices: Array, rng: np.random.Generator) -> float:
        return sum(compute_distillation_gradient(student, samples, indices, rng, teachers, temperature))

    return run_supervised_steps(
        trainer, samples, plan, context, compute_gradient if teachers else compute_batch_gradient
    )


def _get_earlier_teacher(context: ProcedureContext) -> Vector:
    """Return the global weights of the first job in this era, which have not learnt from the device's new data."""
    client_state = context.client_state
    if _TEACHER_ERA_KEY not in client_state or client_state[_TEACHER_ERA_KEY][0] != context.era:
        client_state[_TEACHER_KEY] = context.global_weights.copy()
        client_state[_TEACHER_ERA_KEY] = np.array([context.era], np.float32)
    return client_state[_TEACHER_KEY]


def estimate_step_cost(plan: TrainingPlan) -> float:
    options = plan.options or {}
    has_era_changed = options.get("era", 0) != options.get("first_era", 0)
    teacher_count = bool(options.get("received")) + (has_era_changed and bool(options.get("earlier")))
    return estimate_distillation_step_cost(teacher_count)


PROCEDURE = TrainingProcedure(
    run_steps,
    supported_options=("received", "earlier", "temperature", "era", "first_era"),
    estimate_step_cost=estimate_step_cost,
)
