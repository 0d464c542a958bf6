"""Distribution shifts: input noise, concept shift, input permutation and class filtering."""

import math
from dataclasses import dataclass

import numpy as np

from coordinator.config.split_settings import SplitSettings
from covey.splits.labels import get_classes, require_class_labels
from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples


@dataclass(frozen=True)
class DistributionShift:
    """One device's data transformation. Apply it to test samples to evaluate a model on that device's distribution."""

    concept_group: int = 0
    """Devices in one group share a concept shift. Group 0 has none."""
    quarter_turn_count: int = 0
    label_mapping: tuple[int, ...] | None = None
    """The new label, indexed by the original label."""
    noise_std: float = 0
    noise_seed: int = 0
    permutation_seed: int | None = None
    """The seed of the feature permutation that is applied to every sample."""
    included_classes: tuple[int, ...] | None = None

    def apply(self, samples: Samples) -> Samples:
        if self.included_classes is not None:
            samples = samples.select_rows(np.flatnonzero(self.compute_inclusion_mask(samples.y)))
        x = samples.x
        if self.permutation_seed is not None:
            permutation = np.random.default_rng(self.permutation_seed).permutation(math.prod(x.shape[1:]))
            x = x.reshape(len(x), len(permutation)).take(permutation, axis=1).reshape(x.shape)
        if self.quarter_turn_count:
            shape, axes = infer_image_axes(samples)
            x = np.ascontiguousarray(np.rot90(x.reshape(shape), self.quarter_turn_count, axes)).reshape(x.shape)
        if self.noise_std:
            noise = np.random.default_rng(self.noise_seed).standard_normal(x.shape, np.float32)
            x = x.astype(np.float32) + np.float32(self.noise_std) * noise
        y = x if samples.y is samples.x else self.map_labels(samples.y)
        return Samples(x, y, samples.source, scaling=samples.scaling, holdout_keys=samples.holdout_keys)

    def compute_inclusion_mask(self, y: Array) -> Array:
        return np.ones(len(y), bool) if self.included_classes is None else np.isin(y.ravel(), self.included_classes)

    def map_labels(self, y: Array) -> Array:
        if not self.label_mapping:
            return y
        # A class that occurs only in the test set keeps its label.
        lookup_table = np.array([*self.label_mapping, *range(len(self.label_mapping), int(y.max(initial=0)) + 1)])
        return np.where(y < 0, y, lookup_table[np.maximum(y, 0).astype(np.int64)]).astype(y.dtype)


def create_device_shifts(
    pool: Samples, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> list[DistributionShift]:
    group_count = settings.groups if settings.concept_shift else 1
    if group_count > device_count:
        raise CoveyError(
            f"{device_count} devices cannot form {group_count} groups.",
            hint="Use more devices, or lower [split] groups.",
        )
    quarter_turn_counts = [0] * group_count
    label_mappings = _create_group_label_mappings(pool, group_count, rng) if settings.concept_shift == "labels" else {}
    if settings.concept_shift == "rotation":
        infer_image_axes(pool)  # Rejects inputs that are not square images.
        quarter_turn_counts = [0, 2] if group_count == 2 else list(range(group_count))
    # The groups are shuffled because a device's index also determines its noise and, in some splits, its classes.
    groups = rng.permutation(np.arange(device_count) % group_count).tolist()
    noise_stds = np.linspace(0, settings.noise, device_count).tolist()
    noise_seeds = rng.integers(2**63, size=device_count).tolist()
    return [
        DistributionShift(group, quarter_turn_counts[group], label_mappings.get(group), noise_std, noise_seed)
        for group, noise_std, noise_seed in zip(groups, noise_stds, noise_seeds, strict=True)
    ]


def _create_group_label_mappings(
    pool: Samples, group_count: int, rng: np.random.Generator
) -> dict[int, tuple[int, ...]]:
    classes = get_classes(require_class_labels(pool, "Permuting labels", "Remove [split] concept_shift."))
    if group_count > len(classes):
        raise CoveyError(
            f"{group_count} groups need distinct labels for every class, but the data has only {len(classes)} classes.",
            hint="Lower [split] groups.",
        )
    return create_label_mappings(classes, group_count, rng)


def create_label_mappings(classes: Array, group_count: int, rng: np.random.Generator) -> dict[int, tuple[int, ...]]:
    """Return a label mapping for each group except group 0.

    Group g shifts each label by g positions along one random cycle, so no two groups agree on any class.
    """
    cycle = rng.permutation(classes)
    mappings = {}
    for group in range(1, group_count):
        mapping = np.arange(cycle.max() + 1)
        mapping[cycle] = np.roll(cycle, group)
        mappings[group] = tuple(mapping.tolist())
    return mappings


def infer_image_axes(
    samples: Samples, hint: str = 'set [split] concept_shift = "labels"'
) -> tuple[tuple[int, ...], tuple[int, int]]:
    """Return the shape in which `samples.x` holds square images, and the two spatial axes of that shape."""
    shape = samples.x.shape
    if len(shape) == 2:
        side = math.isqrt(shape[1])
        shape = (shape[0], side, side) if side**2 == shape[1] else shape
    # Channels come first or last.
    for axis in (len(shape) - 2, len(shape) - 3):
        if axis >= 1 and shape[axis] == shape[axis + 1] > 1:
            return shape, (axis, axis + 1)
    raise CoveyError(
        f"Rotation needs square images, but each x in {samples.source} has shape {samples.x.shape[1:]}.",
        hint=f"Crop or pad the images, or {hint}.",
    )
