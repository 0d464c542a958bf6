"""Accessors for the `RunContext` that several built-in parts share."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.methods.server_model import ServerModel
from model_runtime.data import Array
from model_runtime.spec import Vector


def get_server_model(run: RunContext) -> ServerModel:
    assert run.workbench is not None
    return run.workbench


def get_base_weights(update: ClientUpdate, run: RunContext) -> Vector:
    """Return the weights that `update` started from. The recipe's `admit` must have checked that they are retained."""
    base_weights = run.past_weights(update.base_version)
    assert base_weights is not None
    return base_weights


def create_numpy_rng(run: RunContext) -> np.random.Generator:
    return np.random.default_rng(run.rng.getrandbits(64))


def pop_arrays(prefix: str, run: RunContext) -> dict[str, Array]:
    """Remove the built-in arrays whose keys start with `prefix`, and return them without that prefix."""
    arrays = run.builtin_arrays
    return {key.removeprefix(prefix): arrays.pop(key) for key in list(arrays) if key.startswith(prefix)}


@contextmanager
def open_array_scope(prefix: str, run: RunContext) -> Iterator[dict[str, Array]]:
    """Yield the arrays under `prefix` as a separate mapping, and store it back under `prefix` on exit.

    A part uses the mapping as the `builtin_arrays` of a nested run, to give another part a second, independent state.
    """
    arrays = pop_arrays(prefix, run)
    yield arrays
    run.builtin_arrays |= {prefix + key: array for key, array in arrays.items()}
