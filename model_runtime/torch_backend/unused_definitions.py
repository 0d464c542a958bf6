"""Recognises what other frameworks' conventions define in a model file: a loss, metrics, an optimiser or a scheduler.

A definition that `build`, `loss` or `forward` uses needs no handling. An unused one is either taken as the
loss or reported, so that none is ignored silently.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from model_runtime.user_code import find_reachable_names, get_user_file

_NAME_PATTERNS = {
    "loss": r"criterion|loss(_?(fn|func|function))?",
    "metrics": r"metrics|metrics?_fn",
    "optimiser": r"optimi[sz]ers?",
    "scheduler": r"(lr_)?schedulers?|lr_schedule",
}
_FACTORY_PREFIX = r"((build|calculate|compute|configure|create|get|make)_)?"
_ROLES_BY_STEP_METHOD = {"training_step": "loss", "validation_step": "metrics", "test_step": "metrics"}
_LOSS_ALIAS = re.compile(rf"((calculate|compute)_)?({_NAME_PATTERNS['loss']})", re.IGNORECASE)
_NON_OUTPUT_PARAMETER = re.compile(r"model|module|net|network|self|batch|y|y_?true|targets?|labels?|truth")
_ENTRY_POINTS = ("build", ".forward", ".train", ".backward")
_HINTS_BY_ROLE = {
    "loss": "define the loss as loss(output, target) at the top level of the model file",
    "metrics": "Covey reports its own metrics, so compute others on the file that `covey export` writes",
    "optimiser": "set [training] optimiser, learning_rate, momentum and weight_decay in covey.toml",
    "scheduler": "set [training] schedule in covey.toml",
}


@dataclass(frozen=True)
class UnusedDefinition:
    name: str
    """A global's name, or `Class.attribute`."""
    role: str
    value: object

    @property
    def hint(self) -> str:
        return _HINTS_BY_ROLE[self.role]


def find_unused_definitions(
    file: Path, namespace: Mapping[str, Any], module: nn.Module, loss_name: str
) -> list[UnusedDefinition]:
    """Return the conventional definitions in `namespace` and on `module` that training would not use.

    `namespace` contains the globals of `file`, and `loss_name` is the global that serves as the loss.
    """
    candidates = {**dict(_list_globals(namespace)), **dict(_list_attributes(module))}
    candidates.pop("loss", None)
    if not candidates:
        return []
    owners = [namespace["build"], namespace.get(loss_name)]
    owners += [base for layer in module.modules() for base in type(layer).__mro__]
    files = {file, *filter(None, (get_user_file(getattr(owner, "__module__", None)) for owner in owners))}
    reachable = find_reachable_names(files, (*_ENTRY_POINTS, loss_name))
    return [definition for key, definition in candidates.items() if key not in reachable]


def find_loss_alias(file: Path, namespace: Mapping[str, Any], module: nn.Module) -> str | None:
    """Return the name of an unused global that can be called as `loss(output, target)`.

    It must use every other loss that the file defines.
    """
    for candidate in filter(_is_loss_alias, find_unused_definitions(file, namespace, module, "loss")):
        if all(unused.role != "loss" for unused in find_unused_definitions(file, namespace, module, candidate.name)):
            return candidate.name
    return None


def _is_loss_alias(definition: UnusedDefinition) -> bool:
    value = definition.value
    if not _LOSS_ALIAS.fullmatch(definition.name) or inspect.isclass(value) or not callable(value):
        return False
    return _takes_output_and_target(value.forward if isinstance(value, nn.Module) else value)


def _takes_output_and_target(function: Callable[..., Any]) -> bool:
    try:
        arguments = inspect.signature(function).bind("output", "target").arguments
    except (TypeError, ValueError):
        return False
    return not _NON_OUTPUT_PARAMETER.fullmatch(next(iter(arguments)))


def _get_role(name: str, value: object) -> str | None:
    if isinstance(value, torch.optim.Optimizer):
        return "optimiser"
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return "scheduler"
    if value is None or inspect.ismodule(value):
        return None
    roles = (
        role for role, pattern in _NAME_PATTERNS.items() if re.fullmatch(f"{_FACTORY_PREFIX}({pattern})", name.lower())
    )
    return next(roles, None)


def _list_globals(namespace: Mapping[str, Any]) -> Iterator[tuple[str, UnusedDefinition]]:
    for name, value in namespace.items():
        role = _get_role(name, value)
        if role and not _is_library_import(name, value):
            yield name, UnusedDefinition(name, role, value)


def _is_library_import(name: str, value: object) -> bool:
    """Return whether `value` is a library's class or function under its own name, such as `Optimizer`."""
    return getattr(value, "__name__", None) == name and not get_user_file(getattr(value, "__module__", None))


def _list_attributes(module: nn.Module) -> Iterator[tuple[str, UnusedDefinition]]:
    classes = [base for base in type(module).__mro__ if get_user_file(base.__module__)]
    members = {name: value for base in reversed(classes) for name, value in vars(base).items()}
    # A Sequential calls its children without naming them.
    children = {} if isinstance(module, nn.Sequential) else dict(module.named_children())
    if classes:
        members |= vars(module) | children
    for name, value in members.items():
        role = _ROLES_BY_STEP_METHOD.get(name) or _get_role(name, value)
        # An attribute such as `self.metrics = {}` only collects results.
        is_definition = callable(value) or isinstance(value, classmethod) or role in ("optimiser", "scheduler")
        if role and is_definition:
            yield f".{name}", UnusedDefinition(f"{type(module).__name__}.{name}", role, value)
