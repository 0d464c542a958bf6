"""Pisces: asynchronous training of the devices with the highest utility, at a pace that bounds their staleness."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import DEFAULT_JOB_STEPS, clamp_to_online_count, has_come
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.weighting import PolynomialStalenessWeight, ProductWeight, get_sample_count_weight
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS, RUN_NOTE_KEYS
from coordinator.state.checkpoint import BufferEntry
from coordinator.state.fleet import Device

_INITIAL_EXPLORATION_RATE = 0.9
_EXPLORATION_DECAY = 0.98
_MIN_EXPLORATION_RATE = 0.3
_STALENESS_HISTORY_SIZE = 5
_POOLED_VERSION_COUNT = 5
_GRACE_UPDATE_COUNT = 3
"""A device's first updates are never outliers, because an honest device with new classes starts with a high loss."""
_BLOCKED_REASON = "its losses lay far from the others' too often, so it gets no more jobs"

_EXPLORATION_RATE_KEY = RUN_NOTE_KEYS.reserve("exploration")
_LOSS_RMS_KEY = DEVICE_NOTE_KEYS.reserve("loss_rms")
_STALENESS_HISTORY_KEY = DEVICE_NOTE_KEYS.reserve("stalenesses")
_BASE_VERSION_KEY = DEVICE_NOTE_KEYS.reserve("base")
_IS_CHARGED_KEY = DEVICE_NOTE_KEYS.reserve("charged")
_CREDIT_COUNT_KEY = DEVICE_NOTE_KEYS.reserve("credits")
_IS_BLOCKED_KEY = DEVICE_NOTE_KEYS.reserve("barred")


def compute_utility(device: Device, staleness_exponent: float) -> float:
    loss = device.builtin_notes.get(_LOSS_RMS_KEY, device.loss or 0.0)
    mean_staleness = statistics.fmean(device.builtin_notes.get(_STALENESS_HISTORY_KEY, [0]))
    return float(device.sample_count * loss / (mean_staleness + 1) ** staleness_exponent)


@dataclass(frozen=True)
class UtilitySelection:
    """Keeps `concurrency` devices training: a random sample of new devices, and those with the highest utility."""

    concurrency: int
    staleness_exponent: float

    def __call__(self, run: RunContext) -> list[Device]:
        free_slot_count = self.concurrency - len(run.fleet.training)
        if free_slot_count <= 0:
            return []
        candidates = [device for device in run.fleet.idle.values() if not device.builtin_notes.get(_IS_BLOCKED_KEY)]
        new_devices = [device for device in candidates if not device.update_count]
        known_devices = [device for device in candidates if device.update_count]
        exploration_count = 0
        if new_devices:
            rate = run.builtin_notes.get(_EXPLORATION_RATE_KEY, _INITIAL_EXPLORATION_RATE)
            run.builtin_notes[_EXPLORATION_RATE_KEY] = max(_MIN_EXPLORATION_RATE, rate * _EXPLORATION_DECAY)
            drawn_count = sum(run.rng.random() < rate for _ in range(min(free_slot_count, len(candidates))))
            exploration_count = min(len(new_devices), max(drawn_count, free_slot_count - len(known_devices)))
        best_devices = heapq.nlargest(
            free_slot_count - exploration_count,
            known_devices,
            key=lambda device: compute_utility(device, self.staleness_exponent),
        )
        return [*run.rng.sample(new_devices, exploration_count), *best_devices]


@dataclass(frozen=True)
class BoundedStalenessTrigger:
    """Triggers at most `max_staleness` server steps during the longest running job."""

    max_staleness: int

    def __call__(self, run: RunContext) -> bool:
        job_times = [device.job_s for device in run.fleet.training.values()]
        if None in job_times:
            # A device with no measured job time is assumed to be as slow as the slowest online device.
            job_times = [device.job_s for device in run.fleet.online.values()]
        longest_job_s = max(filter(None, job_times), default=0.0)
        return has_come(run.stepped_at + longest_job_s / clamp_to_online_count(self.max_staleness, run), run)


@dataclass(frozen=True)
class LossOutlierFilter:
    """Records each update's loss and staleness, and blocks a device after `max_outlier_count` outlying losses."""

    max_outlier_count: int
    neighbour_radius: float
    min_pool_size: int

    def __call__(self, update: ClientUpdate, run: RunContext) -> str | None:
        notes = run.fleet.devices[update.device].builtin_notes
        staleness_history = [*notes.get(_STALENESS_HISTORY_KEY, []), update.staleness]
        notes[_STALENESS_HISTORY_KEY] = staleness_history[-_STALENESS_HISTORY_SIZE:]
        notes[_LOSS_RMS_KEY] = abs(update.loss) if update.loss_rms is None else update.loss_rms
        notes[_BASE_VERSION_KEY] = update.base_version
        notes[_IS_CHARGED_KEY] = False
        versions = range(update.base_version - _POOLED_VERSION_COUNT + 1, update.base_version + 1)
        devices = run.fleet.devices.values()
        pool = [device for device in devices if device.builtin_notes.get(_BASE_VERSION_KEY, versions.stop) in versions]
        if len(pool) >= self.min_pool_size:
            losses = [device.builtin_notes[_LOSS_RMS_KEY] for device in pool]
            outlier_indices = find_outlier_indices(losses, self.neighbour_radius, self.min_pool_size // 2)
            # If most losses are outliers there is no reference cluster, and charging them would block the whole fleet.
            if 2 * len(outlier_indices) < len(pool):
                for index in outlier_indices:
                    self._charge_credit(pool[index], run)
        return _BLOCKED_REASON if notes.get(_IS_BLOCKED_KEY) else None

    def _charge_credit(self, device: Device, run: RunContext) -> None:
        notes = device.builtin_notes
        # Pools overlap, and one outlying update must cost only one credit.
        if notes[_IS_CHARGED_KEY] or device.update_count < _GRACE_UPDATE_COUNT:
            return
        notes[_IS_CHARGED_KEY] = True
        notes[_CREDIT_COUNT_KEY] = notes.get(_CREDIT_COUNT_KEY, self.max_outlier_count) - 1
        if notes[_CREDIT_COUNT_KEY] <= 0:
            notes[_IS_BLOCKED_KEY] = True
            device.last_error = _BLOCKED_REASON
        run.fleet.file(device)


def find_outlier_indices(values: Sequence[float], radius: float, min_neighbour_count: int) -> list[int]:
    """Return the indices that DBSCAN labels as noise. In one dimension, and without clusters, this needs no library."""
    is_neighbour = np.abs(np.subtract.outer(values, values)) <= radius
    is_core = is_neighbour.sum(axis=1) >= min_neighbour_count
    return [int(index) for index in np.flatnonzero(~is_neighbour[:, is_core].any(axis=1))]


class SampleNormalizedMean(MeanDelta):
    """Divides by the buffer's sample count, because dividing by its weights would cancel the staleness discount."""

    def divisor(self, buffer: Sequence[BufferEntry]) -> float:
        return sum(entry.samples for entry in buffer) or 1


class Pisces(Preset):
    """Selects devices by utility, paces steps to bound staleness, and blocks outliers (Jiang et al. 2022)."""

    concurrency: PositiveInt = 20
    staleness_bound: PositiveInt | None = None
    exponent: NonNegativeFloat = 0.5
    credits: PositiveInt = 5
    outlier_radius: PositiveFloat = 0.5

    def recipe(self) -> Recipe:
        return Recipe(
            select=UtilitySelection(self.concurrency, self.exponent),
            steps=DEFAULT_JOB_STEPS,
            admit=LossOutlierFilter(self.credits, self.outlier_radius, self.concurrency),
            weigh=ProductWeight((get_sample_count_weight, PolynomialStalenessWeight(0.5))),
            ready=BoundedStalenessTrigger(self.staleness_bound or self.concurrency),
            combine=SampleNormalizedMean(),
            optimise=ServerSgd(),
        )
