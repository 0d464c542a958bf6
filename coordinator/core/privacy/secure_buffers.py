"""The buffers of a private run, which store only sums of updates.

A full buffer is closed and saved, and only then released: its sum is unmasked, noise is added, and the aggregator
receives the result. The noise seed is saved with the buffer, so a release that a crash interrupts is repeated exactly.
"""

import math
from typing import Any, TypedDict

import numpy as np

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.methods.recipe import ClientUpdate
from coordinator.state.builtin_keys import ARRAY_KEYS, RUN_NOTE_KEYS
from coordinator.state.checkpoint import BufferEntry
from fleet_protocol import masking, secure_random
from fleet_protocol.masking import MAX_WEIGHT, MIN_WEIGHT, UnmaskRequest
from fleet_protocol.plans import PrivacyParameters
from fleet_protocol.secure_random import Uint32Array
from model_runtime.clipping import (
    clip_by_norm,
    compute_statistics_scale,
    inverse_transform_statistics,
    transform_statistics,
)
from model_runtime.spec import Vector

_BUFFERS_KEY = RUN_NOTE_KEYS.reserve("buffers")
_UPDATE_SUM_PREFIX = ARRAY_KEYS.reserve("sum/")
_BASE_SUM_PREFIX = ARRAY_KEYS.reserve("base/")
_MAX_STATISTICS_NOISE = 0.25
"""A standard deviation on the scale of the transformed statistics. A noisier release is applied only in part."""


class SecureBufferEntry(TypedDict):
    weight: int
    """The update's weight in units of `1 / MAX_WEIGHT`. It never exceeds `MAX_WEIGHT`."""
    staleness: int
    seal: dict[str, Any] | None
    """The serialized `EncapsulatedSeed` of a masked update."""


class SecureBuffer(TypedDict):
    name: str
    run: str
    """The ID of the run in which the buffer was opened."""
    entries: dict[str, SecureBufferEntry]
    seed: str | None
    """The seed of the noise. It is `None` while the buffer is open."""
    divisor: int
    """The update count by which the released sum is divided. It is at least the number of entries."""


class SecureBufferStore:
    def __init__(self, aggregator: Aggregator, protection: PrivacyParameters, noise_multiplier: float) -> None:
        """A release adds noise with a standard deviation of `noise_multiplier * protection.clip_norm`."""
        self._aggregator = aggregator
        self._run = aggregator.run
        self._spec = aggregator.run.spec
        self._protection = protection
        self._noise_multiplier = noise_multiplier
        self._local_noise_multiplier = protection.noise_multiplier or 0
        # No correctly clipped update has a larger norm.
        self._max_norm = protection.clip_norm * (1 + self._local_noise_multiplier * (math.sqrt(self._spec.size) + 10))
        # A run that was restored from its backup may already have released these buffers, with more updates in them.
        for buffer in [buffer for buffer in self.buffers if buffer["run"] != self._run.run_state.run_id]:
            self.discard_buffer(buffer)

    @property
    def buffers(self) -> list[SecureBuffer]:
        """The unreleased buffers, oldest first. Only the last can be open."""
        buffers: list[SecureBuffer] = self._run.builtin_notes.setdefault(_BUFFERS_KEY, [])
        return buffers

    @property
    def open_buffer(self) -> SecureBuffer | None:
        return self.buffers[-1] if self.buffers and self.buffers[-1]["seed"] is None else None

    @property
    def oldest_closed_buffer(self) -> SecureBuffer | None:
        return self.buffers[0] if self.buffers and self.buffers[0]["seed"] else None

    def add_update(self, update: ClientUpdate, weight: float) -> None:
        """Add `update` to the open buffer. `update.delta` includes the statistics, and may be masked."""
        run = self._run
        if (buffer := self.open_buffer) is None:
            name = f"{update.device}/{run.fleet.devices[update.device].job_count}"
            buffer = SecureBuffer(name=name, run=run.run_state.run_id, entries={}, seed=None, divisor=1)
            self.buffers.append(buffer)
        weight = min(MAX_WEIGHT, max(MIN_WEIGHT, round(MAX_WEIGHT * weight)))
        mask_seed = update.encapsulated_seed.model_dump() if update.encapsulated_seed else None
        buffer["entries"][update.device] = SecureBufferEntry(weight=weight, staleness=update.staleness, seal=mask_seed)
        vector = update.delta if mask_seed else clip_by_norm(update.delta, self._max_norm)
        self._accumulate(_UPDATE_SUM_PREFIX + buffer["name"], vector * vector.dtype.type(weight))
        if self._spec.statistics:
            base_weights = self._aggregator.version_store.get_weights(update.base_version)
            base = self._aggregator.statistics if base_weights is None else base_weights[self._spec.trainable_size :]
            self._accumulate(_BASE_SUM_PREFIX + buffer["name"], weight * transform_statistics(self._spec, base))

    def close_buffer(self, buffer: SecureBuffer, min_divisor: int) -> None:
        buffer["seed"] = secure_random.generate_seed().hex()
        buffer["divisor"] = max(min_divisor, len(buffer["entries"]))

    def build_unmask_request(self, buffer: SecureBuffer) -> UnmaskRequest:
        weighted_seeds = [(entry["seal"], entry["weight"]) for entry in buffer["entries"].values()]
        return UnmaskRequest.model_validate({"weighted_seeds": weighted_seeds})

    def discard_buffer(self, buffer: SecureBuffer) -> None:
        self.buffers.remove(buffer)
        for prefix in (_UPDATE_SUM_PREFIX, _BASE_SUM_PREFIX):
            self._run.builtin_arrays.pop(prefix + buffer["name"], None)

    def release_buffer(self, buffer: SecureBuffer, mask_sum: Uint32Array | None) -> bool:
        """Give the sum of `buffer` to the aggregator. Return `False` if it cannot be a sum of clipped updates."""
        entries = buffer["entries"]
        scaled_sum = self._run.builtin_arrays[_UPDATE_SUM_PREFIX + buffer["name"]]
        scaled_base_sum = self._run.builtin_arrays.get(_BASE_SUM_PREFIX + buffer["name"])
        self.discard_buffer(buffer)
        if mask_sum is not None:
            scaled_sum = masking.decode_fixed_point(scaled_sum - mask_sum, self._protection.max_magnitude)
        update_sum = np.divide(scaled_sum, MAX_WEIGHT, dtype=np.float32)
        total_weight = sum(entry["weight"] for entry in entries.values()) / MAX_WEIGHT
        if np.linalg.norm(update_sum) > 1.01 * total_weight * self._max_norm:
            return False
        if self._noise_multiplier:
            seed = bytes.fromhex(buffer["seed"] or "")
            noise_std = self._noise_multiplier * self._protection.clip_norm
            update_sum = secure_random.add_gaussian_noise(update_sum, seed, noise_std)
        delta_sum, change_sum = np.split(update_sum, [self._spec.trainable_size])
        statistics = None
        if scaled_base_sum is not None:
            base_sum = np.divide(scaled_base_sum, MAX_WEIGHT, dtype=np.float32)
            statistics = self._compute_statistics(base_sum, change_sum, total_weight, len(entries))
        self._aggregator.set_buffer(
            [BufferEntry(name, entry["staleness"], entry["weight"] / MAX_WEIGHT) for name, entry in entries.items()],
            delta_sum * np.float32(len(entries) / buffer["divisor"]),
            statistics,
        )
        self._aggregator.version_store.record_delta(np.divide(delta_sum, len(entries), dtype=np.float32))
        return True

    def _accumulate(self, key: str, vector: Any) -> None:
        arrays = self._run.builtin_arrays
        arrays[key] = arrays[key] + vector if key in arrays else vector

    def _compute_statistics(
        self, base_sum: Vector, change_sum: Vector, total_weight: float, update_count: int
    ) -> Vector:
        """Return the normalization statistics, moved towards the devices' values at the end of their jobs.

        Adding the devices' changes instead would overshoot, because those changes may be stale.
        """
        scale = compute_statistics_scale(self._spec, self._protection)
        current = transform_statistics(self._spec, self._aggregator.statistics)
        target = (base_sum + scale * change_sum) / total_weight
        noise_multiplier = self._noise_multiplier or self._local_noise_multiplier * math.sqrt(update_count)
        noise_std = noise_multiplier * self._protection.clip_norm * scale / total_weight
        rate = total_weight / update_count * _MAX_STATISTICS_NOISE / max(_MAX_STATISTICS_NOISE, noise_std)
        return inverse_transform_statistics(self._spec, np.asarray(current + rate * (target - current), np.float32))
