"""Rejects a model whose output for one sample in eval mode depends on the other samples in its batch."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coordinator.export.ir.program import make_export_error
from model_runtime.data import Array
from model_runtime.spec import Vector
from model_runtime.torch_backend.determinism import SeededRandomMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.outputs import copy_to_tensor, get_primary_output
from model_runtime.torch_backend.verification import NamedResults, find_mismatch, generate_verification_cases

_BATCH_SIZE = 5
_COPY_COUNT = 2
"""A sample is repeated rather than run alone, because `squeeze` and BatchNorm fail on a batch of one."""
_NOISE_VALUE = 0.125


class _ConstantNoiseMode(SeededRandomMode):
    """Makes a model that samples in eval mode give every row the same noise."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("rand", "randn"):
            return torch.full(args[0], _NOISE_VALUE)
        return super().__torch_dispatch__(func, types, args, kwargs)


def check_batch_independence(model: TorchModel) -> None:
    """Raise `ModelError` unless the first and the last sample of a batch give the same output without the others."""
    *_, (weights, x, y) = generate_verification_cases(model, _BATCH_SIZE)
    x = x[:_BATCH_SIZE].copy()
    model.set_weights(weights)
    if x.dtype.kind == "f":
        # Images often share their maximum, which would hide a division by the batch's maximum.
        rescaled = np.concatenate([x[:1] / 2, x[1:]])
        x = rescaled if np.isfinite(_predict(model, rescaled)).all() else x
    separate_outputs = np.stack([_predict(model, _repeat_sample(x, index))[0] for index in (0, -1)])
    if find_mismatch(model, {"the output": separate_outputs}, _predict_together, weights, x, y):
        model.set_weights(weights)
        raise make_export_error(
            model.user_model.describe_layer(_find_mixing_layer(model, x)),
            "makes the output for one sample depend on the rest of its batch in eval mode, so a score would not hold "
            "for a single prediction.",
            hint="Give BatchNorm track_running_stats=True, or use GroupNorm or LayerNorm; reduce only over axes other "
            "than 0; give recurrent and attention layers batch_first=True.",
        )


def _repeat_sample(x: Array, index: int) -> Array:
    return x[[index] * _COPY_COUNT]


def _predict(model: TorchModel, x: Array) -> Array:
    with model.use_mode(training=False), _ConstantNoiseMode():
        return get_primary_output(model.user_model.module(copy_to_tensor(x))).detach().numpy().astype(np.float32)


def _predict_together(model: TorchModel, weights: Vector, x: Array, y: Array) -> NamedResults:
    model.set_weights(weights)
    return {"the output": _predict(model, x)[[0, -1]]}


def _find_mixing_layer(model: TorchModel, x: Array) -> nn.Module:
    """Return the first layer whose input for sample 0 is the same in both batches while its output differs."""
    calls = zip(_trace_first_sample(model, x), _trace_first_sample(model, _repeat_sample(x, 0)), strict=False)
    for (layer, input_row, output_row), (_, other_input_row, other_output_row) in calls:
        if _is_close(input_row, other_input_row) and not _is_close(output_row, other_output_row):
            return layer
    return model.user_model.module


def _trace_first_sample(model: TorchModel, x: Array) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
    """Yield each layer that takes and returns a batch, with row 0 of its input and output, as the calls return."""
    inputs: dict[nn.Module, Any] = {}
    calls = []

    def copy_first_row(value: Any) -> Tensor | None:
        first = value[0] if isinstance(value, tuple) and value else value
        return first[0].clone() if isinstance(first, Tensor) and first.shape[:1] == x.shape[:1] else None

    def record_input(layer: nn.Module, arguments: Any) -> None:
        inputs[layer] = copy_first_row(arguments)

    def record_call(layer: nn.Module, _: Any, output: Any) -> None:
        calls.append((layer, inputs[layer], copy_first_row(output)))

    with ExitStack() as hooks:
        for layer in model.user_model.module.modules():
            hooks.enter_context(layer.register_forward_pre_hook(record_input))
            hooks.enter_context(layer.register_forward_hook(record_call))
        _predict(model, x)
    for layer, input_row, output_row in calls:
        if input_row is not None and output_row is not None:
            yield layer, input_row, output_row


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), rtol=1e-3, atol=1e-5)
