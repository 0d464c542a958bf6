"""Reconciles the classes, columns and scaling that a file of weights records with those of the new run."""

import json
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from coordinator.export.metadata import ExportMetadata, get_class_names
from coordinator.export.pretrained.tensor_roles import TensorRoles
from coordinator.export.request import ExportRequest
from coordinator.export.task_inference.task import LearningTask
from model_runtime.errors import ModelError
from model_runtime.names import casefold_class_name, format_name_list, normalise_class_name, normalise_column_name
from model_runtime.scaling import FeatureScaling
from model_runtime.torch_backend.model_loader import UserModel


class WarmStart:
    """Adapts `loaded_tensors`, the file's tensors by `state_dict` key, excluding those matching `[model] fresh`."""

    def __init__(
        self,
        user_model: UserModel,
        task: LearningTask,
        request: ExportRequest,
        metadata: ExportMetadata,
        loaded_tensors: dict[str, Tensor],
    ) -> None:
        self._task = task
        self._request = request
        self._metadata = metadata
        self._loaded_tensors = loaded_tensors
        self._file_name = request.weights_path.name if request.weights_path else ""
        self._state_dict = user_model.module.state_dict(keep_vars=True)
        self._roles = TensorRoles(user_model, task)
        self._input_keys = self._list_loaded_keys(self._roles.input_names)

    def check_columns(self) -> None:
        old_names = self._metadata.column_names
        new_names = self._request.layout.columns
        if not (old_names and new_names and self._input_keys):
            return
        if list(map(normalise_column_name, old_names)) != list(map(normalise_column_name, new_names)):
            change = _describe_change(old_names, new_names, normalise_column_name)
            raise ModelError(
                f"{self._file_name} was trained on other columns: {change}.",
                hint=f"Set [data] columns = {_format_list(old_names)}, or {self._suggest_fresh(self._input_keys)}.",
            )

    def get_scaling(self) -> FeatureScaling | None:
        """Return the feature scaling that the loaded weights were trained with, if the run must keep it."""
        scaling = self._metadata.scaling
        if not self._input_keys:
            return None
        if self._request.standardise and scaling is None:
            raise ModelError(
                f"{self._file_name} was trained on raw features, but [data] standardise is true.",
                hint=f"Set it to false, or {self._suggest_fresh(self._input_keys)}.",
            )
        if scaling and not self._request.standardise and self._request.layout.has_input_as_target:
            raise ModelError(
                f"{self._file_name} reconstructs standardised features.", hint="Set [data] standardise = true."
            )
        feature_count = self._task.data_spec.feature_count
        return scaling if self._request.standardise and scaling and len(scaling.mean) == feature_count else None

    def map_classes(self) -> dict[str, Tensor]:
        """Return the head's tensors in the run's class order. A new class keeps the rows that `build()` gave it."""
        old_names = self._metadata.class_names
        new_names = get_class_names(self._request.layout.classes, self._task.data_spec.class_count)
        has_case_variants = any(
            len(set(map(casefold_class_name, names))) < len(names) for names in (old_names, new_names)
        )
        get_key = normalise_class_name if has_case_variants else casefold_class_name
        old_indices = {get_key(name): index for index, name in enumerate(old_names)}
        old_index_by_new = {
            index: old_indices[key] for index, key in enumerate(map(get_key, new_names)) if key in old_indices
        }
        is_unnamed = any(names == get_class_names((), len(names)) for names in (old_names, new_names))
        if list(old_indices) == list(map(get_key, new_names)) or (is_unnamed and not old_index_by_new):
            return {}
        axes = self._roles.find_class_axes()
        head_keys = self._list_loaded_keys(axes or [self._roles.get_last_matrix_name()])
        if not head_keys:
            return {}
        if not axes or not old_index_by_new:
            cause = "the model's last layers have no row for each class" if old_index_by_new else "no class is in both"
            change = _describe_change(old_names, new_names, get_key)
            raise ModelError(
                f"{self._file_name} was trained on other classes ({change}), and {cause}.",
                hint=f"Set [data] classes = {_format_list(old_names)}, or {self._suggest_fresh(head_keys)}.",
            )
        mapped_tensors = {}
        for name, axis in axes.items():
            for key in self._list_loaded_keys([name]):
                shape = list(self._state_dict[key].shape)
                shape[axis] = len(old_names)
                # `load_pretrained_weights` reports a tensor of any other shape.
                if list(self._loaded_tensors[key].shape) == shape:
                    mapped_tensors[key] = _move_rows(
                        self._loaded_tensors[key], self._state_dict[key], axis, old_index_by_new
                    )
        return mapped_tensors

    def _list_loaded_keys(self, names: Iterable[str]) -> list[str]:
        tensor_ids = {id(self._roles.tensors[name]) for name in names}
        return [
            key for key, tensor in self._state_dict.items() if id(tensor) in tensor_ids and key in self._loaded_tensors
        ]

    def _suggest_fresh(self, keys: list[str]) -> str:
        return f"reinitialise those tensors with [model] fresh = {_format_list([*self._request.fresh_patterns, *keys])}"


def _move_rows(source: Tensor, initial: Tensor, axis: int, old_index_by_new: dict[int, int]) -> Tensor:
    """Return `initial` with row `old_index_by_new[index]` of `source` at each `index` along `axis`."""
    rows = source.index_select(axis, torch.tensor(list(old_index_by_new.values()))).to(initial.dtype)
    return initial.detach().index_copy(axis, torch.tensor(list(old_index_by_new)), rows)


def _describe_change(old_names: tuple[str, ...], new_names: tuple[str, ...], get_key: Callable[[str], str]) -> str:
    old_keys = set(map(get_key, old_names))
    new_keys = set(map(get_key, new_names))
    changes = {
        "adds": [name for name in new_names if get_key(name) not in old_keys],
        "lacks": [name for name in old_names if get_key(name) not in new_keys],
    }
    parts = [f"{verb} {format_name_list(names)}" for verb, names in changes.items() if names]
    return f"this run {' and '.join(parts) or f'has them in the order {format_name_list(new_names)}'}"


def _format_list(names: Iterable[str]) -> str:
    return json.dumps(list(names), ensure_ascii=False)
