"""Limits on the values that devices report, derived from the values of the other devices.

A limit cannot distinguish a false report from an honest outlier, so it is used in decisions but never replaces a
reported metric. Each limit holds while at most a fifth of the devices report false values.
"""

from collections.abc import Sequence

import numpy as np

from model_runtime.scaling import FeatureStatistics

MIN_DEVICES_TO_COMPARE = 5
_MIN_DEVICES_FOR_OUTLIER = 3
_COUNT_FACTOR = 2
_LOSS_FACTOR = 10
_FLOAT32_RANGE = 1e6
"""A float32 that is added to a value this many times larger keeps about one significant digit."""


def compute_training_sample_count_limit(sample_counts: Sequence[int]) -> int:
    """Return the largest sample count that the weight of one device's update is based on."""
    outlier_count = len(sample_counts) // MIN_DEVICES_TO_COMPARE
    return _COUNT_FACTOR * sorted(sample_counts)[-1 - outlier_count] if sample_counts else 0


def compute_sample_count_limit(sample_counts: Sequence[int]) -> int:
    """Return the largest weight that one device has in a robust score."""
    return _COUNT_FACTOR * sorted(sample_counts)[_get_reference_index(len(sample_counts))] if sample_counts else 0


def clip_reported_counts(sample_counts: Sequence[int]) -> list[int]:
    limit = compute_sample_count_limit(sample_counts)
    return [min(count, limit) for count in sample_counts]


def clip_reported_losses(losses: Sequence[float]) -> list[float]:
    limit = _LOSS_FACTOR * sorted(map(abs, losses))[_get_reference_index(len(losses))]
    return [max(-limit, min(loss, limit)) if limit else loss for loss in losses]


def find_implausible_feature_statistics(statistics: Sequence[FeatureStatistics]) -> list[bool]:
    """Return, for each device, whether pooling its statistics would reduce another device's feature to rounding error.

    A feature that is constant on the other devices has no scale to compare with, and is ignored.
    """
    means = np.array([device_statistics.mean for device_statistics in statistics])
    variances = np.array([device_statistics.variance for device_statistics in statistics])
    centre = np.median(means, 0)
    distances = np.sqrt(variances + np.square(means - centre))
    limits = _FLOAT32_RANGE * np.sort(distances, 0)[_get_reference_index(len(statistics))]
    limits[limits <= np.abs(centre)] = np.inf
    return [bool(row.any()) for row in distances > limits]


def _get_reference_index(device_count: int) -> int:
    """Return the ascending index of the largest value below the top fifth, or the second largest of 3 or 4."""
    outlier_count = max(1, device_count // MIN_DEVICES_TO_COMPARE) if device_count >= _MIN_DEVICES_FOR_OUTLIER else 0
    return -1 - outlier_count
