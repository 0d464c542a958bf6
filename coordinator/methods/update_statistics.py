"""Three statistics of an update, which need neither trust in its device nor a model-sized vector for each device."""

import base64
import math
from typing import NamedTuple

import numpy as np

from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS
from coordinator.state.fleet import Device
from fleet_protocol.plans import START_WEIGHTS_KEY
from model_runtime.spec import Vector

_STEP_COUNT_EXPONENT = 0.35
"""An honest update's norm grows approximately as this power of its step count."""
_TAIL_SIZE = 4096
"""Cosines are computed on this many of the last weights, which every device trains."""
_SKETCH_SIZE = 256
"""A model with fewer weights than this has cosines of 0."""
_SKETCH_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _TAIL_SIZE)
_BASELINE_RATE = 0.3
_MIN_CURVATURE_RATE = 0.05
_PRIOR_UPDATE_COUNT = 5
"""The running mean of the curvature cosine starts as if this many updates had a cosine of 0."""

_CURVATURE_KEY = DEVICE_NOTE_KEYS.reserve("lean")
_BASELINE_SKETCHES_KEY = DEVICE_NOTE_KEYS.reserve("lately")


class UpdateStatistics(NamedTuple):
    """The fields are stored by position, so their order must not change."""

    device_name: str
    offset: int
    normalized_norm: float
    weight_cosine: float
    """The cosine between the delta and the base weights. If it is far below the median, the delta undoes training."""
    curvature_cosine: float
    """The running mean of the cosine between the change in the device's base weights and the change in its delta.

    On a convex loss, an honest delta changes in the opposite direction to the base weights, for any data. Gradient
    ascent changes in the same direction, and a delta that ignores the model does not change.
    """

    @classmethod
    def from_update(cls, update: ClientUpdate, run: RunContext) -> UpdateStatistics:
        device = run.fleet.devices[update.device]
        base_weights = update.attached.get(START_WEIGHTS_KEY)
        if base_weights is None:
            base_weights = run.past_weights(update.base_version)
        weight_cosine = 0.0
        if base_weights is not None and base_weights.size >= _SKETCH_SIZE:
            weight_cosine = _compute_cosine(update.delta[-_TAIL_SIZE:], base_weights[-_TAIL_SIZE:])
            _update_curvature(device, _compute_sketch(base_weights), _compute_sketch(update.delta))
        norm = float(np.linalg.norm(update.delta)) / update.steps**_STEP_COUNT_EXPONENT
        return cls(update.device, update.offset, norm, weight_cosine, device.builtin_notes.get(_CURVATURE_KEY, 0.0))


def _update_curvature(device: Device, base_sketch: Vector, delta_sketch: Vector) -> None:
    notes = device.builtin_notes
    sketches = np.array([base_sketch, delta_sketch / (np.linalg.norm(delta_sketch) or 1)])
    if _BASELINE_SKETCHES_KEY in notes:
        baseline = np.frombuffer(base64.b64decode(notes[_BASELINE_SKETCHES_KEY]), np.float16).reshape(2, -1)
        changes = sketches - baseline
        rate = max(_MIN_CURVATURE_RATE, 1 / (_PRIOR_UPDATE_COUNT + device.update_count))
        notes[_CURVATURE_KEY] = (1 - rate) * notes.get(_CURVATURE_KEY, 0.0) + rate * _compute_cosine(*changes)
        sketches = baseline + _BASELINE_RATE * changes
    notes[_BASELINE_SKETCHES_KEY] = base64.b64encode(np.nan_to_num(sketches.astype(np.float16)).tobytes()).decode()


def _compute_sketch(vector: Vector) -> Vector:
    """Return a count sketch of the tail of `vector`, which approximately preserves cosines."""
    length = min(_TAIL_SIZE, vector.size) // _SKETCH_SIZE * _SKETCH_SIZE
    sketch: Vector = (vector[-length:] * _SKETCH_SIGNS[:length]).reshape(-1, _SKETCH_SIZE).sum(0)
    return sketch


def _compute_cosine(first: Vector, second: Vector) -> float:
    cosine = float(first @ second) / (float(np.linalg.norm(first)) * float(np.linalg.norm(second)) or 1)
    return cosine if math.isfinite(cosine) else 0.0
