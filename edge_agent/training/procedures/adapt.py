"""Fine-tunes a model. Every batch is full, since no later step would correct a last step on one or two samples."""

from collections.abc import Iterator

import numpy as np

from edge_agent.training.meta_learning import sample_full_batch
from edge_agent.training.optimisers import create_optimiser_step
from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure, compute_batch_gradient
from fleet_protocol.meta_learning import LEARNED_RATES_KEY
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    rng = np.random.default_rng(plan.seed)
    trained_slice = trainer.spec.get_trained_slice(plan.first_tensor)
    step = create_optimiser_step(plan, trainer.weights[trained_slice], context.base_weights[trained_slice])
    gradient = trainer.gradient[trained_slice]
    learned_rates = context.attachments.get(LEARNED_RATES_KEY)
    rate_factors = None if learned_rates is None else 1 + learned_rates[trained_slice] / plan.learning_rate
    for _ in range(plan.steps):
        loss = compute_batch_gradient(trainer, samples, sample_full_batch(len(samples), plan.batch_size, rng), rng)
        if rate_factors is not None:
            gradient *= rate_factors
        step(gradient)
        yield loss


PROCEDURE = TrainingProcedure(run_steps, supported_attachments=(LEARNED_RATES_KEY,), is_resumable=False)
