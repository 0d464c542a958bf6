"""Splits a pool of samples into one shard per device, according to the `[split]` settings."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from coordinator.config.split_settings import SplitSettings
from covey.splits.distribution_shifts import DistributionShift, create_device_shifts
from covey.splits.labels import get_classes, group_rows_by_value, infer_class_labels, require_class_labels
from covey.splits.natural_split import format_device_id, read_device_ids
from covey.splits.quotas import QUOTA_FUNCTIONS
from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples
from model_runtime.holdout import has_windows, limit_held_out_fraction
from model_runtime.layout import Layout
from model_runtime.spec import IGNORE_INDEX

logger = logging.getLogger("covey")

_MAX_ASSIGNED_ROW_COUNT = 250_000_000
"""At this limit, the int32 row indices use 1 GB."""


@dataclass(frozen=True, eq=False)
class SharedSubset:
    """A device's subset of the shared set, sampled on demand because storing all devices' indices is too costly."""

    shared_samples: Samples = field(repr=False)
    sample_count: int
    seed: int

    def sample_row_indices(self) -> Array:
        return np.random.default_rng(self.seed).choice(len(self.shared_samples), self.sample_count, replace=False)


@dataclass(frozen=True, eq=False)
class Shard:
    """One device's data, stored as row indices into a pool that all shards reference."""

    pool: Samples = field(repr=False)
    row_indices: Array = field(repr=False)
    shift: DistributionShift
    shared_subset: SharedSubset | None = None
    name: str | None = None
    """The device ID in a natural split, and otherwise `None`."""
    layout: Layout = field(default_factory=Layout, repr=False)
    """The layout with which the pool was read."""

    def __len__(self) -> int:
        return len(self.row_indices) + (self.shared_subset.sample_count if self.shared_subset else 0)

    def load_samples(self) -> Samples:
        """Return the device's own samples with `shift` applied, followed by its unshifted subset of the shared set."""
        x = self.shift.apply(self.pool.select_rows(self.row_indices)).x
        if self.shared_subset:
            x = np.concatenate([x, self.shared_subset.shared_samples.x[self.shared_subset.sample_row_indices()]])
        y = x if self.pool.y is self.pool.x else self.get_targets()
        return Samples(x, y, self.pool.source, holdout_keys=self._get_holdout_keys())

    def _get_holdout_keys(self) -> Array | None:
        if self.pool.holdout_keys is None:
            return None
        keys: Array = self.pool.holdout_keys[self.row_indices]
        if self.shared_subset:
            return np.concatenate(
                [keys, self.shared_subset.shared_samples.get_holdout_keys()[self.shared_subset.sample_row_indices()]]
            )
        return keys

    def get_targets(self) -> Array:
        """Return `load_samples().y` without loading the inputs."""
        y = self.shift.map_labels(self.pool.y[self.row_indices])
        return (
            np.concatenate([y, self.shared_subset.shared_samples.y[self.shared_subset.sample_row_indices()]])
            if self.shared_subset
            else y
        )


@dataclass(frozen=True, eq=False)
class ShardedDataset:
    shards: list[Shard]
    shared_samples: Samples | None
    """The class-balanced shared set, which is excluded from every device's own samples."""
    pool: Samples
    """The pool that the shards reference. It has holdout keys if it contains windows."""


def split_dataset(
    pool: Samples, device_count: int, settings: SplitSettings, seed: int, layout: Layout | None = None
) -> ShardedDataset:
    """Split `pool` into `device_count` shards. A natural split instead has one shard per distinct device ID."""
    # The random streams are separate so that adding a shift does not change any device's rows.
    row_rng, shift_rng, shared_rng = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(3))
    layout = layout or Layout()
    device_ids = None if settings.column is None else read_device_ids(pool, settings.column, layout)
    shared_rows = _select_shared_rows(pool, device_ids, device_count, settings, shared_rng)
    private_rows = np.delete(np.arange(len(pool), dtype=np.int32), shared_rows)
    if device_ids is None:
        rows_by_device = _assign_rows(pool, private_rows, device_count, settings, row_rng)
    else:
        rows_by_device = group_rows_by_value(device_ids, private_rows)
    subset_size = round(len(shared_rows) * settings.shared_per_device)
    if pool.holdout_keys is not None or has_windows(pool.x):
        pool = _pin_holdout_keys(pool, max(max(map(len, rows_by_device)) + subset_size, len(shared_rows)))
    shared_samples = pool.select_rows(shared_rows) if settings.shared else None
    shards = []
    for rows, shift in zip(
        rows_by_device, create_device_shifts(pool, len(rows_by_device), settings, shift_rng), strict=True
    ):
        shared_subset = (
            SharedSubset(shared_samples, subset_size, int(shared_rng.integers(2**63))) if shared_samples else None
        )
        name = None if device_ids is None else format_device_id(device_ids[rows[0]])
        shards.append(Shard(pool, rows, shift, shared_subset, name, layout))
    return ShardedDataset(shards, shared_samples, pool)


def _pin_holdout_keys(pool: Samples, max_shard_size: int) -> Samples:
    """Keep each window's holdout keys from its source file, so no device trains on rows that another holds out.

    A large device lowers its held-out fraction. Every device must then use that fraction, so higher keys are set to 1.
    """
    keys = pool.get_holdout_keys()
    return replace(
        pool,
        holdout_keys=np.where(keys < limit_held_out_fraction(1, max_shard_size), keys, np.float32(1)),
        peak_sample_count=0,
    )


def _select_shared_rows(
    pool: Samples, device_ids: Array | None, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Return the row indices of the shared set (Zhao et al. 2018), with the same number from each class."""
    if not settings.shared:
        return np.empty(0, np.int64)
    labels = require_class_labels(pool, "A shared set", "Remove [split] shared.")
    private_sample_count = min(
        len(pool) / (1 + settings.shared), device_count * (settings.samples_per_device or len(pool))
    )
    classes = get_classes(labels)
    samples_per_class = round(settings.shared * private_sample_count / len(classes))
    if not samples_per_class:
        raise CoveyError(
            f"The shared set is too small to hold one sample of each of {len(classes)} classes.",
            hint="Raise [split] shared.",
        )
    candidates = rng.permutation(len(pool))
    if device_ids is not None:
        # Reserve one sample per device ID, so that no device becomes empty.
        candidates = np.delete(candidates, np.unique(device_ids[candidates], return_index=True)[1])
    candidates = candidates[labels[candidates] != IGNORE_INDEX]
    available_counts = np.bincount(labels[candidates], minlength=classes[-1] + 1)[classes]
    if available_counts.min() <= samples_per_class:
        raise CoveyError(
            f"The shared set needs {samples_per_class} samples of each class, which would leave the devices none of "
            f"class {classes[available_counts.argmin()]}.",
            hint="Lower [split] shared.",
        )
    return np.concatenate([rows[:samples_per_class] for rows in group_rows_by_value(labels, candidates)])


def _assign_rows(
    pool: Samples, rows: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> list[Array]:
    """Return the row indices of each device, drawn from `rows` according to `settings.kind`."""
    labels = None if pool.y is pool.x else infer_class_labels(pool.y)
    is_unlabelled = np.zeros(len(rows), bool) if labels is None else labels[rows] == IGNORE_INDEX
    unlabelled_rows = rows[is_unlabelled]
    rows = rows[~is_unlabelled]
    if not settings.samples_per_device and len(rows) < device_count:
        raise CoveyError(
            f"{pool.source} has {len(rows)} samples to split, too few for {device_count} devices.",
            hint="Use fewer devices, or allow reuse with [split] samples_per_device.",
        )
    if device_count * (settings.samples_per_device or 0) > _MAX_ASSIGNED_ROW_COUNT:
        raise CoveyError(
            f"{device_count} devices with {settings.samples_per_device} samples each are too many to hold in memory.",
            hint="Use fewer devices, or lower [split] samples_per_device.",
        )
    kind = settings.kind or ("iid" if labels is None else "dirichlet")
    if settings.is_non_default("alpha") and kind not in ("dirichlet", "quantity"):
        logger.warning("[split] alpha has no effect on the kind %s", kind)
    if kind == "quantity" or (kind == "iid" and labels is None):
        rows_by_class = [rows]
    else:
        hint = 'Set [split] kind to "iid", "quantity" or "natural".'
        rows_by_class = group_rows_by_value(require_class_labels(pool, f"A {kind} split", hint), rows)
    quota = QUOTA_FUNCTIONS[kind](
        np.array([len(class_rows) for class_rows in rows_by_class]), device_count, settings, rng
    )
    rows_by_device = _draw_quota_rows(quota, rows_by_class, rng)
    if settings.samples_per_device or not len(unlabelled_rows):
        return rows_by_device
    # Unlabelled samples have no class to split by, but a semi-supervised loss may use them.
    unlabelled_by_device = np.array_split(rng.permutation(unlabelled_rows), device_count)
    return [np.concatenate(parts) for parts in zip(rows_by_device, unlabelled_by_device, strict=True)]


def _draw_quota_rows(quota: Array, rows_by_class: list[Array], rng: np.random.Generator) -> list[Array]:
    sizes = quota.sum(axis=1)
    assigned_rows = np.empty(sizes.sum(), np.int32)
    offsets = np.cumsum(sizes) - sizes
    for class_rows, counts in zip(rows_by_class, quota.T, strict=True):
        sampler = _ClassRowSampler(class_rows, rng)
        for device in np.flatnonzero(counts):
            assigned_rows[offsets[device] : offsets[device] + counts[device]] = sampler.draw(counts[device])
        offsets += counts
    return np.split(assigned_rows, offsets[:-1])


class _ClassRowSampler:
    """Samples one class's rows without replacement, and reshuffles them when all have been drawn.

    A single draw repeats a row only if `count` exceeds the number of rows.
    """

    def __init__(self, rows: Array, rng: np.random.Generator) -> None:
        self._rows = rng.permutation(rows)
        self._position = 0
        self._rng = rng

    def draw(self, count: int) -> Array:
        full_pass_count, count = divmod(count, len(self._rows))
        drawn_rows = self._rows[self._position : self._position + count]
        if missing_count := count - len(drawn_rows):
            # The next pass starts with rows that are not already in this draw.
            other_rows = self._rng.permutation(self._rows[: self._position])
            tail = self._rng.permutation(np.append(other_rows[missing_count:], drawn_rows))
            self._rows = np.concatenate([other_rows[:missing_count], tail])
            drawn_rows = np.append(drawn_rows, other_rows[:missing_count])
        self._position = missing_count or self._position + count
        return np.append(drawn_rows, np.tile(self._rows, full_pass_count)) if full_pass_count else drawn_rows
