"""Distils several teachers into the global model on the coordinator, weighting each teacher by class."""

import numpy as np

from model_runtime.data import Array
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.spec import ModelSpec
from model_runtime.steering import softmax


def compute_class_fractions(class_counts: Array) -> Array:
    """Return each teacher's fraction of each class, as teachers x classes. A class with no samples has zeros."""
    totals = class_counts.sum(axis=0)
    fractions: Array = class_counts / np.where(totals > 0, totals, 1)
    return fractions


def compute_soft_targets(teacher_weights: Array, teacher_probabilities: Array) -> Array:
    """Return samples x classes, from weights (teachers x samples) and probabilities (teachers x samples x classes)."""
    targets: Array = np.einsum("ks,ksc->sc", teacher_weights, teacher_probabilities)
    return targets


def apply_distillation_step(
    trainer: GraphTrainer, inputs: Array, soft_targets: Array, learning_rate: float, rng: np.random.Generator
) -> None:
    """Take one gradient descent step on the cross-entropy to `soft_targets`."""
    target_mass = soft_targets.sum(axis=1, keepdims=True)
    trainer.compute_injected_gradient(
        inputs, None, lambda logits: (target_mass * softmax(logits) - soft_targets) / len(inputs), rng
    )
    trainer.weights[: trainer.gradient.size] -= learning_rate * trainer.gradient


def is_classifier(spec: ModelSpec) -> bool:
    """Return whether the model is a classifier with one label for each sample."""
    return bool(spec.data.class_count) and not spec.data.target_shape
