"""Byzantine-robust aggregation by the coordinate-wise median or trimmed mean of the buffered deltas."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from coordinator.methods.combiners import WeightNormalizedCombiner, iter_segments
from coordinator.methods.pacing import DEFAULT_JOB_STEPS
from coordinator.methods.preset import PositiveFraction, Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.synchronous import FedAvg
from coordinator.methods.weighting import ConstantWeight
from coordinator.state.builtin_keys import TABLE_KEYS
from coordinator.state.spillable_vector import SpillableVector
from model_runtime.spec import Vector

_SORT_CHUNK_SIZE = 2**20
_DELTA_PREFIX = TABLE_KEYS.reserve("buffered/")


@dataclass(frozen=True)
class TrimmedMean(WeightNormalizedCombiner):
    """Averages each coordinate of the deltas, without the highest and lowest `trim` fraction, rounded up.

    At least one value remains, so a `trim` of 0.5 gives the median. Every delta with a positive weight counts equally,
    because weights derive from values that devices report. The deltas are stored in `run.tables`, which spills to
    disk, and are sorted in chunks.
    """

    trim: float

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        if weight > 0:
            run.tables[f"{_DELTA_PREFIX}{len(run.buffer)}"] = SpillableVector.from_vector(update.delta)

    def direction(self, run: RunContext) -> Vector:
        offset_deltas = []
        for index, entry in enumerate(run.buffer):
            if stored_delta := run.tables.pop(f"{_DELTA_PREFIX}{index}", None):
                offset_deltas.append((entry.offset, stored_delta.load_vector()))
        direction = np.zeros_like(run.weights)
        for segment in iter_segments((offset for offset, _ in offset_deltas), direction.size):
            deltas = [delta for offset, delta in offset_deltas if offset <= segment.start]
            chunk_width = max(1, _SORT_CHUNK_SIZE // len(deltas))
            for start in range(segment.start, segment.stop, chunk_width):
                chunk = slice(start, min(start + chunk_width, segment.stop))
                direction[chunk] = self._compute_trimmed_mean([delta[chunk] for delta in deltas])
        return direction

    def _compute_trimmed_mean(self, rows: list[Vector]) -> Vector:
        trim_count = min(math.ceil(round(self.trim * len(rows), 9)), (len(rows) - 1) // 2)
        mean: Vector = np.sort(np.stack(rows, 1))[:, trim_count : len(rows) - trim_count].mean(1)
        return mean


MEDIAN = TrimmedMean(0.5)


class MedianPreset(Preset):
    """Runs rounds in which each weight moves by the median of the devices' deltas (Yin et al. 2018)."""

    fraction: PositiveFraction = 1.0

    def recipe(self) -> Recipe:
        # Jobs have a fixed step count, because the length of an epoch depends on a reported sample count.
        return replace(
            FedAvg(fraction=self.fraction).recipe(), steps=DEFAULT_JOB_STEPS, weigh=ConstantWeight(), combine=MEDIAN
        )


class TrimmedMeanPreset(MedianPreset):
    """Runs rounds in which each weight moves by the trimmed mean of the devices' deltas (Yin et al. 2018)."""

    trim: Annotated[float, Field(ge=0, le=0.5)] = 0.2

    def recipe(self) -> Recipe:
        return replace(super().recipe(), combine=TrimmedMean(self.trim))
