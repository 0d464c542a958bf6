"""Periodically assigns the devices to groups, and initialises the models of new groups."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from coordinator.methods.recipe import RunContext
from coordinator.methods.specialists import clustering, group_models
from coordinator.methods.specialists.mixing_matrix import GroupMixingMatrix
from coordinator.methods.specialists.similarity import SimilarityMetric, get_embeddings, list_comparable_devices
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS, GROUP_ID_KEY, RUN_NOTE_KEYS
from model_runtime.data import Array
from model_runtime.spec import Vector

_REASSIGNMENT_INTERVAL_ROUNDS = 5
_MAX_CLUSTERED_DEVICE_COUNT = 300
"""Linkage compares every pair, so a larger fleet is sampled, and the other devices join their nearest group."""

_LAST_REASSIGNMENT_ROUND_KEY = RUN_NOTE_KEYS.reserve("regrouped_at")
REASSIGNED_JOB_NUMBER_KEY = DEVICE_NOTE_KEYS.reserve("moved_in_job")
"""The device's job count when its group last changed."""


@dataclass(frozen=True)
class GroupAssigner:
    similarity: SimilarityMetric
    cut_heights: tuple[float, ...]
    mixing_matrix: GroupMixingMatrix | None

    def reassign_if_due(self, global_weights: Vector, run: RunContext) -> None:
        """Reassign the devices that have a recent embedding. Any other device stays in its group."""
        if run.rounds < run.builtin_notes.get(_LAST_REASSIGNMENT_ROUND_KEY, 0.0) + _REASSIGNMENT_INTERVAL_ROUNDS:
            return
        run.builtin_notes[_LAST_REASSIGNMENT_ROUND_KEY] = run.rounds
        previous_group_ids = group_models.list_group_ids(run)
        previous_assignments = _get_assignments(run)
        comparable_names = list_comparable_devices(self.similarity, run)
        sample_size = min(len(comparable_names), _MAX_CLUSTERED_DEVICE_COUNT)
        sampled_names = sorted(run.rng.sample(comparable_names, sample_size))
        embeddings = get_embeddings(sampled_names, run)
        distances = (
            self.similarity.compute_distances(embeddings, embeddings, run.spec) if sampled_names else np.zeros((0, 0))
        )

        clusters = clustering.find_nested_groups(distances, self.cut_heights)
        groups = [[sampled_names[index] for index in cluster] for cluster in clusters]
        cluster_assignments = clustering.assign_group_ids(groups, previous_assignments, previous_group_ids)
        assignments = previous_assignments | cluster_assignments
        unclustered_names = [name for name in comparable_names if name not in cluster_assignments]
        if assignments and unclustered_names:
            sampled_group_ids = np.array([assignments.get(name, 0) for name in sampled_names])
            sampled_name_array = np.array(sampled_names)
            for name, row in self._iter_distance_rows(unclustered_names, embeddings, run):
                is_peer = sampled_name_array != name
                nearest_group_id = clustering.find_nearest_group(
                    row[is_peer], sampled_group_ids[is_peer], previous_assignments.get(name), max(self.cut_heights)
                )
                assignments[name] = nearest_group_id or 0
        assignments = {name: group_id for name, group_id in assignments.items() if group_id}
        assignments = clustering.drop_small_groups(assignments)

        apply_assignments(previous_assignments, assignments, global_weights, run)
        group_ids = group_models.list_group_ids(run)
        if self.mixing_matrix and group_ids and group_ids != previous_group_ids:
            sampled_group_ids = np.array([assignments.get(name, 0) for name in sampled_names])
            sample_counts = [
                sum(device.sample_count for device in group_models.list_group_members(group_id, run))
                for group_id in group_ids
            ]
            group_distances = _compute_group_distances(distances, sampled_group_ids, group_ids)
            self.mixing_matrix.initialize_state(np.array(sample_counts), group_distances, run)

    def _iter_distance_rows(
        self, device_names: list[str], reference_embeddings: Array, run: RunContext
    ) -> Iterator[tuple[str, Array]]:
        for batch in itertools.batched(device_names, _MAX_CLUSTERED_DEVICE_COUNT, strict=False):
            distances = self.similarity.compute_distances(get_embeddings(batch, run), reference_embeddings, run.spec)
            yield from zip(batch, distances, strict=True)


def apply_assignments(
    previous_assignments: Mapping[str, int], assignments: Mapping[str, int], global_weights: Vector, run: RunContext
) -> None:
    """Create and delete groups, and move the devices. A new group starts at the mean of its members' models."""
    previous_group_ids = set(group_models.list_group_ids(run))
    group_ids = set(assignments.values())
    for group_id in sorted(group_ids - previous_group_ids):
        sample_counts: Counter[int] = Counter()
        for name in assignments:
            if assignments[name] == group_id:
                sample_counts[previous_assignments.get(name, 0)] += run.fleet.member_sample_counts[name]
        source_weights = [
            group_models.get_latest_group_weights(source_id, run) if source_id else global_weights
            for source_id in sample_counts
        ]
        mean_weights = np.average(source_weights, axis=0, weights=list(sample_counts.values()))
        group_models.create_group(group_id, mean_weights.astype(np.float32), run)
    for group_id in previous_group_ids - group_ids:
        group_models.delete_group(group_id, run)
    for name, device in run.fleet.devices.items():
        notes = device.builtin_notes
        if notes.get(GROUP_ID_KEY) != assignments.get(name):
            notes.pop(GROUP_ID_KEY, None)
            notes[REASSIGNED_JOB_NUMBER_KEY] = device.job_count
            if name in assignments:
                notes[GROUP_ID_KEY] = assignments[name]
            run.fleet.file(device)


def _get_assignments(run: RunContext) -> dict[str, int]:
    """Return the group ID of each member that is in a group."""
    members = (run.fleet.devices[name] for name in run.fleet.member_sample_counts)
    group_ids = {device.name: group_models.get_active_group_id(device, run) for device in members}
    return {name: group_id for name, group_id in group_ids.items() if group_id}


def _compute_group_distances(device_distances: Array, device_group_ids: Array, group_ids: list[int]) -> Array:
    """Return the mean distances between groups. A group with no sampled member gets the largest device distance."""
    masks = [device_group_ids == group_id for group_id in group_ids]
    blocks = [[device_distances[np.ix_(row_mask, column_mask)] for column_mask in masks] for row_mask in masks]
    max_distance = device_distances.max(initial=1)
    means = np.array([[block.mean() if block.size else max_distance for block in row] for row in blocks])
    np.fill_diagonal(means, 0)
    return means
