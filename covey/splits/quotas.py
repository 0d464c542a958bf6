"""Quota functions, one per `[split] kind`. A quota holds a sample count for each device (row) and class (column)."""

from collections.abc import Callable

import numpy as np

from coordinator.config.split_settings import SplitSettings
from fleet_protocol.errors import CoveyError
from model_runtime.data import Array

QuotaFunction = Callable[[Array, int, SplitSettings, np.random.Generator], Array]
"""A function of the sample count of each class, the device count, the settings and a random generator."""

_MIN_DEVICE_SAMPLE_COUNT = 10


def allocate_proportionally(weights: Array, total: int) -> Array:
    """Return integers proportional to `weights` that sum to `total`, using the largest remainder method."""
    exact = weights / weights.sum() * total
    counts: Array = np.floor(exact).astype(np.int64)
    by_remainder = np.argsort(counts - exact, kind="stable")
    missing_count = total - int(counts.sum())
    counts[by_remainder[:missing_count]] += 1
    return counts


def compute_iid_quota(
    class_counts: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Assign label-sorted samples round-robin, so that any class's count differs by at most one between devices."""
    class_boundaries = _compute_boundaries(_scale_class_counts(class_counts, device_count, settings))
    counts: Array = np.diff((class_boundaries + np.arange(device_count)[:, None]) // device_count, axis=1)
    return counts


def compute_sorted_shard_quota(
    class_counts: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Cut label-sorted samples into shards (McMahan et al. 2017). A shard may span two classes."""
    class_counts = _scale_class_counts(class_counts, device_count, settings)
    shard_count = device_count * settings.shards_per_device
    if class_counts.sum() < shard_count:
        raise CoveyError(
            f"{class_counts.sum()} samples cannot be cut into {shard_count} shards.",
            hint="Use fewer devices, lower [split] shards_per_device, or set a larger samples_per_device.",
        )
    # A shard's size depends on its assignment position, so that remainder samples are spread evenly over the devices.
    positions = rng.permutation(shard_count)
    shard_sizes = allocate_proportionally(np.ones(shard_count), int(class_counts.sum()))[positions]
    shard_boundaries = _compute_boundaries(shard_sizes)
    class_boundaries = _compute_boundaries(class_counts)
    shard_class_counts = np.diff(
        np.clip(shard_boundaries[:, None], class_boundaries[:-1], class_boundaries[1:]), axis=0
    )
    quota: Array = shard_class_counts[np.argsort(positions)].reshape(-1, device_count, len(class_counts)).sum(axis=0)
    return quota


def compute_class_subset_quota(
    class_counts: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Give each device the classes that the fewest devices have so far, so that all are assigned equally often.

    With 10 devices and 10 classes, these are the 1-class and 2-class splits of Zhao et al. 2018.
    """
    option = "mix" if settings.mix else "classes_per_device"
    device_fractions, subset_sizes = zip(*(settings.mix or [(1.0, settings.classes_per_device)]), strict=True)
    if max(subset_sizes) > len(class_counts):
        raise CoveyError(
            f"A device cannot hold {max(subset_sizes)} classes of only {len(class_counts)}.",
            hint=f"Lower [split] {option}.",
        )
    has_class = np.zeros((device_count, len(class_counts)), np.int64)
    devices_per_class = np.zeros(len(class_counts), np.int64)
    device_subset_sizes = np.repeat(subset_sizes, allocate_proportionally(np.array(device_fractions), device_count))
    for device, subset_size in enumerate(device_subset_sizes):
        has_class[device, np.argsort(devices_per_class + rng.random(len(class_counts)))[:subset_size]] = 1
        devices_per_class += has_class[device]
    if not devices_per_class.all():
        raise CoveyError(
            f"{device_count} devices would hold only {devices_per_class.sum()} of the {len(class_counts)} classes in "
            "total.",
            hint=f"Use more devices, or raise [split] {option}.",
        )
    if settings.samples_per_device:
        quota = np.array([allocate_proportionally(row, settings.samples_per_device) for row in has_class])
    else:
        quota = np.array(
            [allocate_proportionally(column, total) for column, total in zip(has_class.T, class_counts, strict=True)]
        ).T
    if (quota < has_class).any():
        raise CoveyError(
            f"There are too few samples for each of {device_count} devices to hold all its classes.",
            hint=f"Use fewer devices, lower [split] {option}, or set a larger samples_per_device.",
        )
    return quota


def compute_dominant_class_quota(
    class_counts: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Give each device one dominant class (Wang et al. 2020).

    All devices have the same size, by default the largest that the rarest class allows.
    """
    class_count = len(class_counts)
    if class_count < 2:
        raise CoveyError(
            "A dominant class needs at least 2 classes, but the data has 1.", hint='Set [split] kind = "iid".'
        )
    dominant_classes = np.arange(device_count) % class_count
    # Classes are numbered from each device's dominant class, so that remainder samples fall on different classes.
    class_offsets = (np.arange(class_count) - dominant_classes[:, None]) % class_count
    devices_per_class = np.bincount(dominant_classes, minlength=class_count)

    def allocate_device_samples(device_size: int) -> Array:
        dominant_count = round(device_size * settings.dominant_share)
        return np.array(
            [dominant_count, *allocate_proportionally(np.ones(class_count - 1), device_size - dominant_count)]
        )

    def is_feasible(device_size: int) -> bool:
        distinct_quota_rows = allocate_device_samples(device_size)[class_offsets[:class_count]]
        return bool((devices_per_class[:device_count] @ distinct_quota_rows <= class_counts).all())

    device_size = settings.samples_per_device or next(
        filter(is_feasible, range(class_counts.sum() // device_count, 0, -1)), 0
    )
    if not device_size:
        raise CoveyError(
            f"The rarest class has {class_counts.min()} samples, too few to dominate its share of {device_count} "
            "devices.",
            hint="Use fewer devices, or allow reuse with [split] samples_per_device.",
        )
    quota: Array = allocate_device_samples(device_size)[class_offsets]
    return quota


def compute_dirichlet_quota(
    class_counts: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Divide each class by a draw from Dir(alpha), skipping devices that have reached the mean size (NIID-Bench)."""
    if settings.samples_per_device:
        # With fixed sizes, each device draws its class proportions instead. Balanced classes each get alpha, as below.
        proportions = rng.dirichlet(settings.alpha * class_counts / class_counts.mean(), device_count)
        return rng.multinomial(settings.samples_per_device, proportions / proportions.sum(axis=1, keepdims=True))
    quota = np.zeros((device_count, len(class_counts)), np.int64)
    sizes = np.zeros(device_count, np.int64)
    for label in rng.permutation(len(class_counts)):
        is_below_mean = sizes < class_counts.sum() / device_count
        quota[is_below_mean, label] = allocate_proportionally(
            rng.dirichlet(np.full(is_below_mean.sum(), settings.alpha)), class_counts[label]
        )
        sizes += quota[:, label]
    return _enforce_min_device_size(quota, _compute_min_device_size(int(class_counts.sum()), device_count), rng)


def compute_quantity_skew_quota(
    class_counts: Array, device_count: int, settings: SplitSettings, rng: np.random.Generator
) -> Array:
    """Give every device the minimum size, and divide the remainder by Dir(alpha). All samples count as one class."""
    total = int(_scale_class_counts(class_counts, device_count, settings).sum())
    min_size = _compute_min_device_size(total, device_count)
    proportions = rng.dirichlet(np.full(device_count, settings.alpha))
    return min_size + allocate_proportionally(proportions, total - min_size * device_count)[:, None]


QUOTA_FUNCTIONS: dict[str, QuotaFunction] = {
    "iid": compute_iid_quota,
    "dirichlet": compute_dirichlet_quota,
    "shards": compute_sorted_shard_quota,
    "classes": compute_class_subset_quota,
    "mix": compute_class_subset_quota,
    "dominant": compute_dominant_class_quota,
    "quantity": compute_quantity_skew_quota,
}


def _compute_boundaries(sizes: Array) -> Array:
    return np.concatenate([[0], np.cumsum(sizes)])


def _scale_class_counts(class_counts: Array, device_count: int, settings: SplitSettings) -> Array:
    """Scale `class_counts` to a total of `samples_per_device` for each device, if that option is set."""
    if settings.samples_per_device:
        return allocate_proportionally(class_counts, device_count * settings.samples_per_device)
    return class_counts


def _compute_min_device_size(total: int, device_count: int) -> int:
    return max(1, min(_MIN_DEVICE_SAMPLE_COUNT, total // device_count // 2))


def _enforce_min_device_size(quota: Array, min_size: int, rng: np.random.Generator) -> Array:
    """Fill each device to `min_size`, starting with its largest class, from the device with the largest surplus.

    NIID-Bench resamples instead, which does not terminate for a large fleet or a low alpha.
    """
    sizes = quota.sum(axis=1)
    quota = quota.copy(order="F")
    for device in np.flatnonzero(sizes < min_size):
        for label in np.argsort(-quota[device] - rng.random(quota.shape[1])):
            while sizes[device] < min_size and (surplus := np.minimum(quota[:, label], sizes - min_size)).max() > 0:
                donor = surplus.argmax()
                transfer_count = min(surplus[donor], min_size - sizes[device])
                quota[[device, donor], label] += transfer_count, -transfer_count
                sizes[[device, donor]] += transfer_count, -transfer_count
    return quota
