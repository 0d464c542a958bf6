"""Describes a model's inputs, targets and tensors.

All mutable state of a model is one flat float32 vector, its weights: the trainable tensors, followed by the statistics
(buffers that training updates, such as BatchNorm's). Frozen tensors are constants of the graph.
"""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from fleet_protocol.data_model import DataModel

Vector = NDArray[np.float32]
ElementType = Literal["float32", "int64"]

IGNORE_INDEX = -100
"""The label that torch's losses ignore by default."""
VOID_LABEL = 255
"""The label that segmentation masks conventionally use for unlabelled pixels."""


class _FrozenSpec(DataModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class TensorSpec(_FrozenSpec):
    name: str
    """The key in the module's `state_dict`."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class DataSpec(_FrozenSpec):
    """The shapes and dtypes of one sample, without the batch axis."""

    input_shape: tuple[int, ...]
    input_type: ElementType
    target_shape: tuple[int, ...]
    target_type: ElementType
    class_count: int | None = Field(default=None, alias="classes")
    """For a classifier, the number of classes. Labels are in `range(class_count)`."""
    vocabulary_size: int | None = Field(default=None, alias="vocabulary")
    """If the input indexes one embedding table, its size. Tokens are in `range(vocabulary_size)`."""
    ignored_labels: tuple[int, ...] = (IGNORE_INDEX,)
    """Labels that a classifier is neither trained nor evaluated on. They may be outside `range(class_count)`."""

    @property
    def feature_count(self) -> int:
        """The length of a sample's first axis, whose entries are standardised separately. A scalar has one."""
        return self.input_shape[0] if self.input_shape else 1

    def compute_labelled_mask(self, labels: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask with the shape of `labels` that is false at each ignored label."""
        return np.isin(labels, self.ignored_labels if self.class_count else (), invert=True)

    @model_serializer(mode="wrap")
    def _omit_default_ignored_labels(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # An agent that predates `ignored_labels` rejects a spec that contains it, so the default value is omitted.
        fields: dict[str, Any] = serialize(self)
        if self.ignored_labels == (IGNORE_INDEX,):
            fields.pop("ignored_labels", None)
        return fields


class ModelSpec(_FrozenSpec):
    data: DataSpec
    trainable: tuple[TensorSpec, ...]
    statistics: tuple[TensorSpec, ...] = ()

    @cached_property
    def trainable_tensor_sizes(self) -> tuple[int, ...]:
        return tuple(tensor.size for tensor in self.trainable)

    @property
    def trainable_size(self) -> int:
        return sum(self.trainable_tensor_sizes)

    def get_trained_slice(self, first_tensor_index: int) -> slice:
        """Return the slice of the weights that is trained if the tensors before `first_tensor_index` are frozen."""
        return slice(sum(self.trainable_tensor_sizes[:first_tensor_index]), self.trainable_size)

    def find_first_trained_tensor(self, max_weight_count: int) -> int:
        """Return the index of the first tensor of the last layers that fit in `max_weight_count`, or of the last layer.

        The last layers are chosen because they need the shortest backward pass.
        """
        layers = [tensor.name.rpartition(".")[0] for tensor in self.trainable]
        starts = [index for index, layer in enumerate(layers) if not index or layer != layers[index - 1]]
        return next(
            (start for start in starts if sum(self.trainable_tensor_sizes[start:]) <= max_weight_count), starts[-1]
        )

    @property
    def size(self) -> int:
        return self.trainable_size + sum(tensor.size for tensor in self.statistics)

    def get_tensor_views(self, weights: Vector) -> dict[str, Vector]:
        """Return a view of `weights` for each tensor, by name."""
        views = {}
        start = 0
        for tensor in self.trainable + self.statistics:
            views[tensor.name] = weights[start : start + tensor.size].reshape(tensor.shape)
            start += tensor.size
        return views
