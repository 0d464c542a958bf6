"""Rejects a model whose results depend on Python-side state that changes between calls, which a graph would freeze.

State may change as long as no result depends on it. That is tested by running the same batch after different histories,
then with each changing variable advanced far ahead, and with each comparison of a changing number inverted.
"""

import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coordinator.export.checks.branch_inversion import BranchInverter
from coordinator.export.checks.python_state import GENERATOR_TYPES, CapturedVariable, PythonStateSnapshot
from coordinator.export.ir.program import TRACE_BATCH_SIZES, make_export_error
from model_runtime.data import Array
from model_runtime.errors import ModelError
from model_runtime.names import format_name_list
from model_runtime.torch_backend.determinism import SeededRandomMode
from model_runtime.torch_backend.model import TorchModel
from model_runtime.torch_backend.outputs import copy_to_tensor

_SKIPPED_CALL_COUNT = 1_234_567
_APPENDED_ITEM_COUNT = 12_345
_MAX_INVERTED_COMPARISONS = 16
_TOLERANCE = 1e-5


def check_statelessness(model: TorchModel, initial_state: PythonStateSnapshot) -> None:
    """Raise a `ModelError` that names any Python-side state that affects the model's results.

    `initial_state` is the state before the model's first call.
    """
    original_state = PythonStateSnapshot(model.user_model)
    with torch.random.fork_rng(devices=[]):
        _check_history(model, initial_state)
    original_state.restore()
    model.set_weights(model.initial_weights)


def _check_history(model: TorchModel, initial_state: PythonStateSnapshot) -> None:
    _restart_model(model, initial_state, seed=1)
    expected = _run_step(model)
    before = PythonStateSnapshot(model.user_model)
    with _detect_entropy() as entropy_calls:
        repeated = _run_step(model)
    after = PythonStateSnapshot(model.user_model)
    changed_names = after.list_changes(before)
    initialised_names = before.list_changes(initial_state)
    generator_names = [name for name in changed_names if isinstance(after.variables[name].value, GENERATOR_TYPES)]
    if generator_names or entropy_calls:
        generator_list = format_name_list(generator_names or entropy_calls[:1])
        raise make_export_error(
            model.user_model.describe_layer(model.user_model.module),
            f"draws from Python's or NumPy's random numbers ({generator_list}), which a graph would freeze.",
            hint="Use torch.rand instead.",
        )
    changed_names += [name for name, variable in after.variables.items() if _is_iterator(variable.value)]
    if not _is_close(repeated, expected):
        raise _make_state_error(changed_names or initialised_names)
    for name in changed_names:
        if _affects_results(model, after, after.variables[name], before.variables.get(name), expected):
            raise _make_state_error([name])
    if initialised_names:
        _restart_model(model, initial_state, seed=2)
        if not _is_close(_run_step(model), expected):
            raise _make_state_error(initialised_names)


def _make_state_error(names: list[str]) -> ModelError:
    location = format_name_list(names) or "in a library or a clock"
    return make_export_error(
        "forward() or loss()",
        f"depends on Python state that changes between calls ({location}), which a graph would freeze.",
        hint="Remove the dependence, or keep the state in a registered buffer and select with torch.where.",
    )


def _restart_model(model: TorchModel, initial_state: PythonStateSnapshot, seed: int) -> None:
    """Restore `initial_state`, and make the model's first calls on the batch that `seed` selects."""
    initial_state.restore()
    torch.manual_seed(0)
    x, y = model.sample_batch(TRACE_BATCH_SIZES[0], seed)
    for training in (False, True):
        with model.use_mode(training=training), SeededRandomMode():
            model.compute_output_and_loss(copy_to_tensor(x), copy_to_tensor(y))


def _run_step(model: TorchModel) -> list[Array]:
    """Return all results of a training step and an evaluation from the initial weights, on one fixed batch."""
    x, y = model.sample_batch(TRACE_BATCH_SIZES[0], seed=0)
    torch.manual_seed(0)
    model.set_weights(model.initial_weights)
    with model.use_mode(training=True), SeededRandomMode():
        _, loss = model.compute_output_and_loss(copy_to_tensor(x), copy_to_tensor(y))
        # A later branch may give a gradient to parameters that the traced step does not train.
        parameters = [parameter for parameter in model.user_model.module.parameters() if parameter.requires_grad]
        tensors = [loss, *torch.autograd.grad(loss, parameters, materialize_grads=True)]
    with model.use_mode(training=False), SeededRandomMode():
        tensors += model.compute_output_and_loss(copy_to_tensor(x), copy_to_tensor(y))
    return [*(tensor.detach().to_dense().numpy().astype(np.float32) for tensor in tensors), model.get_weights()]


def _is_close(actual: list[Array], expected: list[Array]) -> bool:
    return all(
        actual_array.shape == expected_array.shape
        and np.allclose(actual_array, expected_array, _TOLERANCE, _compute_tolerance(expected_array), equal_nan=True)
        for actual_array, expected_array in zip(actual, expected, strict=True)
    )


def _compute_tolerance(array: Array) -> float:
    return _TOLERANCE * float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _affects_results(
    model: TorchModel,
    state: PythonStateSnapshot,
    variable: CapturedVariable,
    previous: CapturedVariable | None,
    expected: list[Array],
) -> bool:
    def changes_results(value: Any) -> bool:
        state.restore()
        variable.set_value(value)
        # The second step shows the effect of a branch that only sets another variable.
        return any(not _is_close(_run_step(model), expected) for _ in range(2))

    def trace_value(inverter: BranchInverter) -> Any:
        value = variable.value.item() if isinstance(variable.value, np.number) else variable.value
        return map(inverter.trace_number, value) if _is_iterator(value) else inverter.trace_number(value)

    future_value = _extrapolate_value(variable, previous)
    if future_value is None:
        return False
    try:
        if changes_results(future_value):
            return True
    except ModelError:  # The model would fail after that many calls, as when a counter indexes a list.
        return True
    if not _is_iterator(variable.value) and not isinstance(variable.value, int | float | np.number):
        return False
    observer = BranchInverter()
    if changes_results(trace_value(observer)) or observer.is_hashed:
        return True
    for index in range(min(observer.comparison_count, _MAX_INVERTED_COMPARISONS)):
        with suppress(ModelError):  # An inverted assertion fails.
            if changes_results(trace_value(BranchInverter(index))):
                return True
    return False


def _is_iterator(value: object) -> bool:
    """Return whether `value` is an iterator other than a file. Its position is opaque, so it is assumed to change."""
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _extrapolate_value(variable: CapturedVariable, previous: CapturedVariable | None) -> Any:
    """Return what `variable` would hold after many more calls, or `None` if that cannot be extrapolated."""
    value = variable.content
    old_value: Any = previous.content if previous else None
    if _is_iterator(value):
        return (item + _SKIPPED_CALL_COUNT if isinstance(item, int | float) else item for item in value)
    if isinstance(value, list | deque) and type(old_value) is type(value):
        appended = list(value)[len(old_value) :]
        extended = value.copy()
        extended.extend(appended * _APPENDED_ITEM_COUNT)
        return extended if appended else None
    if isinstance(value, set | dict) and type(old_value) is type(value) and len(value) > len(old_value):
        new_keys = range(_SKIPPED_CALL_COUNT, _SKIPPED_CALL_COUNT + _APPENDED_ITEM_COUNT)
        if isinstance(value, set):
            return value | set(new_keys)
        return value | dict.fromkeys(new_keys, [*value.values()][-1])
    if isinstance(value, int | float | np.number | np.ndarray | Tensor) and not isinstance(value, bool):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # The type or the shape has changed.
            return (old_value - value) * -_SKIPPED_CALL_COUNT + value
    return None


@contextmanager
def _detect_entropy() -> Iterator[list[str]]:
    """Collect the calls that take randomness from the system, as a generator created without a seed does."""
    calls: list[str] = []

    def record_call(frame: FrameType, event: str, function: Any) -> None:
        is_unseeded = frame.f_code is random.Random.seed.__code__ and event == "call" and frame.f_locals["a"] is None
        if is_unseeded or function is os.urandom:
            calls.append("a generator without a seed")

    profiler: Callable[..., Any] | None = sys.getprofile()
    sys.setprofile(record_call)
    try:
        yield calls
    finally:
        sys.setprofile(profiler)
