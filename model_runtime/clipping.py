"""Encodes a job's whole update as one vector of bounded norm, which secure aggregation and DP noise require.

Statistics have no natural scale, and a variance must stay positive. Their deltas are therefore computed after a
transform under which every value is valid: the logarithm for a variance, and asinh for other statistics.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fleet_protocol.codecs import compute_rms
from fleet_protocol.plans import PrivacyParameters
from model_runtime.spec import ModelSpec, Vector

_STATISTICS_NORM_FRACTION = 0.5
"""The fraction of the clip norm for statistics. Trainable weights get sqrt(1 - fraction**2)."""
_MIN_VARIANCE = 1e-8
_MAX_TRANSFORMED_MAGNITUDE = 30.0


def clip_by_norm(values: Vector, max_norm: float) -> Vector:
    """Return `values` scaled to slightly below `max_norm` at most, so that rounding cannot exceed the bound."""
    norm = math.sqrt(np.einsum("i,i", values, values, dtype=np.float64)) * (1 + 1e-6)
    return values * np.float32(max_norm / norm) if norm > max_norm else values


def compute_clipped_delta(
    spec: ModelSpec, base_weights: Vector, weights: Vector, protection: PrivacyParameters
) -> Vector:
    """Return `weights - base_weights`, with transformed statistics, clipped to `protection.clip_norm`."""
    trainable_size = spec.trainable_size
    clip_norm = protection.clip_norm
    delta = weights[:trainable_size] - base_weights[:trainable_size]
    if not spec.statistics:
        return clip_by_norm(delta, clip_norm)
    statistics_delta = transform_statistics(spec, weights[trainable_size:]) - transform_statistics(
        spec, base_weights[trainable_size:]
    )
    scaled_delta = statistics_delta / compute_statistics_scale(spec, protection)
    parts = (
        clip_by_norm(delta, clip_norm * math.sqrt(1 - _STATISTICS_NORM_FRACTION**2)),
        clip_by_norm(scaled_delta, clip_norm * _STATISTICS_NORM_FRACTION),
    )
    return np.concatenate(parts, dtype=np.float32)


def compute_statistics_scale(spec: ModelSpec, protection: PrivacyParameters) -> float:
    """Return the change in a transformed statistic per unit of the clipped delta."""
    statistic_count = spec.size - spec.trainable_size
    return protection.statistics_clip * math.sqrt(statistic_count) / (protection.clip_norm * _STATISTICS_NORM_FRACTION)


def transform_statistics(spec: ModelSpec, statistics: Vector) -> Vector:
    logarithms = np.log(np.maximum(statistics, _MIN_VARIANCE))
    return np.where(get_variance_mask(spec), logarithms, np.arcsinh(statistics)).astype(np.float32)


def inverse_transform_statistics(spec: ModelSpec, transformed: Vector) -> Vector:
    transformed = np.clip(transformed, -_MAX_TRANSFORMED_MAGNITUDE, _MAX_TRANSFORMED_MAGNITUDE)
    return np.where(get_variance_mask(spec), np.exp(transformed), np.sinh(transformed)).astype(np.float32)


def is_finite(values: Vector) -> bool:
    with np.errstate(all="ignore"):
        return math.isfinite(compute_rms(values))


def get_variance_mask(spec: ModelSpec) -> NDArray[np.bool_]:
    is_variance = [tensor.name.endswith("running_var") for tensor in spec.statistics]
    return np.repeat(np.array(is_variance, bool), [tensor.size for tensor in spec.statistics])
