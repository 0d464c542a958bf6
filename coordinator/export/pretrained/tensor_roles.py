"""Finds the tensors of a module that read its input features, and those that have one row for each class."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from coordinator.export.ir.program import TRACE_BATCH_SIZES
from coordinator.export.task_inference.task import LearningTask
from model_runtime.torch_backend.determinism import SeededRandomMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.model_loader import UserModel
from model_runtime.torch_backend.outputs import copy_to_tensor, find_class_axis, get_primary_output

_MAX_ATTEMPTS = 64
_TOLERANCE = 1e-4


class _TensorUsageTracer(torch.overrides.TorchFunctionMode):
    """Traces the input until it reaches a weight matrix, and records the order in which tensors are last used."""

    def __init__(self, tensors: Mapping[str, Tensor], x: Tensor) -> None:
        super().__init__()
        self.used_names: dict[str, None] = {}
        self.input_names: set[str] = set()
        self._matrix_names = {name for name, tensor in tensors.items() if _is_matrix(tensor)}
        # A weight may be computed from several tensors, as under weight norm.
        self._source_names_by_id = {id(tensor): {name} for name, tensor in tensors.items()}
        self._feature_ids = {id(x)}
        self._activation_ids = {id(x)}
        self._results: list[Tensor] = []  # These references prevent the reuse of the tensors' ids.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        input_ids = [id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        names = {name for tensor_id in input_ids for name in self._source_names_by_id.get(tensor_id, ())}
        self._results += outputs
        if self._activation_ids.isdisjoint(input_ids):
            self._source_names_by_id = dict.fromkeys(map(id, outputs), names) | self._source_names_by_id
            return result
        self._activation_ids.update(map(id, outputs))
        for name in sorted(names, reverse=True):
            self.used_names.pop(name, None)
            self.used_names[name] = None
        if not self._feature_ids.isdisjoint(input_ids):
            self.input_names |= names & self._matrix_names or names
            if names.isdisjoint(self._matrix_names):
                self._feature_ids.update(map(id, outputs))
        return result


class TensorRoles:
    """Identifies tensors by their names in `named_parameters` and `named_buffers`, which list a tied tensor once."""

    def __init__(self, user_model: UserModel, task: LearningTask) -> None:
        self._model = TorchModel(user_model, task.loss, task.samples, task.data_spec)
        self._data_spec = task.data_spec
        self._x = self._model.sample_batch(TRACE_BATCH_SIZES[0], seed=0)[0]
        self.tensors = self._model.get_named_tensors()
        x = copy_to_tensor(self._x)
        tracer = _TensorUsageTracer(self.tensors, x)
        with self._model.use_mode(training=False), SeededRandomMode(), tracer:
            user_model.module(x)
        self.input_names = [name for name in self.tensors if name in tracer.input_names]
        """The tensors that are applied to the features, up to and including each first weight matrix."""
        self._last_used_names = list(reversed(tracer.used_names))

    def get_last_matrix_name(self) -> str:
        matrices = (name for name in self._last_used_names if _is_matrix(self.tensors[name]))
        return next(matrices, next(reversed(self.tensors)))

    def find_class_axes(self) -> dict[str, int] | None:
        """Return the fewest last-used tensors, each with an axis, whose permutation permutes the output's classes."""
        values = {name: _perturb(tensor) for name, tensor in self.tensors.items()}
        output = self._predict(values)
        output_axis = find_class_axis(output, self._data_spec.target_shape)
        if output_axis is None:
            return None
        expected = output.roll(1, output_axis)
        candidate_axes = {
            name: axes
            for name in self._last_used_names
            if (axes := [axis for axis, size in enumerate(values[name].shape) if size == self._data_spec.class_count])
        }
        attempts = (
            dict(zip(candidate_axes, axes, strict=False))
            for count in range(1, len(candidate_axes) + 1)
            for axes in itertools.product(*list(candidate_axes.values())[:count])
        )
        for attempt in itertools.islice(attempts, _MAX_ATTEMPTS):
            actual = self._predict(values | {name: values[name].roll(1, axis) for name, axis in attempt.items()})
            if (actual - expected).norm() <= _TOLERANCE * (output - expected).norm():
                return attempt
        return None

    def _predict(self, values: dict[str, Tensor]) -> Tensor:
        with self._model.use_mode(training=False), SeededRandomMode():
            return get_primary_output(
                torch.func.functional_call(self._model.user_model.module, values, (copy_to_tensor(self._x),))
            )


def _is_matrix(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.dim() > 1


def _perturb(tensor: Tensor) -> Tensor:
    """Return a copy with distinct values and the same signs, since a constant bias would match any permutation."""
    values = tensor.detach()
    if not values.is_floating_point():
        return values
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(values.numel()))
    return values * (0.9 + 0.2 * noise) + (values == 0) * 0.1 * noise
