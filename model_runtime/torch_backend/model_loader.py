"""Loads the user's model file, and attributes errors to its layers and lines."""

import contextlib
import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from fleet_protocol.errors import CoveyError
from model_runtime.errors import ModelError
from model_runtime.module_loading import load_user_module
from model_runtime.torch_backend.unused_definitions import UnusedDefinition, find_loss_alias, find_unused_definitions

MODEL_MODULE_NAME = "covey_project_model"

StackFrames = Iterable[tuple[FrameType, int]]
"""Frames with their line numbers, innermost first."""


@dataclass
class UserModel:
    file: Path
    module: nn.Module
    loss: Callable[[Any, torch.Tensor], torch.Tensor] | None
    has_loss_alias: bool = False
    """Whether `loss` is defined under another conventional name, such as `criterion`."""
    unused_definitions: Sequence[UnusedDefinition] = ()

    def __post_init__(self) -> None:
        # Layers that build() put in eval mode, within a module in training mode, must stay in eval mode.
        self._eval_mode_layers = [
            layer for layer in self.module.modules() if self.module.training and not layer.training
        ]

    def pin_eval_mode(self, layer_names: Iterable[str]) -> None:
        """Keep the layers named in `layer_names` in eval mode during training."""
        self._eval_mode_layers += map(self.module.get_submodule, layer_names)

    def set_mode(self, *, training: bool) -> None:
        self.module.train(training)
        for layer in self._eval_mode_layers:
            layer.training = False

    def check_unused_definitions(self) -> None:
        """Raise `ModelError` if the model file defines a loss, metrics, optimiser or scheduler that is unused."""
        if self.unused_definitions:
            hints = (f"Instead of {unused.name}: {unused.hint}." for unused in self.unused_definitions)
            names = ", ".join(unused.name for unused in self.unused_definitions)
            raise ModelError(
                f"{self.file.name} defines {names}, which Covey would ignore.",
                hint=f"{' '.join(hints)} Then remove or rename {names}.",
            )

    def describe_layer(self, layer: nn.Module) -> str:
        name = self._layer_names_by_id.get(id(layer))
        class_name = type(layer).__name__
        return f"the layer {name!r} ({class_name})" if name else class_name

    def get_current_layer(self) -> nn.Module | None:
        return _find_innermost_layer(traceback.walk_stack(inspect.currentframe()))

    def get_current_source_location(self) -> str:
        return self._describe_location(list(traceback.walk_stack(inspect.currentframe())))

    @contextlib.contextmanager
    def wrap_user_errors(self, message: str, hint: str) -> Iterator[None]:
        """Convert an exception from the user's code to a `ModelError` that names its layer and line."""
        try:
            yield
        except CoveyError:
            raise
        except (Exception, SystemExit) as error:
            raise ModelError(
                f"{message}: {self._describe_location(_get_traceback_frames(error))} raised "
                f"{_format_exception(error)}.",
                hint=hint,
            ) from error

    @cached_property
    def _layer_names_by_id(self) -> dict[int, str]:
        return {id(layer): name for name, layer in self.module.named_modules()}

    def _describe_location(self, frames: StackFrames) -> str:
        layer = _find_innermost_layer(frames)
        line = _describe_source_line(frames, self.file)
        if layer is None:
            return line or "the loss"
        return f"{self.describe_layer(layer)} at {line}" if line else self.describe_layer(layer)


@contextlib.contextmanager
def open_user_model(model_file: Path, seed: int) -> Iterator[UserModel]:
    """Yield the model that `model_file` builds, with its directory as the working directory and on `sys.path`."""
    model_file = model_file.absolute()
    if not model_file.is_file():
        raise ModelError(
            f"The model file {model_file} does not exist.", hint="Create it, or correct [model] file in covey.toml."
        )
    original_directory = Path.cwd()
    original_path = sys.path[:]
    original_dont_write_bytecode = sys.dont_write_bytecode
    os.chdir(model_file.parent)
    sys.path.insert(0, str(model_file.parent))
    sys.dont_write_bytecode = True
    try:
        yield _load_user_model(model_file, seed)
    finally:
        os.chdir(original_directory)
        sys.path[:] = original_path
        sys.dont_write_bytecode = original_dont_write_bytecode


def _load_user_model(model_file: Path, seed: int) -> UserModel:
    try:
        _seed_generators(seed)
        python_module = load_user_module(MODEL_MODULE_NAME, model_file)
        if not callable(getattr(python_module, "build", None)):
            raise ModelError(
                f"{model_file} defines no build().", hint="Add a function of that name that returns a torch.nn.Module."
            )
        _seed_generators(seed)
        module = python_module.build()
    except CoveyError:
        raise
    except SyntaxError as error:
        raise ModelError(
            f"Line {error.lineno} of {error.filename} is not valid Python: {error.msg}.", hint="Correct the code."
        ) from error
    except (Exception, SystemExit) as error:
        location = _describe_source_line(_get_traceback_frames(error), model_file) or "build()"
        raise ModelError(
            f"The model in {model_file} cannot be built: {location} raised {_format_exception(error)}.",
            hint="Correct the code.",
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"build() in {model_file} returned {type(module).__name__}.", hint="Make it return a torch.nn.Module."
        )
    loss = getattr(python_module, "loss", None)
    if loss is not None and not callable(loss):
        raise ModelError(f"loss in {model_file} is not a function.", hint="Define loss(output, target), or rename it.")
    alias = find_loss_alias(model_file, vars(python_module), module) if loss is None else None
    if alias:
        loss = getattr(python_module, alias)
    unused = find_unused_definitions(model_file, vars(python_module), module, alias or "loss")
    return UserModel(model_file, module.cpu(), loss, has_loss_alias=alias is not None, unused_definitions=unused)


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


def _get_traceback_frames(error: BaseException) -> StackFrames:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _format_exception(error: BaseException) -> str:
    return f"{type(error).__name__} ({str(error).strip()[:400]})"


def _find_innermost_layer(frames: StackFrames) -> nn.Module | None:
    code = nn.Module._call_impl.__code__
    return next((frame.f_locals["self"] for frame, _ in frames if frame.f_code is code), None)


def _describe_source_line(frames: StackFrames, model_file: Path) -> str | None:
    """Describe the innermost frame in the project's files, excluding any virtual environment in its directory."""
    directory_prefix = f"{model_file.parent}{os.sep}"
    for frame, line_number in frames:
        file_name = frame.f_code.co_filename
        if file_name.startswith(directory_prefix) and "site-packages" not in file_name.removeprefix(directory_prefix):
            return f"line {line_number} of {file_name.removeprefix(directory_prefix)}"
    return None
