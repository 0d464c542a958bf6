"""Computes knowledge distillation gradients. Each teacher has the student's architecture and different weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from model_runtime.data import Array, Samples
from model_runtime.spec import Vector
from model_runtime.steering import ExtendedTrainer, log_softmax

FORWARD_PASS_COST = 1 / 3
"""The cost of a forward pass, relative to a supervised step.

A step with logit gradient injection makes one extra forward pass.
"""


class TeacherModel(NamedTuple):
    loss_weight: float
    weights: Vector


class DistillationLosses(NamedTuple):
    task_loss: float
    distillation_loss: float
    """The sum over the teachers of loss_weight * temperature^2 * KL(teacher || student)."""


def compute_distillation_gradient(
    student: ExtendedTrainer,
    samples: Samples,
    indices: Array,
    rng: np.random.Generator,
    teachers: Sequence[TeacherModel],
    temperature: float = 1.0,
) -> DistillationLosses:
    """Set `student.gradient` to the gradient of the task loss plus the distillation loss, and return both losses."""
    x, y = samples.get_batch(indices, student.spec.data)
    teacher_outputs = [
        (loss_weight, log_softmax(student.compute_logits(x, weights), temperature)) for loss_weight, weights in teachers
    ]
    distillation_loss = 0.0

    def compute_logit_gradient(logits: Array) -> Array:
        nonlocal distillation_loss
        student_log_probs = log_softmax(logits, temperature)
        logit_gradient = np.zeros_like(logits)
        for loss_weight, teacher_log_probs in teacher_outputs:
            kl_sum = float((np.exp(teacher_log_probs) * (teacher_log_probs - student_log_probs)).sum())
            distillation_loss += loss_weight * temperature**2 * kl_sum / len(x)
            logit_gradient += (
                loss_weight * temperature * (np.exp(student_log_probs) - np.exp(teacher_log_probs)) / len(x)
            )
        return logit_gradient

    task_loss = student.compute_injected_gradient(x, y, compute_logit_gradient, rng)
    return DistillationLosses(task_loss, distillation_loss)


def estimate_distillation_step_cost(teacher_count: int) -> float:
    """Return the relative cost of a step, with a forward pass for each teacher and one for the student's logits."""
    return 1 + FORWARD_PASS_COST * (teacher_count + bool(teacher_count))
