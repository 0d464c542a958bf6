"""Implements FedMeta (Chen et al. 2018): averages meta-gradients at the job's weights, one for each step.

The update is one descent step along that mean, and contains no adapted weights.
"""

from collections.abc import Iterator

import numpy as np

from edge_agent.training.meta_learning import (
    META_LEARNING_OPTIONS,
    MetaGradientEstimator,
    estimate_meta_step_cost,
    sample_support_and_query,
)
from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure
from fleet_protocol.meta_learning import LEARNED_RATES_KEY, RATES_GRADIENT_KEY
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    rng = np.random.default_rng(plan.seed)
    trained_slice = trainer.spec.get_trained_slice(plan.first_tensor)
    weights = trainer.weights[trained_slice]
    base_weights = context.base_weights[trained_slice]
    estimator = MetaGradientEstimator(trainer, samples, plan, context)
    gradient_sum = np.zeros_like(base_weights)
    learns_rates = RATES_GRADIENT_KEY in (plan.returns or ())
    for step_count in range(1, plan.steps + 1):
        support, query = sample_support_and_query(len(samples), plan.batch_size, rng)
        weights[:] = base_weights
        result = estimator.compute_meta_gradient(support, query, support, rng, include_rate_gradient=learns_rates)
        # The job may end after any step, so each step leaves a complete result.
        gradient = result.weight_gradient
        gradient_sum += gradient + plan.weight_decay * base_weights if plan.weight_decay else gradient
        weights -= plan.learning_rate / step_count * gradient_sum
        if result.rate_gradient is not None:
            mean = context.returned_vectors.get(RATES_GRADIENT_KEY, result.rate_gradient)
            context.returned_vectors[RATES_GRADIENT_KEY] = mean + (result.rate_gradient - mean) / step_count
        yield result.loss


PROCEDURE = TrainingProcedure(
    run_steps,
    supported_attachments=(LEARNED_RATES_KEY,),
    supported_options=META_LEARNING_OPTIONS,
    estimate_step_cost=estimate_meta_step_cost,
    is_resumable=False,
)
