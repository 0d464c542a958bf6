"""Stores the latest vector of each device, in memory up to a limit and then on disk, with their running sum."""

from dataclasses import dataclass

import numpy as np

from coordinator.methods.combiners import compute_linear_combination, iter_segments
from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, RUN_NOTE_KEYS, TABLE_KEYS
from coordinator.state.spillable_vector import SpillableVector
from model_runtime.data import Array
from model_runtime.spec import Vector


@dataclass(frozen=True)
class DeviceVectorTable:
    """A table of one vector for each device. Creating it reserves `name`, so create it once, at module level.

    A member that has not reported counts as a zero vector. A partially trained vector counts only from its offset.
    """

    name: str
    is_sample_weighted: bool

    def __post_init__(self) -> None:
        RUN_NOTE_KEYS.reserve(self.name)
        ARRAY_KEYS.reserve(self.name)
        TABLE_KEYS.reserve(f"{self.name}/")

    def get_vector(self, device_name: str, run: RunContext) -> Vector:
        stored_vector = run.tables.get(f"{self.name}/{device_name}")
        return stored_vector.load_vector() if stored_vector else np.zeros_like(run.weights)

    def store_for_update(self, update: ClientUpdate, vector: Vector, run: RunContext) -> None:
        self.store_for_device(update.device, vector, run, sample_count=update.samples, offset=update.offset)

    def store_for_device(
        self, device_name: str, vector: Vector, run: RunContext, *, sample_count: int = 1, offset: int = 0
    ) -> None:
        # A removal replaces the sum with a new array, which no checkpoint references yet.
        is_sum_new = self._remove_device(device_name, run)
        weight = self._get_weight(sample_count)
        vector = vector.astype(np.float32, copy=bool(offset))
        if offset:
            vector[:offset] = 0
        run.tables[f"{self.name}/{device_name}"] = SpillableVector.from_vector(vector)
        self._get_entries(run)[device_name] = [weight, offset]
        self._add_to_sum(weight, vector, run, in_place=is_sum_new)

    def compute_mean(self, run: RunContext) -> Vector:
        """Return the mean over all members."""
        entries = self._prune_entries(run)
        if not entries:
            return np.zeros_like(run.weights)
        members = run.fleet.member_sample_counts
        weight_by_offset = {0: sum(self._get_weight(count) for name, count in members.items() if name not in entries)}
        for weight, offset in entries.values():
            weight_by_offset[offset] = weight_by_offset.get(offset, 0) + weight
        mean = np.empty_like(run.weights)
        total_weight = 0
        for segment in iter_segments(weight_by_offset, mean.size):
            total_weight += weight_by_offset[segment.start]
            np.divide(run.builtin_arrays[self.name][segment], max(total_weight, 1), out=mean[segment])
        return mean

    def compute_mean_excluding(self, excluded_device_name: str | None, run: RunContext) -> Vector | None:
        """Return the mean over the other members that have reported, or `None`. All offsets must be 0."""
        entries = self._prune_entries(run)
        total_weight = sum(weight for name, (weight, _) in entries.items() if name != excluded_device_name)
        if not total_weight:
            return None
        total = run.builtin_arrays[self.name]
        if excluded_device_name in entries:
            total = total - entries[excluded_device_name][0] * self.get_vector(excluded_device_name, run)
        return np.asarray(total / total_weight, np.float32)

    def _prune_entries(self, run: RunContext) -> dict[str, list[int]]:
        """Remove the vectors of excluded devices, which must no longer affect the model, and return the entries."""
        entries = self._get_entries(run)
        for device_name in sorted(entries.keys() - run.fleet.member_sample_counts.keys()):
            self._remove_device(device_name, run)
        return entries

    def _remove_device(self, device_name: str, run: RunContext) -> bool:
        """Return whether the device had an entry."""
        if entry := self._get_entries(run).pop(device_name, None):
            self._add_to_sum(-entry[0], run.tables.pop(f"{self.name}/{device_name}").load_vector(), run)
        return bool(entry)

    def _add_to_sum(self, weight: int, vector: Vector, run: RunContext, *, in_place: bool = False) -> None:
        arrays = run.builtin_arrays
        # The sum is float64, because it lasts for the whole run and its rounding errors accumulate.
        total: Array = arrays[self.name] if self.name in arrays else np.zeros(vector.size)
        arrays[self.name] = compute_linear_combination(1.0, total, weight, vector, out=total if in_place else None)

    def _get_weight(self, sample_count: int) -> int:
        return sample_count if self.is_sample_weighted else 1

    def _get_entries(self, run: RunContext) -> dict[str, list[int]]:
        """Return the averaging weight and the offset of each device's vector, by device name."""
        entries: dict[str, list[int]] = run.builtin_notes.setdefault(self.name, {})
        return entries
