"""Finds the layers into which the scaling of the features can be folded, and checks that the fold is exact."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coordinator.export.feature_scaling import ScalingFold
from model_runtime.scaling import FeatureScaling
from model_runtime.torch_backend.determinism import SeededRandomMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.outputs import copy_to_tensor, is_multi_output
from model_runtime.torch_backend.verification import generate_verification_cases

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MARKER = 2.0**40
"""No clamp or activation preserves a value this large in both signs, and its integer multiples are exact."""
_VERIFICATION_BATCH_SIZE = 7
_TOLERANCE = 1e-4


def find_scaling_folds(model: TorchModel) -> tuple[ScalingFold, ...]:
    """Return the layers into which the feature scaling can be folded, or `()` if folding would change the output."""
    positive_folds = _find_input_layers(model, _MARKER)
    negative_folds = _find_input_layers(model, -_MARKER)
    folds = tuple(fold for fold in positive_folds if fold in negative_folds)
    return folds if folds and _is_exact(model, folds) else ()


def _find_input_layers(model: TorchModel, marker: float) -> list[ScalingFold]:
    """Return the layers whose inputs are unmodified features, by setting each feature to a multiple of `marker`."""
    module = model.user_model.module
    shape = model.spec.data.input_shape
    feature_count = model.spec.data.feature_count
    feature_numbers = (
        torch.arange(1.0, feature_count + 1).reshape(-1, *[1] * (len(shape) - 1)) if shape else torch.ones(())
    )
    inputs: dict[nn.Module, list[Tensor]] = {}

    def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(layer, []).extend(arguments[:1])

    with ExitStack() as hooks, model.use_mode(training=False):
        for layer in module.modules():
            if _can_fold(layer):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
        try:
            module((feature_numbers * marker).expand(2, *shape).clone())
        except Exception:  # The user's code need not accept such large values.
            return []
    folds = []
    for name, layer in module.named_modules():
        if len(inputs.get(layer, ())) != 1:
            continue
        axis = -1 if isinstance(layer, nn.Linear) else 1
        input_numbers = (inputs[layer][0] / marker).movedim(axis, -1).flatten(0, -2)
        if (input_numbers == input_numbers[0]).all() and torch.isin(input_numbers[0], feature_numbers).all():
            fold = ScalingFold(
                weight_key=f"{name}.weight".lstrip("."),
                bias_key=f"{name}.bias".lstrip("."),
                group_count=getattr(layer, "groups", 1),
                feature_indices=tuple(int(number) - 1 for number in input_numbers[0]),
            )
            folds.append(fold)
    return folds


def _can_fold(layer: nn.Module) -> bool:
    if not {"weight", "bias"} <= dict(layer.named_parameters(recurse=False)).keys():
        return False
    if isinstance(layer, _CONVOLUTIONS):  # Padding with zeros would have to become padding with each feature's mean.
        return layer.padding_mode != "zeros" or not any(layer._reversed_padding_repeated_twice)
    return isinstance(layer, nn.Linear)


def _is_exact(model: TorchModel, folds: tuple[ScalingFold, ...]) -> bool:
    *_, (perturbed_weights, x, _) = generate_verification_cases(model, _VERIFICATION_BATCH_SIZE)
    rng = np.random.default_rng(0)
    feature_count = model.spec.data.feature_count
    mean = rng.uniform(-3, 3, feature_count)
    std = rng.uniform(0.5, 2, feature_count)
    shift, scale = FeatureScaling(mean=mean.tolist(), std=std.tolist()).get_broadcast_arrays(x.ndim - 1)
    names = [name for fold in folds for name in (fold.weight_key, fold.bias_key)]
    parameters = [tensor for _, tensor in model.user_model.module.named_parameters(remove_duplicate=False)]
    if any(sum(tensor is model.user_model.module.get_parameter(name) for tensor in parameters) > 1 for name in names):
        return False  # The tensor is tied to another layer.
    model.set_weights(perturbed_weights)
    state_dict = {name: model.get_named_tensors()[name].detach().numpy() for name in names}
    for fold in folds:
        fold.fold_scaling(state_dict, mean, std)
    expected = _compute_outputs(model, {}, copy_to_tensor(x))
    actual = _compute_outputs(
        model, {name: copy_to_tensor(state_dict[name]) for name in names}, copy_to_tensor(x * scale + shift)
    )
    return all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(actual, expected, strict=True))


def _compute_outputs(model: TorchModel, replacements: dict[str, Tensor], x: Tensor) -> list[Tensor]:
    with model.use_mode(training=False), SeededRandomMode():
        return list(_flatten_tensors(torch.func.functional_call(model.user_model.module, replacements, (x,))))


def _flatten_tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output.float()
    elif is_multi_output(output):
        for part in output.values() if isinstance(output, dict) else output:
            yield from _flatten_tensors(part)
