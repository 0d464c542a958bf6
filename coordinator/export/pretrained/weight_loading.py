"""Applies `[model] weights` and `fresh`. Every tensor of the module and of the file must be accounted for."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from coordinator.export.pretrained.name_patterns import NamePatterns
from coordinator.export.pretrained.warm_start import WarmStart
from coordinator.export.pretrained.weight_file import read_weights
from coordinator.export.request import ExportRequest
from coordinator.export.task_inference.task import LearningTask
from model_runtime.errors import ModelError
from model_runtime.names import format_name_list
from model_runtime.scaling import FeatureScaling
from model_runtime.torch_backend.model_loader import UserModel

_WRAPPER_NAMES = ("module", "_orig_mod")
"""`DataParallel` and `torch.compile` insert these components into `state_dict` keys."""
_BATCH_COUNTER_NAME = "num_batches_tracked"
"""Older files lack this buffer, and torch loads them without it."""
StateDict = dict[str, Tensor]


def load_pretrained_weights(
    user_model: UserModel, task: LearningTask, file: Path, request: ExportRequest
) -> tuple[set[int], FeatureScaling | None]:
    """Load `file` into the module. Return the ids of the loaded tensors, and the scaling that the run must keep."""
    module = user_model.module
    model_state = {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    file_state, metadata = read_weights(file, standardise=request.standardise)
    file_state = max(_generate_renamings(file_state, module), key=lambda state: _count_matches(state, model_state))
    fresh_patterns = NamePatterns("fresh", request.fresh_patterns, [*model_state, *file_state])
    file_state = {key: value for key, value in file_state.items() if not fresh_patterns.match_names(key)}
    scaling = None
    if metadata:
        warm_start = WarmStart(user_model, task, request, metadata, file_state)
        warm_start.check_columns()
        scaling = warm_start.get_scaling()
        file_state |= warm_start.map_classes()
    # The file needs only one of a tied tensor's keys.
    loaded_ids = {id(model_state[key]) for key in file_state if key in model_state}
    missing = [
        key
        for key in model_state
        if id(model_state[key]) not in loaded_ids
        and not fresh_patterns.match_names(key)
        and not key.endswith(_BATCH_COUNTER_NAME)
    ]
    unexpected = [key for key in file_state if key not in model_state]
    mismatched = [key for key in file_state if key in model_state and file_state[key].shape != model_state[key].shape]
    if missing or unexpected or mismatched:
        shapes = (
            f"{key} is {list(file_state[key].shape)} and not {list(model_state[key].shape)}" for key in mismatched
        )
        errors = {
            "it lacks ": format_name_list(missing),
            "the model has no ": format_name_list(unexpected),
            "its ": format_name_list(shapes),
        }
        summary = "; ".join(text + names for text, names in errors.items() if names)
        raise ModelError(
            f"{file.name} does not fit the model: {summary}.",
            hint=_suggest_fresh_patterns(
                [*missing, *unexpected, *mismatched], [*model_state, *file_state], request.fresh_patterns
            ),
        )
    if not file_state:
        raise ModelError(
            f"[model] fresh leaves nothing to take from {file.name}.", hint="Narrow it, or remove weights."
        )
    for key, value in file_state.items():
        if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_complex():
            raise ModelError(f"{key} in {file.name} is not a dense tensor of real numbers.", hint="Save it as float32.")
        model_state[key].detach().copy_(value)
        if model_state[key].isnan().any() or (
            isinstance(model_state[key], nn.Parameter) and model_state[key].isinf().any()
        ):
            raise ModelError(
                f"{key} in {file.name} holds NaN or infinite values.", hint="Use weights that did not diverge."
            )
    for key, value in file_state.items():
        if not torch.equal(model_state[key], value.to(model_state[key].dtype)):
            raise ModelError(
                f"The model ties {key} to another tensor, but in {file.name} they differ.", hint="Untie them."
            )
    return loaded_ids, scaling


def _generate_renamings(file_state: StateDict, module: nn.Module) -> Iterator[StateDict]:
    """Yield `file_state` unchanged, without wrapper prefixes, and with the prefix of each submodule of `module`."""
    yield file_state
    unwrapped_state = _rename_keys(
        file_state, lambda key: ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)
    )
    yield unwrapped_state
    inner_state = unwrapped_state
    while len({key.partition(".")[0] for key in inner_state}) == 1 and all("." in key for key in inner_state):
        inner_state = _rename_keys(inner_state, lambda key: key.partition(".")[2])
        yield inner_state
    for name, _ in module.named_modules():
        if name and name.count(".") < 2:
            yield {f"{name}.{key}": value for key, value in unwrapped_state.items()}


def _rename_keys(state: StateDict, rename: Callable[[str], str]) -> StateDict:
    renamed = {rename(key): value for key, value in state.items()}
    return renamed if len(renamed) == len(state) else state


def _count_matches(state: StateDict, model_state: StateDict) -> tuple[int, int]:
    """Return the number of shared keys, and the number of those whose shapes are equal."""
    shared_keys = state.keys() & model_state.keys()
    return len(shared_keys), sum(state[key].shape == model_state[key].shape for key in shared_keys)


def _suggest_fresh_patterns(invalid_names: list[str], names: Collection[str], fresh_patterns: tuple[str, ...]) -> str:
    valid_names = {name for name in names if not name.endswith(_BATCH_COUNTER_NAME)} - set(invalid_names)
    patterns = dict.fromkeys(_find_widest_pattern(name, valid_names) for name in invalid_names)
    if not valid_names or len(patterns) > 8:
        return "Check that the file is for this model, and that the layers have the same names in both."
    return (
        "If those layers are meant to be new, or left out, say so with "
        f"[model] fresh = {json.dumps([*fresh_patterns, *patterns])}."
    )


def _find_widest_pattern(name: str, valid_names: set[str]) -> str:
    """Return the pattern of the outermost layer that contains `name` and none of `valid_names`."""
    parts = name.split(".")
    layers = (".".join(parts[:end]) + "." for end in range(1, len(parts)))
    return next((f"{layer}*" for layer in layers if not any(other.startswith(layer) for other in valid_names)), name)
