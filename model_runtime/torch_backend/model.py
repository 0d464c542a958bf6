"""Wraps the user's torch module, and exposes its state as the flat weights vector."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from model_runtime.data import Array, Samples
from model_runtime.spec import DataSpec, ModelSpec, Vector
from model_runtime.torch_backend.model_loader import UserModel
from model_runtime.torch_backend.outputs import LossFunction, get_primary_output


class TorchModel:
    """A module with its loss and samples. The weights and gradients are available only after `bind_spec`."""

    def __init__(self, user_model: UserModel, loss: LossFunction, samples: Samples, data_spec: DataSpec) -> None:
        self.user_model = user_model
        self._loss = loss
        self._data_spec = data_spec
        # The mean loss of a batch without labels is NaN.
        self.samples = samples.require_labelled(data_spec)
        self._layers = dict(user_model.module.named_modules())

    def bind_spec(self, spec: ModelSpec, trained_tensor_names: list[str] | None = None) -> None:
        """Set the layout of the weights. `trained_tensor_names` defaults to all trainable tensors of `spec`."""
        self.spec = spec
        self.trained_tensor_names = trained_tensor_names or [tensor.name for tensor in spec.trainable]
        self.initial_weights = self.get_weights()

    def get_named_tensors(self) -> dict[str, Tensor]:
        """Return the current parameters and buffers. They are not cached, because a module may replace a buffer."""
        module = self.user_model.module
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def get_weights(self) -> Vector:
        weights = np.empty(self.spec.size, np.float32)
        tensors = self.get_named_tensors()
        for name, view in self.spec.get_tensor_views(weights).items():
            view[...] = tensors[name].detach().cpu().numpy()
        return weights

    def set_weights(self, weights: Vector) -> None:
        tensors = self.get_named_tensors()
        for name, view in self.spec.get_tensor_views(weights).items():
            tensors[name].detach().copy_(torch.from_numpy(view))

    def sample_batch(self, batch_size: int, seed: int) -> tuple[Array, Array]:
        sample_count = len(self.samples)
        row_indices = np.random.default_rng(seed).choice(sample_count, batch_size, replace=batch_size > sample_count)
        return self.samples.get_batch(row_indices, self._data_spec)

    def compute_output_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        output = self.user_model.module(x)
        return get_primary_output(output), self._loss(output, y).reshape(())

    def compute_gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        tensors = self.get_named_tensors()
        return torch.autograd.grad(loss, [tensors[name] for name in self.trained_tensor_names], materialize_grads=True)

    @contextmanager
    def use_mode(self, *, training: bool) -> Iterator[None]:
        self.user_model.set_mode(training=training)
        message = f"The model fails in {'training' if training else 'eval'} mode"
        with (
            self.user_model.wrap_user_errors(message, "Make it run in torch, for any batch size."),
            torch.set_grad_enabled(training),
        ):
            yield

    def describe_tensor_layer(self, tensor_name: str) -> str:
        return self.user_model.describe_layer(self._layers[tensor_name.rpartition(".")[0]])
