"""The aggregation loop: buffer updates, take a server step and publish a version, all as the recipe specifies."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from coordinator.core.aggregation.attachments import JobAttachmentStore
from coordinator.core.aggregation.spectral_norm import normalize_singular_vectors
from coordinator.core.aggregation.version_store import MAX_RECENT_VERSION_COUNT, ModelVersionStore
from coordinator.methods.combiners import accumulate_weighted_sum, sum_weights
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, remove_transient_keys
from coordinator.methods.server_model import PublicSetScore
from coordinator.state.builtin_keys import DELTA_SUM_KEY, STATISTICS_SUM_KEY
from coordinator.state.checkpoint import (
    BUILTIN_ARRAY_PREFIX,
    CANDIDATE_KEY,
    CUSTOM_ARRAY_PREFIX,
    TABLES_PREFIX,
    WEIGHTS_KEY,
    BufferEntry,
    Checkpoint,
)
from coordinator.state.fleet import Fleet
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol.transfer import Blob
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, Vector


class NonFiniteStepError(Exception):
    """A server step produced NaN or infinity, and was discarded with its buffer and the method's transient state."""


def _select_by_prefix[T](values: dict[str, T], prefix: str) -> dict[str, T]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


class Aggregator:
    """Accumulates updates in a buffer, and applies the buffer to the global weights in a server step.

    Each server step publishes the weights as a new version.
    """

    def __init__(
        self,
        recipe: Recipe,
        spec: ModelSpec,
        fleet: Fleet,
        checkpoint: Checkpoint,
        *,
        batch_size: int,
        seed: int,
        evaluate_on_public_set: Callable[[Vector], PublicSetScore] | None = None,
    ) -> None:
        state = checkpoint.state
        self.version_store = ModelVersionStore(spec, recipe.compression, checkpoint.versions, state.quantization_steps)
        self.candidate_weights: Vector = checkpoint.arrays[CANDIDATE_KEY]
        """The weights that will be served if their evaluation succeeds: the result of the recipe's `serve` part."""
        self._recipe = recipe
        self._spec = spec
        self._exact_weights: Vector = checkpoint.arrays[WEIGHTS_KEY]
        self._next_statistics: Vector | None = None
        self.run = RunContext(
            run_state=state,
            weights=self._exact_weights[: spec.trainable_size],
            past_weights=self._get_past_weights,
            fleet=fleet,
            spec=spec,
            batch_size=batch_size,
            rng=random.Random(f"{seed}/{state.version}"),
            memory=_select_by_prefix(checkpoint.arrays, CUSTOM_ARRAY_PREFIX),
            builtin_arrays=_select_by_prefix(checkpoint.arrays, BUILTIN_ARRAY_PREFIX),
            builtin_notes=state.builtin_notes,
            tables=_select_by_prefix(checkpoint.per_device_vectors, TABLES_PREFIX),
            classes=spec.trainable_tensor_sizes[-1] if spec.trainable[-1].shape == (spec.data.class_count,) else 0,
        )
        if evaluate_on_public_set:
            self.run.score_on_public = lambda trainable, statistics: evaluate_on_public_set(
                self._concatenate_weights(trainable, statistics)
            )
        self.attachments = JobAttachmentStore(fleet, checkpoint.per_device_vectors)
        if state.elapsed_s is None:
            # No device has seen this version yet, so it can still be quantized.
            self.version_store.publish_version(state.version, self._exact_weights)

    @property
    def statistics(self) -> Vector:
        """The normalization statistics of the latest version."""
        return self._exact_weights[self._spec.trainable_size :]

    def record_timing(self, update: ClientUpdate) -> None:
        device = self.run.fleet.devices[update.device]
        device.record_timing(update.steps, update.seconds, self.run.seconds - device.leased_at)

    def advance_rounds(self) -> None:
        """Count one accepted update. A round is one update per online device."""
        self.run.rounds += 1 / max(1, len(self.run.fleet.online))

    def add_update(self, update: ClientUpdate, statistics: Vector) -> str | None:
        """Add `update` to the buffer and return `None`, or return the method's reason for rejecting it."""
        self.record_timing(update)
        device = self.run.fleet.devices[update.device]
        if device.job:
            plan = device.job.plan
            attached = self.attachments.pop_vectors(device.name)
            update = replace(
                update,
                learning_rate=plan.learning_rate,
                momentum=plan.momentum,
                attached=attached,
                statistics=statistics,
            )
        if rejection_reason := self._recipe.admit(update, self.run):
            return rejection_reason
        with np.errstate(all="ignore"):
            weight = float(self._recipe.weigh(update, self.run))
            self._recipe.combine.fold(update, weight, self.run)
            if statistics.size:
                accumulate_weighted_sum(self.run, STATISTICS_SUM_KEY, weight, statistics)
        self.run.buffer.append(BufferEntry(update.device, update.staleness, weight, update.offset, update.samples))
        self.advance_rounds()
        self.version_store.record_delta(update.delta)
        return None

    def set_buffer(self, entries: list[BufferEntry], delta_sum: Vector, statistics: Vector | None) -> None:
        """Fill the buffer with `entries`, whose deltas are already summed in `delta_sum`.

        If `statistics` is not `None`, the next version uses those normalization statistics unchanged.
        """
        self.run.buffer = entries
        self.run.builtin_arrays[DELTA_SUM_KEY] = delta_sum
        self._next_statistics = statistics

    def step_if_ready(self) -> bool:
        run = self.run
        recipe = self._recipe
        if not run.buffer or not recipe.ready(run):
            return False
        with np.errstate(all="ignore"):
            trained = recipe.refine(recipe.optimise(recipe.combine.direction(run), run), run)
            statistics = self._merge_statistics() if self._next_statistics is None else self._next_statistics
            self._next_statistics = None
            weights = np.asarray(np.concatenate([trained, statistics]) if statistics.size else trained, np.float32)
            if not np.isfinite(np.dot(weights, weights)):
                self._clear_transient_state()
                raise NonFiniteStepError
        self._record_contributions()
        weights = normalize_singular_vectors(self._spec, weights)
        self._publish_version(weights)
        candidate = recipe.serve(self.candidate_weights, weights, run)
        self.candidate_weights = weights if candidate is weights else normalize_singular_vectors(self._spec, candidate)
        return True

    def restart_from(self, weights: Vector) -> None:
        """Publish `weights` as the next version, and discard the buffer and the method's transient state."""
        self._clear_transient_state()
        self._publish_version(weights)
        self.candidate_weights = weights

    def get_versions_in_use(self) -> dict[int, Blob]:
        fleet = self.run.fleet
        min_version = self.run.version - MAX_RECENT_VERSION_COUNT
        online_versions = {device.job.version for device in fleet.training.values() if device.job}
        offline_versions = {device.job.version for device in fleet.offline_with_job.values() if device.job}
        in_use = (
            {self.run.version} | online_versions | {version for version in offline_versions if version >= min_version}
        )
        return {version: blob for version, blob in self.version_store.versions.items() if version in in_use}

    def get_checkpoint_arrays(self) -> dict[str, Array]:
        builtin = {BUILTIN_ARRAY_PREFIX + name: array for name, array in self.run.builtin_arrays.items()}
        custom = {CUSTOM_ARRAY_PREFIX + name: array for name, array in self.run.memory.items()}
        return {WEIGHTS_KEY: self._exact_weights, CANDIDATE_KEY: self.candidate_weights, **builtin, **custom}

    def get_per_device_vectors(self) -> dict[str, SpillableVector]:
        tables = {TABLES_PREFIX + name: vector for name, vector in self.run.tables.items()}
        return tables | self.attachments.get_open_job_vectors()

    def _concatenate_weights(self, trainable: Vector, statistics: Vector | None) -> Vector:
        statistics = self.statistics if statistics is None else statistics
        return np.concatenate([trainable, statistics], dtype=np.float32)

    def _record_contributions(self) -> None:
        """Log each buffered update's weight. Call this only after a server step, so that no discarded update counts."""
        divisor = self._recipe.combine.divisor(self.run.buffer) or 1
        for entry in self.run.buffer:
            self.run.fleet.event_log.record_contribution(entry.device, entry.weight / divisor)

    def _publish_version(self, weights: Vector) -> None:
        run = self.run
        self._exact_weights = weights
        run.weights = weights[: self._spec.trainable_size]
        run.run_state.advance_version()
        self.version_store.publish_version(run.version, weights)

    def _clear_transient_state(self) -> None:
        run = self.run
        run.buffer = []
        run.tables = {}
        for mapping in run.state_mappings:
            remove_transient_keys(mapping)

    def _merge_statistics(self) -> Vector:
        """Return the normalization statistics of the next version.

        They are a convex combination for any update weights and optimizer, so that no variance becomes negative.
        """
        weighted_sum = self.run.builtin_arrays.pop(STATISTICS_SUM_KEY, None)
        total_weight = sum_weights(self.run.buffer)
        if weighted_sum is None or total_weight <= 0:
            return self.statistics
        rate = min(1.0, total_weight / self._recipe.combine.divisor(self.run.buffer))
        return (1 - rate) * self.statistics + rate * (weighted_sum / total_weight)

    def _get_past_weights(self, version: int) -> Vector | None:
        weights = self.version_store.get_weights(version)
        return None if weights is None else weights[: self._spec.trainable_size]
