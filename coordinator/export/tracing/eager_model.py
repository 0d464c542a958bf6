"""Wraps the user's module for the exporter, which needs its trainable tensors and its operation count."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from coordinator.export.ir.program import TRACE_BATCH_SIZES, make_export_error
from coordinator.export.task_inference.task import LearningTask
from model_runtime.errors import ModelError
from model_runtime.spec import ModelSpec, TensorSpec
from model_runtime.torch_backend.determinism import EagerDispatchMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.model_loader import UserModel
from model_runtime.torch_backend.outputs import copy_to_tensor


class _OperationCounter(EagerDispatchMode):
    """Counts operations with torch's formulas. torch's own counter would take a second to import the compiler."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += int(formula(*args, **(kwargs or {}), out_val=result))
        return result


class EagerModel(TorchModel):
    def __init__(self, user_model: UserModel, task: LearningTask) -> None:
        super().__init__(user_model, task.loss, task.samples, task.data_spec)
        self.task = task
        self.bind_spec(self._infer_spec())

    def count_operations_per_sample(self, cached_operation_count: int) -> int:
        """Estimate a training step as three forward passes, excluding the backbone's `cached_operation_count`.

        Fused recurrent layers are not counted.
        """
        counter = _OperationCounter()
        with self.use_mode(training=True), counter:
            self.compute_output_and_loss(*map(copy_to_tensor, self.sample_batch(TRACE_BATCH_SIZES[0], seed=0)))
        operation_count = max(0, counter.total // TRACE_BATCH_SIZES[0] - cached_operation_count)
        return 3 * (operation_count or 2 * self.spec.trainable_size)

    def _infer_spec(self) -> ModelSpec:
        """Run one training step to find which parameters get a gradient and which buffers change."""
        initial_tensors = {
            name: (tensor, tensor._version, tensor.detach().clone())
            for name, tensor in self.get_named_tensors().items()
        }
        parameters = dict(self.user_model.module.named_parameters())
        candidates = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        gradients: Any = [None] * len(candidates)
        with self.use_mode(training=True):
            _, loss = self.compute_output_and_loss(
                *map(copy_to_tensor, self.sample_batch(TRACE_BATCH_SIZES[0], seed=0))
            )
            if candidates and loss.requires_grad:
                gradients = torch.autograd.grad(loss, list(candidates.values()), allow_unused=True)
        trainable = [name for name, gradient in zip(candidates, gradients, strict=True) if gradient is not None]
        if not trainable:
            raise ModelError(
                "The model has nothing to train: no parameter gets a gradient from the loss.",
                hint="Leave some parameters unfrozen, in build() and in [model] freeze, and do not detach the output.",
            )
        name_by_address: dict[int, str] = {}
        for name in trainable:
            if parameters[name].numel() and name_by_address.setdefault(parameters[name].data_ptr(), name) != name:
                raise make_export_error(
                    self.describe_tensor_layer(name),
                    f"shares the memory of {name} with another parameter.",
                    hint="To tie them, assign the parameter itself.",
                )
        statistics = []
        for name, tensor in self.get_named_tensors().items():
            initial_tensor, version, content = initial_tensors.get(name, (None, 0, None))
            if content is None or content.shape != tensor.shape:
                raise make_export_error(
                    self.describe_tensor_layer(name),
                    f"creates or resizes {name} as it trains.",
                    hint="Give it a fixed shape.",
                )
            if (
                tensor is not initial_tensor
                or tensor._version != version
                or not torch.allclose(tensor, content, 0, 0, True)
            ):
                if name in trainable:
                    raise make_parameter_mutation_error(self.describe_tensor_layer(name), name)
                statistics.append(name)
                tensor.detach().copy_(content)
            if name in trainable and tensor.dtype != torch.float32:
                raise make_export_error(
                    self.describe_tensor_layer(name),
                    f"holds {name} as {tensor.dtype}.",
                    hint="Covey trains in float32 only.",
                )
        return ModelSpec(
            data=self.task.data_spec,
            trainable=tuple(TensorSpec(name=name, shape=initial_tensors[name][2].shape) for name in trainable),
            statistics=tuple(TensorSpec(name=name, shape=initial_tensors[name][2].shape) for name in statistics),
        )


def make_parameter_mutation_error(layer_description: str, parameter_name: str) -> ModelError:
    return make_export_error(
        layer_description,
        f"overwrites its parameter {parameter_name} in forward().",
        hint="Compute a new tensor from it instead.",
    )
