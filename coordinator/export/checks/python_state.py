"""Captures and restores the Python-side state that a model's code can reach."""

import copy
import functools
import inspect
import json
import random
import types
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from model_runtime.torch_backend.model_loader import MODEL_MODULE_NAME, UserModel
from model_runtime.user_code import get_user_file

_MAX_COPIED_ELEMENTS = 100_000
"""A larger array or container is taken to be a constant, such as a vocabulary or a data set."""
_MAX_VISITED_ITEMS = 1000
"""A longer container is restored as a whole, but its items are not captured as variables."""
_SCALAR_TYPES = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
_MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")
GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator)
_MISSING: Any = object()


@dataclass(frozen=True)
class CapturedVariable:
    """An attribute, a global, a closure cell or an item, with its value when it was captured."""

    value: Any
    content: Any
    """A copy of the content of `value` if it is mutable, and otherwise `value` itself."""
    set_value: Callable[[Any], None]


@dataclass(frozen=True)
class _GeneratorState:
    serialized: str
    state: Any = field(compare=False)


class PythonStateSnapshot:
    """Captures attributes, globals, closures, defaults and their containers, but not the state of libraries."""

    def __init__(self, user_model: UserModel) -> None:
        self.variables: dict[str, CapturedVariable] = {}
        self._name_counts: Counter[str] = Counter()
        self._restorers: list[Callable[[], None]] = []
        self._visited: dict[int, object] = {}
        tensors = (*user_model.module.parameters(), *user_model.module.buffers())
        self._registered_addresses = {_get_address(tensor) for tensor in tensors}
        self._pending: deque[tuple[str, Any]] = deque([("model", user_model.module), ("loss", user_model.loss)])
        for name, generator in (("random.random", random._inst), ("numpy.random", np.random.mtrand._rand)):
            self._add_variable(name, generator, lambda _: None)
        # Breadth first, so that each object gets its shortest name.
        while self._pending:
            name, value = self._pending.popleft()
            if id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit(name, value)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def list_changes(self, earlier_snapshot: PythonStateSnapshot) -> list[str]:
        """Return the names of the variables that are new or have changed since `earlier_snapshot`."""
        return [
            name
            for name, variable in self.variables.items()
            if name not in earlier_snapshot.variables
            or not _is_equal(variable.content, earlier_snapshot.variables[name].content)
        ]

    def _add_variable(self, name: str, value: Any, set_value: Callable[[Any], None]) -> None:
        self._name_counts[name] += 1
        if self._name_counts[name] > 1:  # For example, two functions may have the same name.
            name = f"{name} #{self._name_counts[name]}"
        if isinstance(value, _SCALAR_TYPES):
            self.variables[name] = CapturedVariable(value, value, set_value)
            return
        content = self._copy_content(value)
        self.variables[name] = CapturedVariable(value, content, set_value)
        if content is not value:
            self._restorers.append(functools.partial(_write_content, value, content))
        self._pending.append((name, value))

    def _copy_content(self, value: Any) -> Any:
        if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
            return _get_generator_state(value)
        if isinstance(value, Tensor):
            is_copied = (
                _get_address(value) not in {None, *self._registered_addresses} and value.numel() <= _MAX_COPIED_ELEMENTS
            )
            return value.detach().clone() if is_copied else value
        if isinstance(value, np.ndarray) and value.size <= _MAX_COPIED_ELEMENTS and not value.dtype.hasobject:
            return value.copy()
        if isinstance(value, list | deque | set | dict) and len(value) <= _MAX_COPIED_ELEMENTS:
            return dict(value) if isinstance(value, dict) else copy.copy(value)
        return value

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, dict | list | deque | tuple):
            self._visit_container(name, value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, types.MethodType):
            self._pending += [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append((name, value.__func__))
        elif isinstance(value, functools.partial):
            self._pending += [(name, value.func), (f"{name}.args", value.args), (f"{name}.keywords", value.keywords)]
        elif isinstance(value, types.ModuleType):
            if get_user_file(value.__name__):
                self._visit_namespace(f"{value.__name__}.", vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.SimpleNamespace | Namespace) or get_user_file(type(value).__module__):
            self._visit_instance(name, value)

    def _visit_module(self, name: str, module: nn.Module) -> None:
        self._pending.append((name, type(module)))
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            return  # The first call of a lazy module cannot be undone.
        attributes = vars(module)
        for key in _MODULE_REGISTRIES:
            self._restorers.append(functools.partial(_write_content, attributes[key], dict(attributes[key])))
            for child, value in attributes[key].items():
                self._add_variable(f"{name}.{child}", value, functools.partial(attributes[key].__setitem__, child))
        hook_keys = [key for key in attributes if key.startswith("_") and key.endswith("_hooks")]
        self._pending += [(name, hook) for key in hook_keys for hook in attributes[key].values()]
        self._visit_namespace(f"{name}.", attributes, excluded={"training", *_MODULE_REGISTRIES, *hook_keys})

    def _visit_container(self, name: str, container: Any) -> None:
        if len(container) > _MAX_VISITED_ITEMS:
            return
        if isinstance(container, tuple):
            self._pending += [(f"{name}[{index}]", item) for index, item in enumerate(container)]
            return
        if isinstance(container, dict):
            self._restorers.append(functools.partial(_write_content, container, dict(container)))
        for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
            label = repr(key) if isinstance(key, _SCALAR_TYPES) else f"<{type(key).__name__} {id(key):#x}>"
            self._add_variable(f"{name}[{label}]", item, functools.partial(container.__setitem__, key))

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        if not get_user_file(module_name := function.__globals__.get("__name__")):
            # A library's decorator, such as torch.no_grad, holds the user's function in a cell.
            values = map(_read_cell, function.__closure__ or ())
            self._pending += [(name, value) for value in values if inspect.isfunction(value)]
            return
        self._visit_namespace(f"{function.__name__}.", vars(function))
        self._pending += [(f"{name}.__defaults__", function.__defaults__), (name, function.__kwdefaults__)]
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = _read_cell(cell)
            # The interpreter owns cells such as `__classdict__`.
            if value is not _MISSING and not key.startswith("__") and id(cell) not in self._visited:
                self._visited[id(cell)] = cell
                set_value = functools.partial(setattr, cell, "cell_contents")
                self._restorers.append(functools.partial(set_value, value))
                self._add_variable(f"{key} (in the closure of {name})", value, set_value)
        is_model_file = module_name == MODEL_MODULE_NAME
        self._visit_namespace("" if is_model_file else f"{module_name}.", function.__globals__)

    def _visit_class(self, cls: type) -> None:
        if get_user_file(cls.__module__):
            self._pending += [(base.__name__, base) for base in cls.__bases__]
            self._visit_attributes(cls.__name__, cls, vars(cls))

    def _visit_instance(self, name: str, instance: object) -> None:
        self._pending.append((name, type(instance)))
        self._visit_namespace(f"{name}.", getattr(instance, "__dict__", {}))
        slots = [key for key, _ in inspect.getmembers_static(type(instance), inspect.ismemberdescriptor)]
        values = {key: getattr(instance, key) for key in slots if not key.startswith("__") and hasattr(instance, key)}
        self._visit_attributes(name, instance, values)

    def _visit_attributes(self, name: str, owner: object, values: Mapping[str, Any]) -> None:
        for key, value in list(values.items()):
            self._restorers.append(functools.partial(_restore_attribute, owner, key, value))
            self._add_variable(f"{name}.{key}", value, functools.partial(setattr, owner, key))

    def _visit_namespace(self, prefix: str, namespace: dict[str, Any], excluded: set[str] | None = None) -> None:
        if id(namespace) in self._visited:
            return
        self._visited[id(namespace)] = namespace
        self._restorers.append(functools.partial(_write_content, namespace, dict(namespace)))
        for key, value in list(namespace.items()):
            if not key.startswith("__") and key not in (excluded or ()):
                self._add_variable(prefix + key, value, functools.partial(namespace.__setitem__, key))


def _get_address(tensor: Tensor) -> int | None:
    is_plain = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None


def _read_cell(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _restore_attribute(owner: object, key: str, value: Any) -> None:
    current = vars(owner).get(key) if isinstance(owner, type) else getattr(owner, key, _MISSING)
    if current is not value:
        setattr(owner, key, value)


def _get_generator_state(generator: Any) -> _GeneratorState:
    if isinstance(generator, np.random.Generator):
        state: Any = generator.bit_generator.state
    else:
        state = generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)
    return _GeneratorState(json.dumps(state, default=np.ndarray.tolist), state)


def _write_content(value: Any, content: Any) -> None:
    if isinstance(value, random.Random):
        value.setstate(content.state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = content.state
    elif isinstance(value, np.random.RandomState):
        value.set_state(content.state)
    elif _is_equal(value, content):
        return  # `value` may be read-only.
    elif isinstance(value, Tensor):
        value.data = content.clone()
    elif isinstance(value, np.ndarray):
        value[...] = content
    else:
        value.clear()
        if isinstance(value, dict):
            for key, item in content.items():  # `Counter.update` would add the counts.
                value[key] = item
        else:
            (value.update if isinstance(value, set) else value.extend)(content)


def _is_equal(first: Any, second: Any) -> bool:
    """Compare arrays, scalars and the states of generators by value, and containers' items by identity."""
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_comparable = _get_address(first) is not None and _get_address(second) is not None
        return is_comparable and torch.equal(first, second)
    if type(first) is not type(second) and not (isinstance(first, dict) and isinstance(second, dict)):
        return False
    if isinstance(first, np.ndarray):
        return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(first[key] is second[key] for key in first)
    if isinstance(first, list | deque):
        return len(first) == len(second) and all(item is other for item, other in zip(first, second, strict=True))
    return isinstance(first, (*_SCALAR_TYPES, set, _GeneratorState)) and bool(first == second)
