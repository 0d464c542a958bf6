"""Stores sketches of each device's last job, which take about 8 KB for a model of any size."""

from dataclasses import dataclass

import numpy as np

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.count_sketch import SKETCH_SIZE, compute_count_sketch
from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, TABLE_KEYS
from coordinator.state.spillable_vector import SpillableVector
from model_runtime.spec import Vector

_RECENT_DIRECTION_DECAY = 0.5
_RECENT_DIRECTION_KEY = ARRAY_KEYS.reserve("trend")
_LAST_JOB_PREFIX = TABLE_KEYS.reserve("last job/")


@dataclass(frozen=True)
class LastJobSketch:
    """The sketch of the device's last model is `base_sketch + delta_sketch`."""

    base_sketch: Vector
    delta_sketch: Vector
    loss: float
    base_version: float

    @classmethod
    def from_run(cls, device_name: str, run: RunContext) -> LastJobSketch:
        row = run.tables[_LAST_JOB_PREFIX + device_name].load_vector()
        return cls(row[:SKETCH_SIZE], row[SKETCH_SIZE:-2], float(row[-2]), float(row[-1]))


def has_trained(device_name: str, run: RunContext) -> bool:
    return _LAST_JOB_PREFIX + device_name in run.tables


def get_recent_direction_sketch(run: RunContext) -> Vector:
    """Return the sketch of an exponentially decaying sum of the server's steps."""
    return run.builtin_arrays.get(_RECENT_DIRECTION_KEY, np.zeros(SKETCH_SIZE, np.float32))


class SketchRecordingMean(MeanDelta):
    """Averages the deltas, and stores a count sketch of each update and of each server step."""

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        super().fold(update, weight, run)
        scalars = np.array([update.loss, update.base_version])
        components = (compute_count_sketch(run.weights), compute_count_sketch(update.delta), scalars)
        row = np.concatenate(components, dtype=np.float32)
        run.tables[_LAST_JOB_PREFIX + update.device] = SpillableVector.from_vector(row)

    def direction(self, run: RunContext) -> Vector:
        direction = super().direction(run)
        decayed_sketch = _RECENT_DIRECTION_DECAY * get_recent_direction_sketch(run)
        run.builtin_arrays[_RECENT_DIRECTION_KEY] = decayed_sketch + compute_count_sketch(direction)
        for name in run.fleet.devices.keys() - run.fleet.member_sample_counts.keys():
            run.tables.pop(_LAST_JOB_PREFIX + name, None)
        return direction
