"""The embedding that the coordinator stores for each device, and the distances between embeddings."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from coordinator.methods.class_counts import get_class_counts
from coordinator.methods.count_sketch import NORM_EPSILON, compute_count_sketch, normalize_rows
from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS, TABLE_KEYS
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol.plans import GRADIENT_CORRECTION_KEY
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, Vector

_EMBEDDING_DECAY = 0.8
_MAX_EMBEDDING_AGE_ROUNDS = 40
_MAX_UNSKETCHED_LAYER_SIZE = 2**15
_MIN_CLASS_WEIGHT = 0.15
"""The weight of a class whose bias a device does not increase, since the device may still have samples of it."""
_OVERLAP_SMOOTHING = 0.05
"""Shrinks the distance between devices with few common classes towards 1, the uninformative value."""

_EMBEDDING_PREFIX = TABLE_KEYS.reserve("signature/")
_EMBEDDING_HISTORY_KEY = DEVICE_NOTE_KEYS.reserve("signed")
"""The number of updates in the device's embedding, and the round of the last."""


class SimilarityMetric(Protocol):
    cut_heights: ClassVar[tuple[float, ...]]
    """The default heights at which the dendrogram is cut."""
    temperature: ClassVar[float]
    """The distance over which a group's mixing weight falls by a factor of e."""
    min_update_count: ClassVar[int]
    """The number of updates after which an embedding is reliable."""

    def compute_embedding(self, update: ClientUpdate, previous_embedding: Vector | None, run: RunContext) -> Vector: ...

    def compute_distances(self, query_embeddings: Array, reference_embeddings: Array, spec: ModelSpec) -> Array:
        """Return distances as queries x references. The references are a sample of the fleet."""


@dataclass(frozen=True)
class UpdateCosineMetric:
    """The cosine distance between centred updates to the global model's last layer, which every device trains.

    A classifier's updates are compared for each class that both devices have. The distance therefore measures what
    their labels mean, and not which labels they have.
    """

    cut_heights: ClassVar[tuple[float, ...]] = (0.3, 0.6, 0.85)
    temperature: ClassVar[float] = 0.8
    min_update_count: ClassVar[int] = 4

    def compute_embedding(self, update: ClientUpdate, previous_embedding: Vector | None, run: RunContext) -> Vector:
        last_layer = run.spec.get_trained_slice(run.spec.find_first_trained_tensor(0))
        delta = update.delta[last_layer]
        # The gradient correction cancels exactly what distinguishes the device, so its effect is removed.
        if GRADIENT_CORRECTION_KEY in update.attached:
            correction = update.attached[GRADIENT_CORRECTION_KEY][last_layer]
            delta = delta + update.learning_rate * update.effective_steps * correction
        embedding = normalize_rows(delta if _get_comparable_class_count(run.spec) else compute_count_sketch(delta))
        return embedding if previous_embedding is None else _EMBEDDING_DECAY * previous_embedding + embedding

    def compute_distances(self, query_embeddings: Array, reference_embeddings: Array, spec: ModelSpec) -> Array:
        queries = normalize_rows(query_embeddings)
        references = normalize_rows(reference_embeddings)
        if class_count := _get_comparable_class_count(spec):
            cosines = _compute_per_class_cosines(queries, references, class_count)
        else:
            mean = references.mean(axis=0)
            cosines = normalize_rows(queries - mean) @ normalize_rows(references - mean).T
        distances: Array = np.maximum(0, 1 - cosines)
        return distances


def _get_comparable_class_count(spec: ModelSpec) -> int:
    """Return 0 unless the last layer is a classifier's, has biases, and is small enough to store for every device."""
    tensors = spec.trainable[spec.find_first_trained_tensor(0) :]
    class_count = spec.data.class_count
    is_classifier = len(tensors) == 2 and tensors[0].shape[:1] == tensors[1].shape == (class_count,)
    return (class_count or 0) if is_classifier and tensors[0].size <= _MAX_UNSKETCHED_LAYER_SIZE else 0


def _compute_per_class_cosines(queries: Array, references: Array, class_count: int) -> Array:
    """Return the mean cosine of the classes' weight rows, weighted by how much both devices have of each class."""
    embeddings = np.concatenate([queries, references])
    query_rows = slice(len(queries))
    reference_rows = slice(len(queries), None)
    weights = embeddings[:, :-class_count].reshape(len(embeddings), class_count, -1)
    biases = embeddings[:, -class_count:]
    # Along the mean feature, a weight row acts as a bias: it reflects only the device's label distribution.
    mean_feature = normalize_rows(np.einsum("dc,dcf->f", biases[reference_rows], weights[reference_rows]))
    weights = normalize_rows(weights - (weights @ mean_feature)[..., None] * mean_feature)
    # Training increases the biases of the classes that a device has.
    relative_biases = np.maximum(biases, 0) / (np.abs(biases).max(axis=1, keepdims=True) + NORM_EPSILON)
    class_weights = np.sqrt(relative_biases) + _MIN_CLASS_WEIGHT
    reference_class_weights = class_weights[reference_rows]
    weighted_sums = np.einsum("dc,dcf->cf", reference_class_weights, weights[reference_rows])
    mean_weights = weighted_sums / reference_class_weights.sum(axis=0)[:, None]
    residuals = (normalize_rows(weights - mean_weights) * class_weights[..., None]).reshape(len(embeddings), -1)
    class_overlaps = class_weights[query_rows] @ reference_class_weights.T + _OVERLAP_SMOOTHING
    cosines: Array = residuals[query_rows] @ residuals[reference_rows].T / class_overlaps
    return cosines


@dataclass(frozen=True)
class ClassDistributionMetric:
    """The Jensen-Shannon divergence of smoothed class counts, which is at most ln 2."""

    cut_heights: ClassVar[tuple[float, ...]] = (0.1, 0.3)
    temperature: ClassVar[float] = 0.1
    min_update_count: ClassVar[int] = 1

    def compute_embedding(self, update: ClientUpdate, previous_embedding: Vector | None, run: RunContext) -> Vector:
        return get_class_counts(update)

    def compute_distances(self, query_embeddings: Array, reference_embeddings: Array, spec: ModelSpec) -> Array:
        references = _compute_smoothed_distributions(reference_embeddings)
        reference_entropies = _compute_entropy(references)
        divergences = [
            _compute_entropy((query + references) / 2) - (_compute_entropy(query) + reference_entropies) / 2
            for query in _compute_smoothed_distributions(query_embeddings)
        ]
        return np.maximum(0, divergences)


def record_embedding(similarity: SimilarityMetric, update: ClientUpdate, run: RunContext) -> None:
    """Add an update of the global model to its device's embedding. An expired embedding is replaced."""
    key = _EMBEDDING_PREFIX + update.device
    previous_embedding = run.tables[key].load_vector() if _has_recent_embedding(update.device, run) else None
    embedding = similarity.compute_embedding(update, previous_embedding, run)
    run.tables[key] = SpillableVector.from_vector(embedding.astype(np.float32))
    notes = run.fleet.devices[update.device].builtin_notes
    update_count = 1 if previous_embedding is None else notes[_EMBEDDING_HISTORY_KEY][0] + 1
    notes[_EMBEDDING_HISTORY_KEY] = [update_count, run.rounds]


def list_comparable_devices(similarity: SimilarityMetric, run: RunContext) -> list[str]:
    """Return the names of the members whose embeddings are recent and contain enough updates."""
    return [
        name
        for name in sorted(run.fleet.member_sample_counts)
        if _has_recent_embedding(name, run)
        and run.fleet.devices[name].builtin_notes[_EMBEDDING_HISTORY_KEY][0] >= similarity.min_update_count
    ]


def get_embeddings(device_names: Iterable[str], run: RunContext) -> Array:
    return np.array([run.tables[_EMBEDDING_PREFIX + name].load_vector() for name in device_names])


def _has_recent_embedding(device_name: str, run: RunContext) -> bool:
    _, last_round = run.fleet.devices[device_name].builtin_notes.get(_EMBEDDING_HISTORY_KEY, (0, -math.inf))
    return _EMBEDDING_PREFIX + device_name in run.tables and run.rounds - last_round <= _MAX_EMBEDDING_AGE_ROUNDS


def _compute_smoothed_distributions(class_counts: Array) -> Array:
    distributions: Array = (class_counts + 1.0) / (class_counts + 1.0).sum(axis=1, keepdims=True)
    return distributions


def _compute_entropy(probabilities: Array) -> Array:
    entropy: Array = -(probabilities * np.log(probabilities)).sum(axis=-1)
    return entropy
