"""Implements Per-FedAvg (Fallah et al. 2020): each local step minimises the loss after adaptation."""

from collections.abc import Iterator

import numpy as np

from edge_agent.training.meta_learning import (
    META_LEARNING_OPTIONS,
    MetaGradientEstimator,
    estimate_meta_step_cost,
    sample_full_batch,
    sample_support_and_query,
)
from edge_agent.training.optimisers import create_optimiser_step
from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    trained_slice = trainer.spec.get_trained_slice(plan.first_tensor)
    estimator = MetaGradientEstimator(trainer, samples, plan, context)
    step = create_optimiser_step(plan, trainer.weights[trained_slice], context.base_weights[trained_slice])
    for step_index in range(context.completed_step_count, plan.steps):
        rng = np.random.default_rng((plan.seed, step_index))
        support, query = sample_support_and_query(len(samples), plan.batch_size, rng)
        hessian_indices = sample_full_batch(len(samples), plan.batch_size, rng)
        result = estimator.compute_meta_gradient(support, query, hessian_indices, rng)
        step(result.weight_gradient)
        yield result.loss


PROCEDURE = TrainingProcedure(
    run_steps, supported_options=META_LEARNING_OPTIONS, estimate_step_cost=estimate_meta_step_cost
)
