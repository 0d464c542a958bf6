"""Infers the shape and type of a model's target, its class count and its loss."""

from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coordinator.export.ir.symbolic_sizes import Shape
from coordinator.export.task_inference.ignored_labels import find_ignored_labels
from model_runtime.data import Array, Samples
from model_runtime.errors import ModelError
from model_runtime.spec import IGNORE_INDEX, ElementType
from model_runtime.torch_backend.model_loader import UserModel
from model_runtime.torch_backend.outputs import (
    LossFunction,
    compute_default_loss,
    copy_to_tensor,
    find_class_axis,
    get_primary_output,
    squeeze_shape,
)

PROBE_BATCH_SIZE = 3


class InferredTarget(NamedTuple):
    shape: Shape
    element_type: ElementType
    class_count: int | None
    loss: LossFunction
    ignored_labels: tuple[int, ...] = (IGNORE_INDEX,)


def is_integer_valued(array: Array) -> bool:
    return array.dtype.kind != "f" or bool((array == np.rint(array)).all())


def make_probe_batch(array: Array, shape: Shape, element_type: ElementType) -> Tensor:
    return copy_to_tensor(np.resize(array[:PROBE_BATCH_SIZE], (PROBE_BATCH_SIZE, *shape)).astype(element_type))


def infer_reconstruction_target(user_model: UserModel, output: Any, x: Array, shape: Shape) -> InferredTarget:
    """Infer the target of an autoencoder, which is not a classifier even if its features are integers."""
    if user_model.loss is not None:
        _probe_loss(user_model, user_model.loss, output, make_probe_batch(x, shape, "float32"), nullcontext())
        return InferredTarget(shape, "float32", None, user_model.loss)
    output_shape = tuple(get_primary_output(output).shape[1:])
    if squeeze_shape(output_shape) != squeeze_shape(shape):
        raise ModelError(
            f"With no labels, the model must reconstruct its input of shape {shape}, but its output has shape "
            f"{output_shape}.",
            hint="Set [data] label or classes, make the model return that shape, or define loss(output, target).",
        )
    return InferredTarget(output_shape, "float32", None, compute_default_loss)


def infer_default_loss_target(scores: Tensor, samples: Samples, declared_class_count: int | None) -> InferredTarget:
    output_shape = tuple(scores.shape[1:])
    stored_shape = samples.y.shape[1:]
    axis = find_class_axis(scores, stored_shape)
    if axis is not None and is_integer_valued(samples.y):
        if (
            axis != 1
            and find_class_axis(scores.movedim(1, -1), stored_shape) == axis
            and len(squeeze_shape(output_shape)) > 1
        ):
            raise ModelError(
                f"The model's output has shape {output_shape}, and either end could hold the classes.",
                hint="Define loss(output, target) in the model file.",
            )
        label_shape = (*output_shape[: axis - 1], *output_shape[axis:])
        return InferredTarget(label_shape, "int64", scores.shape[axis], compute_default_loss)
    if squeeze_shape(output_shape) != squeeze_shape(stored_shape):
        suffix = "" if is_integer_valued(samples.y) else ", with fractions"
        raise ModelError(
            f"The model's output has shape {output_shape} and each y in {samples.source} has shape "
            f"{stored_shape}{suffix}. "
            "A classifier needs integer labels, and a regression needs targets of the output's shape.",
            hint="Change one of them, or define loss(output, target).",
        )
    if declared_class_count is not None:
        raise ModelError(
            f"[model] classes is {declared_class_count}, but the model's output has shape {output_shape}.",
            hint="Give the model one output for each class and the data one label for each sample, or define "
            "loss(output, target).",
        )
    return InferredTarget(output_shape, "float32", None, compute_default_loss)


def infer_custom_loss_target(
    user_model: UserModel, loss: LossFunction, output: Any, samples: Samples, declared_class_count: int | None
) -> InferredTarget:
    """Return the first shape and type of the target that the custom `loss` accepts."""
    scores = get_primary_output(output)
    stored_shape = samples.y.shape[1:]
    has_output_shape = squeeze_shape(tuple(scores.shape[1:])) == squeeze_shape(stored_shape)
    axis = find_class_axis(scores, stored_shape) if is_integer_valued(samples.y) else None
    shapes = [stored_shape, squeeze_shape(stored_shape)]
    if has_output_shape:  # Avoid pairing (B, 1) with (B,), unless the loss itself reshapes one of them.
        shapes = [tuple(scores.shape[1:]), *shapes, (*stored_shape, 1)]
    elif axis is not None:
        shapes.reverse()
    types: list[ElementType] = ["float32"]
    if is_integer_valued(samples.y):
        types.insert(0 if samples.y.dtype.kind != "f" else 1, "int64")
    has_one_label = not squeeze_shape(stored_shape)
    # Samples without a label never reach the loss, so it need not accept them.
    probe_labels = np.where(samples.y == IGNORE_INDEX, 0, samples.y) if has_one_label else samples.y
    shape, target_type = _find_accepted_target(user_model, loss, output, probe_labels, shapes, types)
    non_class_target = InferredTarget(shape, target_type, None, loss)
    if axis is None and not (
        has_output_shape and is_integer_valued(samples.y) and (has_one_label or declared_class_count)
    ):
        return non_class_target
    class_count = 2 if axis is None else scores.shape[axis]
    ignored_labels = find_ignored_labels(
        loss, output, make_probe_batch(probe_labels, shape, target_type), samples.y, class_count
    )
    is_out_of_range = ((samples.y < 0) | (samples.y >= class_count)) & np.isin(samples.y, ignored_labels, invert=True)
    if is_out_of_range.any():
        if axis is None and not np.isin(probe_labels, (0, 1, *ignored_labels)).all():
            return non_class_target
        if axis is not None and declared_class_count is None:
            out_of_range_labels = samples.y[is_out_of_range.reshape(len(samples), -1).any(1)]
            with suppress(ModelError):  # A loss that learns from such targets does not treat them as classes.
                _probe_loss(
                    user_model, loss, output, make_probe_batch(out_of_range_labels, shape, target_type), nullcontext()
                )
                return non_class_target
    if has_one_label:
        ignored_labels = tuple(sorted({IGNORE_INDEX, *ignored_labels}))
    return InferredTarget(shape, target_type, class_count, loss, ignored_labels)


def _find_accepted_target(
    user_model: UserModel, loss: LossFunction, output: Any, y: Array, shapes: list[Shape], types: list[ElementType]
) -> tuple[Shape, ElementType]:
    errors = []
    # If a loss broadcasts for every target shape, as a ranking loss may, the broadcast is intended.
    for guard, shape, target_type in product((_BroadcastGuard, nullcontext), shapes, types):
        try:
            _probe_loss(user_model, loss, output, make_probe_batch(y, shape, target_type), guard())
            return shape, target_type
        except ModelError as error:
            errors.append(error)
    raise errors[len(errors) // 2]


class _BroadcastGuard(torch.overrides.TorchFunctionMode):
    """Raises `ValueError` if (B, 1) and (B,) would broadcast to (B, B), which is a common silent bug in a loss."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        shapes = {arg.shape for arg in args[:2] if isinstance(arg, Tensor) and arg.shape[:1] == (PROBE_BATCH_SIZE,)}
        if len(shapes) == 2 and (name in ("add", "sub", "mul", "div", "eq") or name.endswith("_loss")):
            first, second = shapes
            if first.numel() == second.numel() and len(first) != len(second):
                raise ValueError(f"shapes {tuple(first)} and {tuple(second)} would broadcast")
        return func(*args, **(kwargs or {}))


def _probe_loss(
    user_model: UserModel, loss: LossFunction, output: Any, y: Tensor, guard: AbstractContextManager[Any]
) -> None:
    type_name = str(y.dtype).removeprefix("torch.")
    failure = f"loss(output, target) fails on {type_name} targets of shape {tuple(y.shape[1:])}"
    with user_model.wrap_user_errors(failure, "Make the loss fit the model's output and the data."):
        with guard:
            value = loss(output, y)
        if not isinstance(value, Tensor) or value.numel() != 1:
            description = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ModelError(
                f"loss(output, target) returns {description}.", hint="Return the batch's mean as a scalar tensor."
            )
        if value.requires_grad and get_primary_output(output).requires_grad:
            # Some losses reject a target type only in the backward pass.
            torch.autograd.grad(value, get_primary_output(output), retain_graph=True, allow_unused=True)
