"""Applies a control command to the checkpoint of a run that no coordinator is serving."""

from dataclasses import replace

from coordinator.core.events import RollBackModel, SetPaused
from coordinator.methods.recipe import PERSISTENT_KEY_PREFIX, remove_transient_keys
from coordinator.state.checkpoint import (
    BUILTIN_ARRAY_PREFIX,
    CANDIDATE_KEY,
    CUSTOM_ARRAY_PREFIX,
    SERVED_KEY,
    WEIGHTS_KEY,
    Checkpoint,
)
from coordinator.state.fleet import Fleet
from fleet_protocol import tensors

_PERSISTENT_ARRAY_PREFIXES = (BUILTIN_ARRAY_PREFIX + PERSISTENT_KEY_PREFIX, CUSTOM_ARRAY_PREFIX + PERSISTENT_KEY_PREFIX)


def apply_offline_command(checkpoint: Checkpoint, command: SetPaused | RollBackModel) -> Checkpoint:
    """Return the checkpoint to store after `command`. `checkpoint` must list every device, and is not modified."""
    if isinstance(command, SetPaused):
        return replace(checkpoint, state=checkpoint.state.model_copy(update={"is_paused": command.is_paused}))
    return _roll_back(checkpoint, command)


def _roll_back(checkpoint: Checkpoint, command: RollBackModel) -> Checkpoint:
    """Publish `command.weights` as the next version, and discard the open jobs and the method's transient state."""
    state = checkpoint.state.model_copy(deep=True)
    state.rollback_epoch += 1
    state.advance_version()
    # The version is published unquantized, which is valid under every `[compression]` setting.
    state.quantization_steps = None
    remove_transient_keys(state.builtin_notes)
    remove_transient_keys(state.custom_notes)
    evaluation = state.restore_evaluation(command.evaluation)

    fleet = Fleet((device.copy_after_restart() for device in checkpoint.devices), clock=state)
    for device in fleet.list_devices_with_jobs():
        fleet.close_job(device)

    arrays = {name: array for name, array in checkpoint.arrays.items() if name.startswith(_PERSISTENT_ARRAY_PREFIXES)}
    return Checkpoint(
        state,
        versions={state.version: tensors.encode_weights(command.weights)},
        arrays=arrays | dict.fromkeys((WEIGHTS_KEY, CANDIDATE_KEY, SERVED_KEY), command.weights),
        devices=fleet.drain_changed_devices(),
        evaluations=[] if evaluation.loss is None else [evaluation],
        log_entries=fleet.event_log.drain_entries(),
    )
