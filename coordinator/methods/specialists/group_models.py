"""Stores each group's model in the run's built-in state, and presents it to parts as a nested run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from coordinator.methods.context_helpers import open_array_scope, pop_arrays
from coordinator.methods.recipe import RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, GROUP_ID_KEY, RUN_NOTE_KEYS
from coordinator.state.fleet import Device
from model_runtime.spec import Vector

_GROUPS_KEY = RUN_NOTE_KEYS.reserve("groups")
_GROUP_SCOPE_PREFIX = ARRAY_KEYS.reserve("group/")

# A group's nested run holds these keys beside those of the parts that train its model.
GROUP_VERSION_KEY = RUN_NOTE_KEYS.reserve("version")
WEIGHT_FRACTION_KEY = RUN_NOTE_KEYS.reserve("share")
LATEST_WEIGHTS_KEY = ARRAY_KEYS.reserve("newest")
SERVED_WEIGHTS_KEY = ARRAY_KEYS.reserve("served")


def list_group_ids(run: RunContext) -> list[int]:
    return sorted(map(int, run.builtin_notes.get(_GROUPS_KEY, ())))


def get_active_group_id(device: Device, run: RunContext) -> int | None:
    """Return the device's group if it exists. A rollback deletes the groups, but not the devices' notes."""
    group_id: int | None = device.builtin_notes.get(GROUP_ID_KEY)
    return group_id if str(group_id) in run.builtin_notes.get(_GROUPS_KEY, ()) else None


def list_group_members(group_id: int, run: RunContext) -> list[Device]:
    devices = (run.fleet.devices[name] for name in run.fleet.member_sample_counts)
    return [device for device in devices if device.builtin_notes.get(GROUP_ID_KEY) == group_id]


def get_group_prefix(group_id: int) -> str:
    """Return the prefix of the group's keys in `run.builtin_arrays`."""
    return f"{_GROUP_SCOPE_PREFIX}{group_id}/"


def get_group_notes(group_id: int, run: RunContext) -> dict[str, Any]:
    notes: dict[str, Any] = run.builtin_notes[_GROUPS_KEY][str(group_id)]
    return notes


def get_latest_group_weights(group_id: int, run: RunContext) -> Vector:
    """Return the weights that the group's members train from."""
    return run.builtin_arrays[get_group_prefix(group_id) + LATEST_WEIGHTS_KEY]


def get_served_group_weights(group_id: int, run: RunContext) -> Vector:
    return run.builtin_arrays[get_group_prefix(group_id) + SERVED_WEIGHTS_KEY]


def create_group(group_id: int, weights: Vector, run: RunContext) -> None:
    run.builtin_notes.setdefault(_GROUPS_KEY, {})[str(group_id)] = {GROUP_VERSION_KEY: 1, WEIGHT_FRACTION_KEY: 1.0}
    run.builtin_arrays |= {
        get_group_prefix(group_id) + key: weights for key in (LATEST_WEIGHTS_KEY, SERVED_WEIGHTS_KEY)
    }


def delete_group(group_id: int, run: RunContext) -> None:
    del run.builtin_notes[_GROUPS_KEY][str(group_id)]
    pop_arrays(get_group_prefix(group_id), run)


@contextmanager
def open_group_context(group_id: int, run: RunContext) -> Iterator[RunContext]:
    """Yield a run with an empty buffer, and with the group's version, weights and built-in state."""
    notes = get_group_notes(group_id, run)
    with open_array_scope(get_group_prefix(group_id), run) as arrays:
        group_run = run.copy_with_state(version=notes[GROUP_VERSION_KEY], buffer=[])
        yield replace(group_run, weights=arrays[LATEST_WEIGHTS_KEY], builtin_arrays=arrays, builtin_notes=notes)
