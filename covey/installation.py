"""Checks that this interpreter can import Covey's packages, and raises `ImportError` with the cause if it cannot.

This module imports none of those packages at load time, because a user's module may shadow any of them.
"""

import importlib
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

_INSTALL_DIRECTORY = Path(__file__).parent.parent
_AGENT_PACKAGES = ("fleet_protocol", "model_runtime", "edge_agent")
_COORDINATOR_PACKAGES = ("coordinator", "covey_tasks")
_COORDINATOR_LIBRARIES = ("torch", "onnx", "rich")


def check_agent_installation() -> None:
    """Raise `ImportError` if another module shadows a package that the agent needs."""
    check_not_shadowed(_AGENT_PACKAGES)


def check_coordinator_installation() -> None:
    """Raise `ImportError` if a package is shadowed, Python is too old, or the `coordinator` extra is not installed."""
    check_not_shadowed(_AGENT_PACKAGES + _COORDINATOR_PACKAGES)
    if find_spec("coordinator"):
        # Importing the package checks the Python version.
        importlib.import_module("coordinator")
    if missing := [name for name in ("coordinator", *_COORDINATOR_LIBRARIES) if not find_spec(name)]:
        raise ImportError(
            f"This install is the agent alone (it lacks {', '.join(missing)}). Use `covey-agent` and `covey.Predictor` "
            'here, or install the coordinator with `pip install ".[coordinator]"` in a clone of Covey.'
        )


def check_not_shadowed(packages: Iterable[str]) -> None:
    """Raise `ImportError` if importing one of `packages` would load a file that was not installed with `covey`."""
    for package in packages:
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            continue
        origin = Path(spec.origin)
        is_package = spec.submodule_search_locations is not None
        if not (is_package and origin.parent.parent == _INSTALL_DIRECTORY):
            path = origin.parent if is_package else origin
            raise ImportError(
                f"{path} shadows Covey's package `{package}`. Rename it, or move it off the import path.",
                name=package,
                path=str(origin),
            )
