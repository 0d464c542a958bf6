"""Trains the user's module in torch, on the CPU or a GPU, after verifying that it matches the graph."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from model_runtime.data import Array, Samples
from model_runtime.errors import ModelError
from model_runtime.graph_interface import wrap_runtime_errors
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.spec import Vector
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.model_loader import open_user_model
from model_runtime.torch_backend.outputs import compute_default_loss, copy_to_tensor
from model_runtime.torch_backend.verification import (
    find_mismatch,
    generate_verification_cases,
    run_graph_training_step,
    run_torch_training_step,
)

_VERIFICATION_BATCH_SIZE = 16
_WARMUP_VALUES_PER_THREAD = 2**16


def load_verified_model(
    model_file: Path, graph_trainer: GraphTrainer, samples: Samples, thread_count: int = 1
) -> TorchModel:
    """Return the model in `model_file`, or raise `ModelError` if it differs from `graph_trainer` on `samples`."""
    if not model_file.is_file():
        raise ModelError(
            f"The model file {model_file} does not exist.",
            hint="Copy the project's model file there, or correct --torch-model.",
        )
    torch.set_num_threads(thread_count)
    # Start the thread pool now. Under a memory limit, a thread that failed to start later would abort the process.
    torch.ones(thread_count * _WARMUP_VALUES_PER_THREAD).sum()
    with open_user_model(model_file, graph_trainer.seed) as user_model:
        model = TorchModel(user_model, user_model.loss or compute_default_loss, samples, graph_trainer.spec.data)
        with model.use_mode(training=False):  # Lazy layers create their tensors now, as they did for the export.
            user_model.module(copy_to_tensor(model.sample_batch(_VERIFICATION_BATCH_SIZE, seed=0)[0]))
        mismatch = _find_tensor_mismatch(model, graph_trainer) or _find_result_mismatch(model, graph_trainer)
        if mismatch and user_model.has_loss_alias:
            # A graph exported before aliases were recognised has the default loss.
            model = TorchModel(user_model, compute_default_loss, samples, graph_trainer.spec.data)
            if not (_find_tensor_mismatch(model, graph_trainer) or _find_result_mismatch(model, graph_trainer)):
                mismatch = None
        if mismatch:
            raise ModelError(
                f"{model_file} is not the coordinator's model: {mismatch}.",
                hint="Copy the project's model file here, with the files that it reads, or omit --torch-model.",
            )
    return model


def _find_tensor_mismatch(model: TorchModel, graph_trainer: GraphTrainer) -> str | None:
    tensors = model.get_named_tensors()
    for expected in graph_trainer.spec.trainable + graph_trainer.spec.statistics:
        if (actual := tensors.get(expected.name)) is None:
            return f"it has no {expected.name}"
        if actual.shape != expected.shape:
            return f"{expected.name} has shape {tuple(actual.shape)}, and not {expected.shape}"
        if expected.name in graph_trainer.trained_tensor_names and actual.dtype != torch.float32:
            return f"{expected.name} is {actual.dtype}, and not float32"
    for name, values in graph_trainer.frozen_tensors.items():
        if name not in tensors or tensors[name].numel() != values.size:
            return f"it has no {name} of {values.size} values"
    layers = dict(model.user_model.module.named_modules())
    return next((f"it has no layer {name}" for name in graph_trainer.frozen_layer_names if name not in layers), None)


def _apply_frozen_state(model: TorchModel, graph_trainer: GraphTrainer) -> None:
    """Apply the graph's frozen tensors and layers, so that a device needs neither `[model] weights` nor `freeze`."""
    tensors = model.get_named_tensors()
    for name, values in graph_trainer.frozen_tensors.items():
        tensors[name].detach().copy_(torch.from_numpy(values.copy()).reshape(tensors[name].shape))
    for name, parameter in model.user_model.module.named_parameters():
        parameter.requires_grad_(name in graph_trainer.trained_tensor_names)
    model.user_model.pin_eval_mode(graph_trainer.frozen_layer_names)


def _find_result_mismatch(model: TorchModel, graph_trainer: GraphTrainer) -> str | None:
    _apply_frozen_state(model, graph_trainer)
    model.bind_spec(graph_trainer.spec, graph_trainer.trained_tensor_names)
    for case in generate_verification_cases(model, _VERIFICATION_BATCH_SIZE):
        actual = run_graph_training_step(model, graph_trainer, *case)
        if mismatch := find_mismatch(model, actual, run_torch_training_step, *case):
            return mismatch
    return None


class TorchTrainer:
    """Computes gradients at `weights`, as `GraphTrainer` does. The constructor moves the module to the torch device."""

    def __init__(self, model: TorchModel, *, use_gpu: bool = False, is_stochastic: bool = True) -> None:
        self.spec = model.spec
        self.weights: Vector = np.zeros(self.spec.size, np.float32)
        self._results: Vector = np.zeros(self.spec.size, np.float32)
        self.gradient: Vector = self._results[: self.spec.trainable_size]
        self._model = model
        self._is_stochastic = is_stochastic
        self._device = torch.device("cuda" if use_gpu else "cpu")
        if use_gpu:  # With TF32, this device's gradients would differ from other devices' by 0.1 %.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        model.user_model.module.to(self._device)
        model.user_model.set_mode(training=True)

    def compute_gradient(self, x: Array, y: Array, rng: np.random.Generator) -> float:
        """Fill `gradient`, update the statistics in `weights`, and return the loss of this batch."""
        model = self._model
        if self._is_stochastic:
            torch.manual_seed(int(rng.integers(2**63)))
        with wrap_runtime_errors("A batch"), contextlib.ExitStack() as modes:
            model.set_weights(self.weights)
            inputs = [copy_to_tensor(array).to(self._device) for array in (x, y)]
            if self._device.type != "cpu":  # Tensors that forward() creates must be on the same device.
                modes.enter_context(self._device)
            if len(x) == 1:
                modes.enter_context(_SingleValueBatchNormMode(model.user_model.module))
            _, loss = model.compute_output_and_loss(*inputs)
            gradients = model.compute_gradients(loss)
        results = self.spec.get_tensor_views(self._results)
        for name, gradient in zip(model.trained_tensor_names, gradients, strict=True):
            results[name][...] = gradient.cpu().numpy()
        if self.spec.statistics:
            weights = self.spec.get_tensor_views(self.weights)
            tensors = model.get_named_tensors()
            for statistic in self.spec.statistics:
                weights[statistic.name][...] = tensors[statistic.name].detach().cpu().numpy()
        return loss.item()


class _SingleValueBatchNormMode(torch.overrides.TorchFunctionMode):
    """Runs BatchNorm in eval mode if it has one value per channel, as the graph does. torch would raise an error."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch passes the first three arguments by position, and the rest by keyword.
        if func is not functional.batch_norm or not kwargs["training"] or args[0].numel() > args[0].shape[1]:
            return func(*args, **kwargs)
        x, mean, variance = args
        if mean is None:
            x, mean, variance = x * 0, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
        for layer in self._module.modules():
            if getattr(layer, "running_mean", None) is mean and hasattr(layer, "num_batches_tracked"):
                layer.get_buffer("num_batches_tracked").sub_(1)
        return func(x, mean, variance, **kwargs | {"training": False})
