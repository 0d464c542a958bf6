"""Implements local optimisers on flat vectors, with torch's update rules. Each job starts with new optimiser state."""

import math
from collections.abc import Callable

import numpy as np

from fleet_protocol.plans import TrainingPlan
from model_runtime.spec import Vector

OptimiserStep = Callable[[Vector], None]
"""Updates the weights in place from a gradient, which it overwrites as scratch space."""

_ADAM_BETAS = (0.9, 0.999)
_ADAM_EPSILON = 1e-8
_BLOCK_SIZE = 2**15
"""An update makes several passes over the weights, and a block of this size stays in the CPU cache between them."""


def create_optimiser_step(plan: TrainingPlan, weights: Vector, proximal_centre: Vector) -> OptimiserStep:
    """Return a step function for `weights`. The proximal term uses the current value of `proximal_centre`."""
    blocks = [slice(start, start + _BLOCK_SIZE) for start in range(0, len(weights), _BLOCK_SIZE)]
    block_steps = [(block, _create_block_step(plan, weights[block], proximal_centre[block])) for block in blocks]

    def step(gradient: Vector) -> None:
        for block, block_step in block_steps:
            block_step(gradient[block])

    return step


def _create_block_step(plan: TrainingPlan, weights: Vector, proximal_centre: Vector) -> OptimiserStep:
    base_step = _create_adam_step(plan, weights) if plan.optimiser == "adam" else _create_sgd_step(plan, weights)
    if not plan.weight_decay and not plan.proximal:
        return base_step
    # The extra gradient is decay * w + proximal * (w - centre). Its constant part is computed once, which also
    # copies the centre: a centre that aliased the live weights would make the proximal term zero.
    proximal_offset = plan.proximal * proximal_centre
    total_decay = plan.weight_decay + plan.proximal

    def step(gradient: Vector) -> None:
        gradient += total_decay * weights - proximal_offset
        base_step(gradient)

    return step


def _create_sgd_step(plan: TrainingPlan, weights: Vector) -> OptimiserStep:
    velocity = np.zeros_like(weights) if plan.momentum else None

    def step(gradient: Vector) -> None:
        if velocity is not None:
            np.multiply(velocity, plan.momentum, out=velocity)
            np.add(velocity, gradient, out=velocity)
        np.multiply(gradient if velocity is None else velocity, plan.learning_rate, out=gradient)
        np.subtract(weights, gradient, out=weights)

    return step


def _create_adam_step(plan: TrainingPlan, weights: Vector) -> OptimiserStep:
    beta1, beta2 = _ADAM_BETAS
    # These are torch's two moments, each divided by (1 - beta). Moving that factor to the bias correction saves a pass.
    first_moment = np.zeros_like(weights)
    second_moment = np.zeros_like(weights)
    step_count = 0

    def step(gradient: Vector) -> None:
        nonlocal first_moment, second_moment, step_count
        step_count += 1
        first_correction = (1 - beta1) / (1 - beta1**step_count)
        second_correction = math.sqrt((1 - beta2) / (1 - beta2**step_count))
        first_moment *= beta1
        first_moment += gradient
        second_moment *= beta2
        second_moment += np.square(gradient, out=gradient)
        np.sqrt(second_moment, out=gradient)
        gradient += _ADAM_EPSILON / second_correction
        np.divide(first_moment, gradient, out=gradient)
        gradient *= plan.learning_rate * first_correction / second_correction
        np.subtract(weights, gradient, out=weights)

    return step
