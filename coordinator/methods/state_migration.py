"""Migrates the method state of a run that was stored when all parts shared one namespace."""

import copy
import re
from dataclasses import replace

from coordinator.state.checkpoint import BUILTIN_ARRAY_PREFIX, CUSTOM_ARRAY_PREFIX, Checkpoint
from coordinator.state.fleet import Fleet

_SECURE_BUFFER_ARRAY_PREFIXES = ("memory/sum/", "memory/base/")


def migrate_method_state(checkpoint: Checkpoint, fleet: Fleet, *, has_user_parts: bool) -> Checkpoint:
    """Return `checkpoint` in the current layout. Its state and the devices of `fleet` are modified in place.

    A checkpoint that is already in the current layout is unchanged.
    """
    if has_user_parts and not checkpoint.state.has_custom_namespace:
        checkpoint = _copy_to_custom_namespace(checkpoint, fleet)
    return _rename_colliding_keys(checkpoint)


def _copy_to_custom_namespace(checkpoint: Checkpoint, fleet: Fleet) -> Checkpoint:
    """Copy every key, since the old layout does not record whether a user's part or a built-in one wrote it.

    A private run's buffers are not copied. Their sums have no noise yet, and must be deleted with their noise seeds.
    """
    state = checkpoint.state
    state.has_custom_namespace = True
    state.custom_notes = copy.deepcopy(state.builtin_notes)
    if state.privacy:
        state.custom_notes.pop("buffers", None)
    for device in list(fleet.devices.values()):
        if device.builtin_notes:
            device.custom_notes = copy.deepcopy(device.builtin_notes)
            fleet.file(device)
    custom_arrays = {
        CUSTOM_ARRAY_PREFIX + name.removeprefix(BUILTIN_ARRAY_PREFIX): array
        for name, array in checkpoint.arrays.items()
        if name.startswith(BUILTIN_ARRAY_PREFIX)
        and not (state.privacy and name.startswith(_SECURE_BUFFER_ARRAY_PREFIXES))
    }
    return replace(checkpoint, arrays=checkpoint.arrays | custom_arrays)


def _rename_colliding_keys(checkpoint: Checkpoint) -> Checkpoint:
    """Rename the keys that two built-in parts shared."""
    # `fedcompass` stored a list under the key where `specialists` stores a dict.
    notes = checkpoint.state.builtin_notes
    if isinstance(notes.get("groups"), list):
        notes["arrival_groups"] = notes.pop("groups")

    # `sageflow` stored its sums under the prefix of the `specialists` groups.
    arrays = {
        re.sub(r"^memory/group/(\d+)$", r"memory/staleness_sum/\1", name): array
        for name, array in checkpoint.arrays.items()
    }

    # The distillation of `mutual-kl` and `fccl` stored its Adam moments under the server optimiser's keys.
    if "memory/public-tables" in arrays:
        for moment in ("mean", "square"):
            if f"memory/{moment}" in arrays and f"memory/student/{moment}" not in arrays:
                arrays[f"memory/student/{moment}"] = arrays.pop(f"memory/{moment}")
    return replace(checkpoint, arrays=arrays)
