"""Control variates for the global model, in which an update also corrects the stale variates of its device's group."""

from dataclasses import dataclass

import numpy as np

from coordinator.methods.combiners import accumulate_weighted_sum
from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.methods.scaffold import CONTROL_VARIATES, ControlVariateMean
from coordinator.methods.specialists.group_models import (
    get_active_group_id,
    get_group_prefix,
    list_group_ids,
    list_group_members,
)
from coordinator.state.builtin_keys import ARRAY_KEYS, GROUP_ID_KEY
from model_runtime.spec import Vector

_VARIATE_CHANGE_SUM_KEY = ARRAY_KEYS.reserve("surprise")


@dataclass(frozen=True)
class GroupControlVariateMean(ControlVariateMean):
    """Adds a fraction of each change in a device's control variate to those of its group's other members.

    Members that report in the same server step are skipped: their variates are current, and the change would overshoot.
    """

    propagation_rate: float = 0.2

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        previous_variate = CONTROL_VARIATES.get_vector(update.device, run)
        super().fold(update, weight, run)
        group_id = get_active_group_id(run.fleet.devices[update.device], run)
        if self.propagation_rate and group_id:
            change = CONTROL_VARIATES.get_vector(update.device, run) - previous_variate
            accumulate_weighted_sum(run, get_group_prefix(group_id) + _VARIATE_CHANGE_SUM_KEY, 1.0, change)

    def direction(self, run: RunContext) -> Vector:
        for group_id in list_group_ids(run):
            change_sum = run.builtin_arrays.pop(get_group_prefix(group_id) + _VARIATE_CHANGE_SUM_KEY, None)
            if change_sum is not None:
                self._propagate_change(group_id, change_sum, run)
        return super().direction(run)

    def _propagate_change(self, group_id: int, change_sum: Vector, run: RunContext) -> None:
        reported_names = [entry.device for entry in run.buffer]
        devices = run.fleet.devices
        update_count = sum(devices[name].builtin_notes.get(GROUP_ID_KEY) == group_id for name in reported_names)
        # This equals applying the updates in turn, each by `propagation_rate` of the remaining difference.
        factor = (1 - (1 - self.propagation_rate) ** update_count) / max(1, update_count)
        change = np.multiply(change_sum, factor, dtype=np.float32)
        for peer in list_group_members(group_id, run):
            if peer.name in reported_names:
                continue
            first_tensor = run.spec.find_first_trained_tensor(peer.max_weight_count) if peer.max_weight_count else 0
            offset = run.spec.get_trained_slice(first_tensor).start
            variate = CONTROL_VARIATES.get_vector(peer.name, run) + change
            CONTROL_VARIATES.store_for_device(peer.name, variate, run, sample_count=peer.sample_count, offset=offset)
