"""Loads a user's parts from the project's Python files, and validates what they return and store.

A file's source code is stored in the settings, so a worker or a container does not need the project directory.
"""

import hashlib
import inspect
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import numpy as np

from coordinator.methods.note_validation import find_unserializable_note
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.state.checkpoint import BufferEntry
from coordinator.state.fleet import Device
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array
from model_runtime.module_loading import find_error_line, load_user_module
from model_runtime.spec import Vector

_REFERENCE_PATTERN = re.compile(r"(?P<stem>.+?)(?:\.py:|\.(?!py$))(?P<name>[^\W\d]\w*)")
_COMBINER_METHOD_NAMES = ("fold", "divisor", "direction")
_FIX_HINT = "Fix the part, and run again."
# Standard output is shared by the whole process, and a Dask worker may run trials on several threads.
_STDOUT_REDIRECT_LOCK = threading.RLock()


class _PartContractError(Exception):
    """A part returned or stored an invalid value. The message continues a sentence whose subject is the part."""


@dataclass(frozen=True)
class CustomPartReference:
    slot: str
    file_name: str
    symbol_name: str

    @classmethod
    def from_setting(cls, slot: str, setting_value: object) -> CustomPartReference:
        """Parse a value such as `parts.halve` or the equivalent `parts.py:halve`."""
        match = _REFERENCE_PATTERN.fullmatch(setting_value) if isinstance(setting_value, str) else None
        if match is None:
            raise CoveyError(
                f"The setting method.{slot} cannot be {setting_value!r:.60}; expected the name of a custom part.",
                hint=f'For the function my_{slot} of parts.py, write "parts.my_{slot}".',
            )
        return cls(slot, f"{match['stem']}.py", match["name"])

    def load_part(self, source_code: str) -> CustomPart:
        with self.wrap_user_errors():
            module = _load_module(self.file_name, source_code)
        symbols = vars(module)
        if self.symbol_name not in symbols:
            names = [name for name, value in symbols.items() if getattr(value, "__module__", "") == module.__name__]
            raise CoveyError(
                f"{self.file_name} has no {self.symbol_name}, which method.{self.slot} names.",
                hint=f"It defines: {', '.join(names) or 'no function or class'}.",
            )
        symbol = symbols[self.symbol_name]
        with self.wrap_user_errors():
            part = symbol() if inspect.isclass(symbol) else symbol
        method_names = _COMBINER_METHOD_NAMES if self.slot == "combine" else ("__call__",)
        if not all(callable(getattr(part, method_name, None)) for method_name in method_names):
            expected = f"a class with the methods {', '.join(method_names)}" if self.slot == "combine" else "a function"
            raise CoveyError(
                f"{self.symbol_name} in {self.file_name} cannot be method.{self.slot}.", hint=f"Make it {expected}."
            )
        return CustomPart(self, part)

    @contextmanager
    def wrap_user_errors(self) -> Iterator[None]:
        """Redirect the user code's output to standard error, and convert its exceptions to a one-line `CoveyError`."""
        subject = f"The part {self.symbol_name} of {self.file_name} (method.{self.slot})"
        try:
            with _STDOUT_REDIRECT_LOCK, redirect_stdout(sys.stderr):
                yield
        except _PartContractError as error:
            raise CoveyError(f"{subject} {error}.", hint=_FIX_HINT) from None
        except (Exception, SystemExit) as error:
            line_number = find_error_line(error, self.file_name)
            location = f" at line {line_number}" if line_number else ""
            message = " ".join(str(error).split())[:300].rstrip(".")
            raise CoveyError(
                f"{subject} raised {type(error).__name__}{location}: {message}.", hint=_FIX_HINT
            ) from error


class CustomPart:
    """Wraps a user's part in any slot, and validates each result while an error can still be attributed to the part."""

    def __init__(self, reference: CustomPartReference, part: Any) -> None:
        self._reference = reference
        self._part = part
        self.needs_public_set = bool(getattr(part, "needs_public_set", False))

    def __call__(self, *arguments: Any) -> Any:
        return self._call_method("__call__", _RESULT_VALIDATORS[self._reference.slot], *arguments)

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        self._call_method("fold", lambda *_: None, update, weight, run)

    def divisor(self, buffer: Sequence[BufferEntry]) -> Any:
        return self._call_method("divisor", _validate_number, buffer) or 1

    def direction(self, run: RunContext) -> Any:
        return self._call_method("direction", _validate_trainable_vector, run)

    def conflict(self, recipe: object) -> Any:
        return self._find_conflict("conflict", recipe)

    def plan_conflict(self, plan: TrainingPlan) -> Any:
        return self._find_conflict("plan_conflict", plan)

    def model_conflict(self, spec: object) -> Any:
        return self._find_conflict("model_conflict", spec)

    def _find_conflict(self, method_name: str, subject: object) -> Any:
        return self._call_method(method_name, _validate_reason, subject) if hasattr(self._part, method_name) else None

    def _call_method(self, method_name: str, validate_result: Callable[..., Any], *arguments: Any) -> Any:
        run = arguments[-1]
        with self._reference.wrap_user_errors():
            previous_memory = dict(run.memory) if isinstance(run, RunContext) else {}
            result = validate_result(getattr(self._part, method_name)(*arguments), *arguments)
            # The state is saved later, when an error could no longer be attributed to this part.
            if isinstance(run, RunContext):
                _freeze_new_arrays(run.memory, previous_memory)
                _validate_notes(run, arguments)
            return result


def find_combine_conflict(recipe: Recipe, combine: object, slots: Sequence[str], dependency: str) -> str | None:
    """Return why `recipe` cannot work, if it uses `combine` and has a custom part in one of `slots`."""
    for slot in slots:
        if recipe.combine is combine and isinstance(getattr(recipe, slot), CustomPart):
            return f"its combine needs {dependency}; remove method.{slot}, or replace method.combine too"
    return None


def _freeze_new_arrays(memory: dict[str, Array], previous_memory: dict[str, Array]) -> None:
    """Replace each new value with a read-only copy, because the store would not detect an in-place change."""
    for key, array in memory.items():
        if array is previous_memory.get(key):
            continue
        frozen_array = np.array(array)
        if not isinstance(key, str) or frozen_array.dtype.kind not in "biuf" or frozen_array.dtype.itemsize > 8:
            raise _PartContractError(
                f"put {array!r:.60} in run.memory[{key!r}], which holds only arrays of numbers under str keys"
            )
        frozen_array.flags.writeable = False
        memory[key] = frozen_array


def _validate_notes(run: RunContext, arguments: Sequence[Any]) -> None:
    """Validate the run's notes, and those of the device that `arguments` refer to."""
    devices = [argument for argument in arguments if isinstance(argument, Device)]
    if isinstance(arguments[0], ClientUpdate):
        devices.append(run.fleet.devices[arguments[0].device])
    if error := find_unserializable_note(run.notes, devices):
        raise _PartContractError(f"left a note that JSON cannot hold: {error}")


@lru_cache(maxsize=32)
def _load_module(file_name: str, source_code: str) -> ModuleType:
    module_name = f"covey_parts_{hashlib.sha256(source_code.encode()).hexdigest()[:12]}"
    return load_user_module(module_name, file_name, source_code)


def _check_result(is_valid: bool, result: object, expected: str) -> None:
    if not is_valid:
        actual = f"an array of shape {result.shape}" if isinstance(result, np.ndarray) else f"{result!r:.60}"
        raise _PartContractError(f"returned {actual}, and must return {expected}")


def _validate_number(result: Any, *_: Any) -> float:
    _check_result(isinstance(result, Real) and 0 <= float(result) < math.inf, result, "a finite number, 0 or more")
    return float(result)


def _validate_count(result: Any, *_: Any) -> int:
    _check_result(isinstance(result, Integral) and int(result) > 0, result, "an integer, 1 or more")
    return int(result)


def _validate_bool(result: Any, *_: Any) -> bool:
    _check_result(isinstance(result, bool | np.bool_), result, "True or False")
    return bool(result)


def _validate_reason(result: Any, *_: Any) -> Any:
    _check_result(result is None or isinstance(result, str), result, "a str with the reason, or None")
    return result


def _validate_plan(result: Any, *_: Any) -> TrainingPlan:
    _check_result(isinstance(result, TrainingPlan), result, "a plan, such as plan.model_copy(update=...)")
    # `model_copy` does not validate values, and a device would drop a job whose plan it cannot parse.
    return TrainingPlan.model_validate(vars(result))


def _validate_idle_devices(result: Any, run: RunContext) -> list[Device]:
    _check_result(hasattr(result, "__iter__"), result, "a list of devices")
    devices = list(result)
    for device in devices:
        is_idle = isinstance(device, Device) and run.fleet.idle.get(device.name) is device
        _check_result(is_idle, device, "only devices of run.fleet.idle.values()")
    return list({device.name: device for device in devices}.values())


def _validate_shape(result: Any, shape: tuple[int, ...]) -> Vector:
    _check_result(isinstance(result, np.ndarray) and result.shape == shape, result, f"an array of shape {shape}")
    return np.asarray(result, np.float32)


def _validate_trainable_vector(result: Any, *arguments: Any) -> Vector:
    return _validate_shape(result, arguments[-1].weights.shape)


def _validate_attachments(result: Any, device: Device, run: RunContext) -> dict[str, Vector]:
    _check_result(isinstance(result, Mapping), result, "a dict of vectors by name")
    return {str(name): _validate_shape(vector, run.weights.shape) for name, vector in result.items()}


_RESULT_VALIDATORS: dict[str, Callable[..., Any]] = {
    "select": _validate_idle_devices,
    "steps": _validate_count,
    "schedule": _validate_number,
    "local": _validate_plan,
    "attach": _validate_attachments,
    "admit": _validate_reason,
    "weigh": _validate_number,
    "ready": _validate_bool,
    "optimise": _validate_trainable_vector,
    "refine": _validate_trainable_vector,
    "serve": lambda result, served, *_: _validate_shape(result, served.shape),
}
"""Each validator takes a part's result followed by the part's arguments, and returns the result in canonical form."""
CUSTOMIZABLE_SLOTS = (*_RESULT_VALIDATORS, "combine")
