"""Hierarchical clustering of devices by their pairwise distances."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from model_runtime.data import Array

MIN_GROUP_SIZE = 3
"""In a pair, each device could subtract its own update from the model's change, and recover the other's."""
MAX_GROUP_COUNT = 16
_MIN_SEPARATION_RATIO = 2.0
"""A group's mean distance to the rest of its parent cluster must exceed this multiple of its internal mean distance."""


def cluster_by_average_linkage(distances: Array, cut_height: float) -> list[list[int]]:
    """Return the clusters left by merging the nearest two while their mean distance is at most `cut_height`."""
    # SciPy is slow to import, and every command imports every method.
    from scipy.cluster.hierarchy import fcluster, linkage

    condensed_distances = distances[np.triu_indices(len(distances), 1)]
    labels = fcluster(linkage(condensed_distances, "average"), cut_height, "distance")
    return sorted(np.flatnonzero(labels == label).tolist() for label in set(labels))


def find_nested_groups(distances: Array, cut_heights: Sequence[float]) -> list[list[int]]:
    """Return the finest clusters that are large enough and well separated. The set of all devices is not a group."""
    if len(distances) <= MIN_GROUP_SIZE:
        return []
    return _split_cluster(list(range(len(distances))), distances, sorted(cut_heights, reverse=True))


def assign_group_ids(
    groups: Sequence[Sequence[str]], previous_assignments: Mapping[str, int], used_group_ids: Collection[int]
) -> dict[str, int]:
    """Return each device's group ID. A group inherits a previous group's ID if most of each is in the other."""
    clustered_names = {name for group in groups for name in group}
    previous_sizes = Counter(group_id for name, group_id in previous_assignments.items() if name in clustered_names)
    unused_ids = (group_id for group_id in itertools.count(1) if group_id not in used_group_ids)
    assignments: dict[str, int] = {}
    for group in groups:
        overlaps = Counter(previous_assignments[name] for name in group if name in previous_assignments)
        inherited_ids = (
            group_id
            for group_id, overlap in overlaps.items()
            if 2 * overlap > max(overlaps.total(), previous_sizes[group_id])
        )
        assignments |= dict.fromkeys(group, next(inherited_ids, None) or next(unused_ids))
    return assignments


def find_nearest_group(
    distances: Array, group_ids: Array, previous_group_id: int | None, cut_height: float
) -> int | None:
    """Return a device's group, given its `distances` to other devices and their `group_ids`, in which 0 means none.

    The device joins the nearest group within `cut_height`. To stay in its previous group it need only be nearer to that
    group than to the rest of the fleet. Without this hysteresis, noise would create and dissolve groups.
    """
    mean_distances = {
        int(group_id): float(distances[group_ids == group_id].mean()) for group_id in np.unique(group_ids) if group_id
    }
    nearest_id = min(mean_distances, key=mean_distances.__getitem__, default=None)
    if nearest_id is not None and mean_distances[nearest_id] <= cut_height:
        return nearest_id
    if previous_group_id is None or previous_group_id not in mean_distances:
        return previous_group_id
    other_distances = distances[group_ids != previous_group_id]
    should_stay = not other_distances.size or mean_distances[previous_group_id] < other_distances.mean()
    return previous_group_id if should_stay else None


def drop_small_groups(assignments: Mapping[str, int]) -> dict[str, int]:
    """Keep the `MAX_GROUP_COUNT` largest groups, if they have at least `MIN_GROUP_SIZE` members."""
    largest_groups = Counter(assignments.values()).most_common(MAX_GROUP_COUNT)
    retained_ids = {group_id for group_id, size in largest_groups if size >= MIN_GROUP_SIZE}
    return {name: group_id for name, group_id in assignments.items() if group_id in retained_ids}


def _split_cluster(parent: list[int], distances: Array, cut_heights: Sequence[float]) -> list[list[int]]:
    if not cut_heights:
        return []
    groups = []
    for cluster in cluster_by_average_linkage(distances[np.ix_(parent, parent)], cut_heights[0]):
        members = [parent[index] for index in cluster]
        if len(members) < MIN_GROUP_SIZE:
            continue
        subgroups = _split_cluster(members, distances, cut_heights[1:])
        remainder = sorted(set(members).difference(*subgroups))
        is_separated = _is_well_separated(members, parent, distances)
        if is_separated and len(remainder) >= MIN_GROUP_SIZE:
            groups += [*subgroups, remainder]
        elif is_separated and len(subgroups) < 2:
            groups.append(members)
        else:
            groups += subgroups
    return groups


def _is_well_separated(members: list[int], parent: list[int], distances: Array) -> bool:
    others = sorted(set(parent) - set(members))
    internal_distance = distances[np.ix_(members, members)][np.triu_indices(len(members), 1)].mean()
    return bool(others) and distances[np.ix_(members, others)].mean() > _MIN_SEPARATION_RATIO * internal_distance
