"""Distils the group models into the global model on the public set. Each group is a teacher only for its classes."""

from dataclasses import dataclass

import numpy as np

from coordinator.methods.context_helpers import create_numpy_rng, get_server_model
from coordinator.methods.distillation import apply_distillation_step, compute_class_fractions, compute_soft_targets
from coordinator.methods.recipe import RunContext
from coordinator.methods.specialists.group_models import get_served_group_weights, list_group_ids, list_group_members
from coordinator.methods.specialists.similarity import get_embeddings
from coordinator.state.builtin_keys import RUN_NOTE_KEYS
from model_runtime.data import Array
from model_runtime.spec import Vector
from model_runtime.steering import log_softmax, softmax

_DISTILLATION_INTERVAL_ROUNDS = 10
_MAX_SAMPLE_COUNT = 1000
_STEP_COUNT = 50
_LEARNING_RATE = 0.02
_HARD_SAMPLE_FRACTION = 0.25
_HARD_SAMPLE_WEIGHT = 5.0
_LAST_DISTILLATION_ROUND_KEY = RUN_NOTE_KEYS.reserve("distilled_at")


def compute_gated_targets(class_fractions: Array, global_probabilities: Array, group_probabilities: Array) -> Array:
    """Weight each group's prediction by its fraction of the classes that the global model predicts for the sample."""
    return compute_soft_targets(class_fractions @ global_probabilities.T, group_probabilities)


def compute_sampling_probabilities(targets: Array, global_log_probs: Array) -> Array:
    """Return probabilities that favour the samples on which the global model is furthest from its target."""
    divergences = (targets * (np.log(np.maximum(targets, 1e-12)) - global_log_probs)).sum(axis=1)
    sample_weights = np.ones(len(targets))
    hard_sample_count = round(_HARD_SAMPLE_FRACTION * len(targets))
    sample_weights[np.argsort(-divergences)[:hard_sample_count]] = _HARD_SAMPLE_WEIGHT
    return sample_weights / float(sample_weights.sum())


def compute_best_f1_weights(predictions: Array, labels: Array) -> Array:
    """Return groups x classes, with each class's weight on the groups that have its best F1 score.

    Recall would not work, because a model that always predicts one class has perfect recall for it.
    """
    identity = np.eye(predictions.shape[-1])
    predicted = identity[predictions.argmax(axis=-1)]
    actual = identity[labels]
    f1_scores = 2 * (predicted * actual).sum(axis=1) / np.maximum(1, predicted.sum(axis=1) + actual.sum(axis=0))
    return compute_class_fractions(f1_scores == f1_scores.max(axis=0))


@dataclass(frozen=True)
class GatedDistillation:
    """Trains on half of the public set, and keeps the result only if it scores no worse on the other half."""

    has_class_counts: bool
    needs_public_set = True

    def __call__(self, weights: Vector, run: RunContext) -> Vector:
        group_ids = list_group_ids(run)
        last_round = run.builtin_notes.get(_LAST_DISTILLATION_ROUND_KEY, 0.0)
        if not group_ids or run.rounds < last_round + _DISTILLATION_INTERVAL_ROUNDS:
            return weights
        run.builtin_notes[_LAST_DISTILLATION_ROUND_KEY] = run.rounds
        public_samples = get_server_model(run).public_samples
        if len(public_samples) < 2:
            return weights
        rows = np.random.default_rng(0).permutation(len(public_samples))[:_MAX_SAMPLE_COUNT]
        training_rows, validation_rows = np.array_split(rows, 2)
        x, y = public_samples.get_batch(np.sort(training_rows), run.spec.data)
        distilled_weights = self._distil(weights, x, y, run)

        x, y = public_samples.get_batch(np.sort(validation_rows), run.spec.data)
        trainer = get_server_model(run).trainer
        distilled_scores = _compute_scores(trainer.compute_logits(x, distilled_weights), y)
        original_scores = _compute_scores(trainer.compute_logits(x, weights), y)
        return distilled_weights if (distilled_scores >= original_scores).all() else weights

    def _distil(self, weights: Vector, x: Array, y: Array, run: RunContext) -> Vector:
        group_ids = list_group_ids(run)
        trainer = get_server_model(run).trainer
        rng = create_numpy_rng(run)
        global_log_probs = log_softmax(trainer.compute_logits(x, weights))
        group_probabilities = np.array(
            [softmax(trainer.compute_logits(x, get_served_group_weights(group_id, run))) for group_id in group_ids]
        )
        if self.has_class_counts:
            class_counts = np.array([_sum_class_counts(group_id, run) for group_id in group_ids])
            class_fractions = compute_class_fractions(class_counts)
        else:
            class_fractions = compute_best_f1_weights(group_probabilities, y)
        targets = compute_gated_targets(class_fractions, np.exp(global_log_probs), group_probabilities)
        sampling_probabilities = compute_sampling_probabilities(targets, global_log_probs)
        trainer.weights[:] = weights
        for _ in range(_STEP_COUNT):
            batch = rng.choice(len(x), run.batch_size, p=sampling_probabilities)
            apply_distillation_step(trainer, x[batch], targets[batch], _LEARNING_RATE, rng)
        return trainer.weights.copy()


def _sum_class_counts(group_id: int, run: RunContext) -> Array:
    """Sum the members' embeddings, which are their class counts under `ClassDistributionMetric`."""
    member_names = (device.name for device in list_group_members(group_id, run))
    class_counts: Array = get_embeddings(member_names, run).sum(axis=0)
    return class_counts


def _compute_scores(logits: Array, labels: Array) -> Array:
    """Return the accuracy and the mean log-likelihood."""
    log_likelihoods = log_softmax(logits)[np.arange(len(labels)), labels]
    return np.array([(logits.argmax(axis=1) == labels).mean(), log_likelihoods.mean()])
