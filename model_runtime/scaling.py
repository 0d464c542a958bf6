"""Standardises features, which are indexed by a sample's first axis: a table's columns, or a window's channels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from fleet_protocol.data_model import DataModel
from model_runtime.spec import Vector

MAX_FEATURE_COUNT = 1024
_MIN_RELATIVE_STD = 1e-6
"""Below this ratio of standard deviation to mean, a feature varies only by rounding error, which must not be amplified.
"""


class FeatureScaling(DataModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: tuple[float, ...]
    std: tuple[float, ...] = Field(alias="deviation")

    def get_broadcast_arrays(self, sample_ndim: int) -> tuple[Vector, Vector]:
        """Return the mean and standard deviation, shaped to broadcast against samples with `sample_ndim` axes."""
        shape = (-1, *[1] * (sample_ndim - 1)) if sample_ndim else ()
        return self._mean_and_std[0].reshape(shape), self._mean_and_std[1].reshape(shape)

    def apply(self, batch: Vector) -> Vector:
        mean, std = self.get_broadcast_arrays(batch.ndim - 1)
        return (batch - mean) / std

    @cached_property
    def _mean_and_std(self) -> tuple[Vector, Vector]:
        return np.array(self.mean, np.float32), np.array(self.std, np.float32)


@dataclass(frozen=True)
class FeatureStatistics:
    """Each feature's mean and variance over `sample_count` samples. Unlike sums of squares, they merge stably."""

    sample_count: int
    mean: NDArray[Any]
    variance: NDArray[Any]

    @classmethod
    def from_batch(cls, batch: Vector) -> "FeatureStatistics":
        values = batch.reshape(len(batch), batch.shape[1] if batch.ndim > 1 else 1, -1)
        return cls(len(batch), values.mean((0, 2), np.float64), values.var((0, 2), np.float64))

    @classmethod
    def from_parts(cls, parts: Iterable["FeatureStatistics"]) -> "FeatureStatistics":
        counts, means, variances = zip(*((part.sample_count, part.mean, part.variance) for part in parts), strict=True)
        mean = np.average(means, 0, counts)
        offsets = np.subtract(means, mean)
        second_moments = np.add(variances, offsets**2)
        return cls(sum(counts), mean, np.average(second_moments, 0, counts))

    def to_scaling(self) -> FeatureScaling:
        std = np.sqrt(self.variance)
        std[std <= _MIN_RELATIVE_STD * np.abs(self.mean) + 1e-30] = 1
        return FeatureScaling(mean=self.mean.tolist(), std=std.tolist())
