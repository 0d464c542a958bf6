"""Converts a model that was trained on standardised features to one that takes raw features, and back.

A layer cannot be added to a `state_dict`, so the scaling is folded into the first layer's weight and bias where that is
exact. Otherwise it is stored under extra keys, which a strict `load_state_dict` rejects, so it cannot be overlooked.
"""

from typing import Any

import numpy as np
from pydantic import Field

from fleet_protocol.data_model import DataModel
from model_runtime.data import Array
from model_runtime.scaling import FeatureScaling

MEAN_KEY = "standardise.mean"
DEVIATION_KEY = "standardise.deviation"
SCALING_NOT_FOLDED_WARNING = (
    "the feature scaling cannot be folded into this model's first layer, so the file has two extra keys. Before "
    f"load_state_dict, pop {MEAN_KEY!r} and {DEVIATION_KEY!r}, and pass (x - mean) / deviation to the module. An .onnx "
    "export includes the scaling"
)


class ScalingFold(DataModel):
    """A linear or convolution layer whose input is the unmodified features."""

    weight_key: str = Field(alias="weight")
    bias_key: str = Field(alias="bias")
    group_count: int = Field(alias="groups")
    feature_indices: tuple[int, ...] = Field(alias="features")
    """The index of the feature in each input, or input channel, of the layer."""

    def fold_scaling(self, state_dict: dict[str, Array], mean: Array, std: Array) -> None:
        """Update `state_dict` so that the layer's output for `x` is its former output for `(x - mean) / std`."""
        weight = state_dict[self.weight_key]
        bias = state_dict[self.bias_key]
        features = np.reshape(self.feature_indices, (self.group_count, 1, -1, 1))
        grouped = weight.reshape(self.group_count, len(weight) // self.group_count, weight.shape[1], -1)
        # The weight is rounded first, so that the bias cancels exactly what the stored weight adds.
        scaled = (grouped / std[features]).astype(weight.dtype)
        state_dict[self.weight_key] = scaled.reshape(weight.shape)
        state_dict[self.bias_key] = (bias - (scaled * mean[features]).sum((2, 3)).ravel()).astype(bias.dtype)

    def unfold_scaling(self, state_dict: dict[str, Array], mean: Array, std: Array) -> None:
        self.fold_scaling(state_dict, -mean, np.ones_like(std))
        self.fold_scaling(state_dict, np.zeros_like(mean), 1 / std)


def store_scaling(
    state_dict: dict[str, Array], scaling: FeatureScaling, folds: tuple[ScalingFold, ...], input_rank: int
) -> None:
    """Fold `scaling` into the layers of `folds` or, if there are none, store it under two extra keys."""
    for fold in folds:
        fold.fold_scaling(state_dict, *_get_mean_and_std(scaling))
    if not folds:
        state_dict[MEAN_KEY], state_dict[DEVIATION_KEY] = scaling.get_broadcast_arrays(input_rank)


def remove_scaling(state_dict: dict[str, Array], scaling: FeatureScaling, folds: tuple[ScalingFold, ...]) -> None:
    """Undo `store_scaling`, for a run that standardises its features itself."""
    for fold in folds:
        fold.unfold_scaling(state_dict, *_get_mean_and_std(scaling))
    state_dict.pop(MEAN_KEY, None)
    state_dict.pop(DEVIATION_KEY, None)


def prepend_scaling_nodes(graph: Any, scaling: FeatureScaling, input_rank: int) -> None:
    """Insert the two nodes that apply `scaling` between the input of the ONNX `graph` and its consumers."""
    from onnx import helper, numpy_helper

    for node in graph.node:
        node.input[:] = ["standardised" if name == "x" else name for name in node.input]
    graph.node.insert(0, helper.make_node("Sub", ["x", MEAN_KEY], ["centred"]))
    graph.node.insert(1, helper.make_node("Div", ["centred", DEVIATION_KEY], ["standardised"]))
    graph.initializer.extend(
        map(numpy_helper.from_array, scaling.get_broadcast_arrays(input_rank), (MEAN_KEY, DEVIATION_KEY), strict=True)
    )


def _get_mean_and_std(scaling: FeatureScaling) -> tuple[Array, Array]:
    """Return the values that devices used, as float64 so that sums lose no precision."""
    mean, std = scaling.get_broadcast_arrays(1)
    return mean.astype(np.float64), std.astype(np.float64)
