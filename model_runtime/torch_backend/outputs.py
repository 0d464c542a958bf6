"""Interprets a module's output, and defines the loss for a model file that has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model_runtime.data import Array
from model_runtime.errors import ModelError

LossFunction = Callable[[Any, Tensor], Tensor]
Shape = tuple[int, ...]


def copy_to_tensor(array: Array) -> Tensor:
    """Return a contiguous copy of `array`.

    NumPy's strides for one channel can look channels-last, which breaks `view`.
    """
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


def get_primary_output(output: Any) -> Tensor:
    """Return the model's only output, or the first of several. Only the user's `loss` receives the others."""
    primary_output = output
    if is_multi_output(output):
        primary_output = next(iter(output.values() if isinstance(output, dict) else output), None)
    if not isinstance(primary_output, Tensor):
        raise ModelError(
            f"The model returns {type(primary_output).__name__}.", hint="Make its forward() return a tensor."
        )
    return primary_output


def is_multi_output(output: Any) -> bool:
    return isinstance(output, tuple | list | dict)


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def find_class_axis(scores: Tensor, label_shape: Shape) -> int | None:
    """Return the axis of `scores` whose removal leaves `label_shape`, ignoring axes of length 1, or `None`."""
    for axis in (scores.dim() - 1, 1) if scores.dim() > 1 else ():
        other_sizes = (*scores.shape[1:axis], *scores.shape[axis + 1 :])
        if scores.shape[axis] >= 2 and squeeze_shape(other_sizes) == squeeze_shape(label_shape):
            return axis
    return None


def compute_default_loss(output: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy for integer labels, and the mean squared error for floating-point targets."""
    if target.is_floating_point():
        return functional.mse_loss(output, target)
    return functional.cross_entropy(output.movedim(find_class_axis(output, tuple(target.shape[1:])) or 1, 1), target)
