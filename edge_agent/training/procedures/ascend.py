"""Performs gradient ascent on the loss, for Meta-Backward (Elgabli et al. 2021)."""

from functools import partial

import numpy as np

from edge_agent.training.procedures import Trainer, TrainingProcedure, compute_batch_gradient, run_supervised_steps
from model_runtime.data import Array, Samples


def _compute_negated_gradient(trainer: Trainer, samples: Samples, indices: Array, rng: np.random.Generator) -> float:
    loss = compute_batch_gradient(trainer, samples, indices, rng)
    np.negative(trainer.gradient, out=trainer.gradient)
    return loss


PROCEDURE = TrainingProcedure(partial(run_supervised_steps, compute_gradient=_compute_negated_gradient))
