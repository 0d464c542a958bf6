"""The mixing matrix, which holds each group model's weight in every other group's model, for each layer."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coordinator.methods.count_sketch import NORM_EPSILON
from coordinator.methods.recipe import RunContext
from coordinator.methods.specialists.group_models import get_group_prefix, get_latest_group_weights, list_group_ids
from coordinator.state.builtin_keys import ARRAY_KEYS
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, Vector
from model_runtime.steering import softmax

_LOGITS_KEY = ARRAY_KEYS.reserve("matrix")
_MODEL_AGES_KEY = ARRAY_KEYS.reserve("matrix/ages")
_UNMIXED_WEIGHTS_KEY = ARRAY_KEYS.reserve("unmixed")


def compute_initial_logits(sample_counts: Array, distances: Array, temperature: float) -> Array:
    logits: Array = np.log(sample_counts) - distances / temperature
    return logits


def compute_mixing_weights(logits: Array, model_ages: Array) -> Array:
    """Discount models by age. A group's own model is exempt, or it would decay while members are offline."""
    return softmax(logits - 0.5 * np.log1p(model_ages) * (1 - np.eye(len(model_ages))))


def compute_logit_step(mixing_weights: Array, group_weights: Array, mixed_weights: Array, delta: Array) -> Array:
    """Return the logit update of one group's layer, which favours models along `delta` from `mixed_weights`."""
    differences = group_weights - mixed_weights
    scale = np.linalg.norm(delta) * np.linalg.norm(differences, axis=1).max() + NORM_EPSILON
    step: Array = mixing_weights * (differences @ delta) / scale
    return step


@dataclass(frozen=True)
class GroupMixingMatrix:
    """Stores logits of shape layers x groups x groups, and each group's weights from before mixing."""

    temperature: float
    learning_rate: float

    def initialize_state(self, sample_counts: Array, distances: Array, run: RunContext) -> None:
        logits = compute_initial_logits(sample_counts, distances, self.temperature)
        run.builtin_arrays[_LOGITS_KEY] = np.repeat(logits[None], len(_list_layer_slices(run.spec)), axis=0)
        run.builtin_arrays[_MODEL_AGES_KEY] = np.zeros(len(sample_counts))
        for group_id in list_group_ids(run):
            run.builtin_arrays[_get_unmixed_key(group_id)] = get_latest_group_weights(group_id, run)

    def mix_group_models(
        self, deltas: Mapping[int, Vector], updated_weights: Mapping[int, Vector], run: RunContext
    ) -> dict[int, Vector]:
        """Return every group's next weights, given the mean deltas and new weights of the groups that trained."""
        arrays = run.builtin_arrays
        group_ids = list_group_ids(run)
        layers = _list_layer_slices(run.spec)
        logits = arrays[_LOGITS_KEY].copy()
        mixing_weights = compute_mixing_weights(logits, arrays[_MODEL_AGES_KEY])
        models = _stack_unmixed_weights(group_ids, run)
        for (row, group_id), (layer_index, layer) in itertools.product(enumerate(group_ids), enumerate(layers)):
            if group_id in deltas:
                mixed_weights = get_latest_group_weights(group_id, run)[layer]
                logits[layer_index, row] += self.learning_rate * compute_logit_step(
                    mixing_weights[layer_index, row], models[:, layer], mixed_weights, deltas[group_id][layer]
                )

        is_updated = [group_id in updated_weights for group_id in group_ids]
        arrays[_LOGITS_KEY] = logits
        arrays[_MODEL_AGES_KEY] = np.where(is_updated, 0, arrays[_MODEL_AGES_KEY] + 1)
        arrays |= {_get_unmixed_key(group_id): weights for group_id, weights in updated_weights.items()}

        mixing_weights = compute_mixing_weights(logits, arrays[_MODEL_AGES_KEY]).astype(np.float32)
        models = _stack_unmixed_weights(group_ids, run)
        mixed_layers = [mixing_weights[layer_index] @ models[:, layer] for layer_index, layer in enumerate(layers)]
        return dict(zip(group_ids, np.concatenate(mixed_layers, axis=1), strict=True))


def _get_unmixed_key(group_id: int) -> str:
    return get_group_prefix(group_id) + _UNMIXED_WEIGHTS_KEY


def _stack_unmixed_weights(group_ids: Sequence[int], run: RunContext) -> Array:
    return np.stack([run.builtin_arrays[_get_unmixed_key(group_id)] for group_id in group_ids])


def _list_layer_slices(spec: ModelSpec) -> list[slice]:
    layers = itertools.groupby(spec.trainable, lambda tensor: tensor.name.rpartition(".")[0])
    boundaries = itertools.accumulate((sum(tensor.size for tensor in tensors) for _, tensors in layers), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(boundaries)))
