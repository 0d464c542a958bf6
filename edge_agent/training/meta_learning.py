"""Estimates the gradient of the loss after adaptation, using only first-order gradients."""

from dataclasses import dataclass

import numpy as np

from edge_agent.training.procedures import ProcedureContext, Trainer, compute_batch_gradient
from fleet_protocol.meta_learning import HESSIAN_OPTION, INNER_RATE_OPTION, INNER_STEPS_OPTION, LEARNED_RATES_KEY
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.spec import Vector

META_LEARNING_OPTIONS = (INNER_RATE_OPTION, INNER_STEPS_OPTION, HESSIAN_OPTION)

_FINITE_DIFFERENCE_STEP = 0.01
"""The norm of the finite-difference offset.

It is fixed, since a multiple of a small gradient would be lost in rounding.
"""


def estimate_meta_step_cost(plan: TrainingPlan) -> float:
    options = plan.options or {}
    return 1 + options.get(INNER_STEPS_OPTION, 1) * (3 if options.get(HESSIAN_OPTION) else 1)


def sample_full_batch(sample_count: int, batch_size: int, rng: np.random.Generator) -> Array:
    return rng.choice(sample_count, min(sample_count, batch_size), replace=False)


def sample_support_and_query(sample_count: int, batch_size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return two batches of indices, which are disjoint unless `sample_count` is 1.

    With fewer than `2 * batch_size` samples, each batch gets half of them.
    """
    indices = sample_full_batch(sample_count, 2 * batch_size, rng)
    half = len(indices) // 2
    return indices[: max(1, half)], indices[half:]


@dataclass(frozen=True)
class MetaGradient:
    loss: float
    """The loss on the query batch after adaptation."""
    weight_gradient: Vector
    rate_gradient: Vector | None
    """The gradient with respect to the per-weight inner learning rates, if it was requested."""


class MetaGradientEstimator:
    """Adapts the trainer's weights temporarily. The vectors cover only the weights that the plan trains."""

    def __init__(self, trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> None:
        options = plan.options or {}
        trained_slice = trainer.spec.get_trained_slice(plan.first_tensor)
        self._trainer = trainer
        self._samples = samples
        self._weights = trainer.weights[trained_slice]
        self._gradient = trainer.gradient[trained_slice]
        self._statistics = trainer.weights[trained_slice.stop :]
        self._inner_step_count = int(options.get(INNER_STEPS_OPTION, 1))
        self._uses_hessian = bool(options.get(HESSIAN_OPTION))
        inner_rate = options.get(INNER_RATE_OPTION, plan.learning_rate)
        learned_rates = context.attachments.get(LEARNED_RATES_KEY)
        self._rates = inner_rate if learned_rates is None else inner_rate + learned_rates[trained_slice]

    def compute_meta_gradient(
        self,
        support_indices: Array,
        query_indices: Array,
        hessian_indices: Array,
        rng: np.random.Generator,
        *,
        include_rate_gradient: bool = False,
    ) -> MetaGradient:
        """Return the meta-gradient and restore the weights. Only the first batch updates the model's statistics."""
        trajectory = []
        statistics = None
        seed = int(rng.integers(2**32))
        for step in range(self._inner_step_count):
            weights_before = self._weights.copy()
            self._compute_gradient(support_indices, (seed, step))
            trajectory.append((weights_before, self._gradient.copy() if include_rate_gradient else None))
            statistics = self._statistics.copy() if statistics is None else statistics
            self._weights -= self._rates * self._gradient
        loss = self._compute_gradient(query_indices, (seed, self._inner_step_count))
        weight_gradient = self._gradient.copy()
        rate_gradient = np.zeros_like(self._gradient) if include_rate_gradient else None
        for step, (weights, gradient) in reversed(list(enumerate(trajectory))):
            if rate_gradient is not None and gradient is not None:
                rate_gradient -= gradient * weight_gradient
            if self._uses_hessian:
                product = self._compute_hessian_vector_product(
                    self._rates * weight_gradient, weights, hessian_indices, (seed, step)
                )
                # Clip the product, because a finite difference across a ReLU's kink can be arbitrarily large.
                product_norm = float(np.linalg.norm(product))
                max_norm = float(np.linalg.norm(weight_gradient))
                weight_gradient -= product if product_norm <= max_norm else product * (max_norm / product_norm)
        self._weights[:] = trajectory[0][0]
        self._statistics[:] = statistics
        return MetaGradient(loss, weight_gradient, rate_gradient)

    def _compute_hessian_vector_product(
        self, vector: Vector, weights: Vector, indices: Array, seed: tuple[int, int]
    ) -> Vector:
        """Return the Hessian at `weights` times `vector`. Both evaluations use the same batch and dropout masks."""
        norm = float(np.linalg.norm(vector))
        offset = vector / (norm or 1.0) * _FINITE_DIFFERENCE_STEP
        np.add(weights, offset, out=self._weights)
        self._compute_gradient(indices, seed)
        difference = self._gradient.copy()
        np.subtract(weights, offset, out=self._weights)
        self._compute_gradient(indices, seed)
        difference -= self._gradient
        difference *= norm / (2 * _FINITE_DIFFERENCE_STEP)
        return difference

    def _compute_gradient(self, indices: Array, seed: tuple[int, int]) -> float:
        return compute_batch_gradient(self._trainer, self._samples, indices, np.random.default_rng(seed))
