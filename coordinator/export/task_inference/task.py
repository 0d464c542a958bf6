"""Infers the learning task from the model, its loss, the sample data and the project's settings."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coordinator.export.ir.symbolic_sizes import Shape
from coordinator.export.request import ExportRequest
from coordinator.export.task_inference.sample_data import get_layout_input_shape, standardise_samples, subsample_rows
from coordinator.export.task_inference.targets import (
    PROBE_BATCH_SIZE,
    infer_custom_loss_target,
    infer_default_loss_target,
    infer_reconstruction_target,
    is_integer_valued,
    make_probe_batch,
)
from model_runtime.data import Array, Samples
from model_runtime.errors import ModelError
from model_runtime.layout import Layout
from model_runtime.names import format_name_list
from model_runtime.spec import DataSpec, ElementType
from model_runtime.torch_backend.model_loader import UserModel
from model_runtime.torch_backend.outputs import LossFunction, get_primary_output, is_multi_output, squeeze_shape

_SYNTHETIC_ROW_COUNT = 64


@dataclass(frozen=True)
class LearningTask:
    data_spec: DataSpec
    loss: LossFunction
    samples: Samples
    decision_threshold: float | None
    """The output value above which a single-output classifier predicts class 1."""


def infer_task(user_model: UserModel, request: ExportRequest, all_samples: Samples | None) -> LearningTask:
    samples = None if all_samples is None else subsample_rows(all_samples)
    layout = request.layout
    rng = np.random.default_rng(request.seed % 2**64)
    user_model.set_mode(training=False)
    shape, input_type, vocabulary_size, output = _infer_input(user_model, request, samples)
    scores = get_primary_output(output)
    if scores.shape[:1] != (PROBE_BATCH_SIZE,):
        raise ModelError(
            f"For a batch of {PROBE_BATCH_SIZE} samples the model returns shape {tuple(scores.shape)}.",
            hint="Keep the batch as the first axis; recurrent and attention layers need batch_first=True.",
        )
    if user_model.loss is None and is_multi_output(output):
        raise ModelError("The model returns several values.", hint="Return one tensor, or define loss(output, target).")
    declared_class_count = _get_declared_class_count(request, scores, has_custom_loss=user_model.loss is not None)
    if samples is None:
        x = _generate_inputs(rng, _SYNTHETIC_ROW_COUNT, shape, input_type, vocabulary_size)
        y = (
            x
            if layout.has_input_as_target
            else _generate_targets(rng, tuple(scores.shape[1:]), declared_class_count, layout)
        )
        samples = Samples(x, y, "the synthetic sample")
    if samples.y is samples.x:
        target = infer_reconstruction_target(user_model, output, samples.x, shape)
    elif user_model.loss is None:
        target = infer_default_loss_target(scores, samples, declared_class_count)
    else:
        target = infer_custom_loss_target(user_model, user_model.loss, output, samples, declared_class_count)
    target_shape, target_type, class_count, loss, ignored_labels = target
    if declared_class_count not in (None, class_count):
        setting = (
            f"[data] classes names {declared_class_count}"
            if layout.classes
            else f"[model] classes is {declared_class_count}"
        )
        raise ModelError(
            f"{setting}, but the model's output of shape {tuple(scores.shape[1:])} and the "
            f"targets in {samples.source} make {class_count or 'no'} classes.",
            hint="Correct the setting or the model.",
        )
    data_spec = DataSpec(
        input_shape=shape,
        input_type=input_type,
        target_shape=target_shape,
        target_type=target_type,
        class_count=class_count,
        vocabulary_size=vocabulary_size,
        ignored_labels=ignored_labels,
    )
    (samples if all_samples is None else all_samples).validate(data_spec)
    if request.standardise:
        samples = standardise_samples(samples, data_spec, request)
    has_single_output = class_count == 2 and scores[0].numel() == math.prod(target_shape)
    return LearningTask(data_spec, loss, samples, _infer_decision_threshold(scores) if has_single_output else None)


def _get_declared_class_count(request: ExportRequest, scores: Tensor, *, has_custom_loss: bool) -> int | None:
    name_count = len(request.layout.classes)
    output_shape = tuple(scores.shape[1:])
    if not name_count:
        return request.class_count
    if request.class_count not in (None, name_count):
        raise ModelError(
            f"[model] classes is {request.class_count}, but [data] classes names {name_count}.",
            hint="Remove [model] classes.",
        )
    if name_count not in output_shape and not (name_count == 2 and has_custom_loss and not squeeze_shape(output_shape)):
        raise ModelError(
            f"[data] classes names {name_count} ({format_name_list(request.layout.classes)}), but the model's "
            f"output has shape {output_shape}.",
            hint=f"Give its last layer {name_count} outputs, one for each class.",
        )
    return name_count


def _infer_input(
    user_model: UserModel, request: ExportRequest, samples: Samples | None
) -> tuple[Shape, ElementType, int | None, Any]:
    """Return the first input shape and type that the model accepts, its vocabulary size, and a probe's output."""
    stored_shape = (
        get_layout_input_shape(request.layout) or request.input_shape if samples is None else samples.x.shape[1:]
    )
    if stored_shape is None:
        raise ModelError(
            "The shape of the model's input is unknown.",
            hint="Set [data] test or [model] input_shape, or for tables and images [data] columns or image_size.",
        )
    if request.input_shape is not None and squeeze_shape(request.input_shape) != squeeze_shape(stored_shape):
        raise ModelError(
            f"[model] input_shape is {list(request.input_shape)}, but each x in the data has shape "
            f"{list(stored_shape)}.",
            hint="Correct the setting, or remove it.",
        )
    shapes = (
        [request.input_shape]
        if request.input_shape is not None
        else [stored_shape, (1, *stored_shape), squeeze_shape(stored_shape)]
    )
    types: list[ElementType] = ["float32", "int64"] if samples is None or is_integer_valued(samples.x) else ["float32"]
    if request.input_type is not None:
        if request.input_type not in types:
            raise ModelError(
                "[model] input_type is int64, but x in the sample has fractions.", hint="Correct or remove it."
            )
        types = [request.input_type]
    elif any(isinstance(layer, nn.Embedding) for layer in user_model.module.modules()):
        types.reverse()  # If both types fail, the error for int64 is then the one reported.
    errors = []
    accepted = {}
    for input_type in types:
        for shape in shapes:
            x = make_probe_batch(np.zeros(1) if samples is None else samples.x, shape, input_type)
            try:
                accepted[input_type] = (shape, input_type, *_probe_model(user_model, x))
                break
            except ModelError as error:
                errors.append(error)
        if "float32" in accepted:
            return accepted["float32"]
    if not accepted:
        raise errors[0]
    return accepted["int64"]


class _EmbeddingSizeRecorder(torch.overrides.TorchFunctionMode):
    """Records the size of each embedding table that is indexed by the whole of `x`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x = x
        self.sizes: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is functional.embedding
            and args[0].data_ptr() == self._x.data_ptr()
            and args[0].numel() == self._x.numel()
        ):
            self.sizes.append(len(args[1]))
        return func(*args, **(kwargs or {}))


def _probe_model(user_model: UserModel, x: Tensor) -> tuple[int | None, Any]:
    type_name = str(x.dtype).removeprefix("torch.")
    failure = f"The model does not take {type_name} samples of shape {tuple(x.shape[1:])}, in a batch of {len(x)}"
    with (
        user_model.wrap_user_errors(failure, "Make the data and the model fit, for any batch size."),
        _EmbeddingSizeRecorder(x) as recorder,
    ):
        output = user_model.module(x)
    return min(recorder.sizes, default=None), output


def _generate_inputs(
    rng: np.random.Generator, row_count: int, shape: Shape, input_type: ElementType, vocabulary_size: int | None
) -> Array:
    """Return inputs with few distinct values, repeats and runs of zeros, as real images and padded texts have."""
    size = math.prod(shape)
    levels = rng.integers(0, (vocabulary_size or 2) if input_type == "int64" else 5, (row_count, size))
    levels = np.where(rng.random((row_count, size)) < 0.5, levels, np.roll(levels, 1, axis=1))
    levels[np.arange(size) > rng.integers(size // 2, size + 1, (row_count, 1))] = 0
    levels[:, 0] = np.maximum(levels[:, 0], min(1, (vocabulary_size or 2) - 1))  # An all-padding text has no mean.
    return (levels if input_type == "int64" else levels / 4).astype(input_type).reshape(row_count, *shape)


def _generate_targets(rng: np.random.Generator, output_shape: Shape, class_count: int | None, layout: Layout) -> Array:
    if class_count is None and layout.label and squeeze_shape(output_shape):
        raise ModelError(
            f"The model's output has shape {output_shape} and each sample has one label, but the classes are unknown.",
            hint="Name them in [data] classes, or count them in [model] classes.",
        )
    if class_count is None:
        return rng.random((_SYNTHETIC_ROW_COUNT, *output_shape), dtype=np.float32)
    axis = len(output_shape) - 1 if output_shape[-1:] == (class_count,) else 0
    return rng.integers(0, class_count, (_SYNTHETIC_ROW_COUNT, *output_shape[:axis], *output_shape[axis + 1 :]))


def _infer_decision_threshold(scores: Tensor) -> float:
    """Return 0.5 if `scores` is the output of a sigmoid, and 0 if it is a logit."""
    node: Any = scores.grad_fn
    while node is not None and node.name().startswith(("View", "Squeeze", "Unsqueeze", "Select", "Reshape")):
        node = node.next_functions[0][0]
    return 0.5 if node is not None and node.name().startswith("Sigmoid") else 0.0
