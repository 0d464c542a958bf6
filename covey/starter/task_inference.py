"""Infers the task type, the input shape and the normalisation constants from a sample."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from fleet_protocol.errors import CoveyError
from model_runtime.data import Array, Samples
from model_runtime.layout import Layout
from model_runtime.scaling import MAX_FEATURE_COUNT, FeatureStatistics

TaskType = Literal["classification", "regression", "reconstruction"]
Shape = tuple[int, ...]

_MAX_MEASURED_VALUE_COUNT = 20_000_000
_MAX_COLOUR_CHANNEL_COUNT = 4
_MAX_CHANNEL_COUNT = 16


@dataclass(frozen=True)
class NormalisationConstants:
    mean: list[float]
    std: list[float]

    @classmethod
    def from_batch(cls, batch: Array) -> NormalisationConstants:
        """Compute the statistics per index of axis 1, rounded to 3 significant digits of the standard deviation."""
        scaling = FeatureStatistics.from_batch(batch).to_scaling()
        decimal_places = [2 - math.floor(math.log10(deviation)) for deviation in scaling.std]
        return cls(
            mean=list(map(_round_statistic, scaling.mean, decimal_places, strict=True)),
            std=list(map(_round_statistic, scaling.std, decimal_places, strict=True)),
        )


@dataclass(frozen=True)
class StarterTaskSpec:
    task_type: TaskType
    input_shape: Shape
    reshape_expression: str
    """The Python expression that reshapes a batch `x` to `feature_shape`, such as `x.unsqueeze(1)`."""
    feature_shape: Shape
    """(columns,) for a row, (columns, rows) for a window, or (channels, height, width) for an image."""
    input_normalisation: NormalisationConstants
    """One mean and standard deviation per column or channel, or a single pair for all."""
    constant_column_indices: list[int]
    """The indices of the columns that are constant in the sample."""
    output_shape: Shape
    target_normalisation: NormalisationConstants | None = None


def infer_task_spec(samples: Samples, layout: Layout, class_count: int) -> StarterTaskSpec:
    """Return the task that suits `samples`. `class_count` is 0 unless the labels are classes."""
    max_sample_count = max(1, _MAX_MEASURED_VALUE_COUNT // math.prod(samples.x.shape[1:]))
    rows = np.sort(np.random.default_rng(0).choice(len(samples), min(max_sample_count, len(samples)), replace=False))
    x = np.asarray(samples.x[rows], np.float32)
    is_arrays = layout.data_format in ("arrays", "reader")
    reshape_expression, features = _move_channels_first(x) if is_arrays else ("x", x)
    is_pooled = is_arrays and (features.shape[1] > MAX_FEATURE_COUNT // 4 or x.ndim > 4)
    normalisation = NormalisationConstants.from_batch(features.reshape(len(x), 1, -1) if is_pooled else features)
    value_ranges = np.ptp(features.reshape(len(x), features.shape[1], -1), axis=(0, 2))
    create_spec = partial(
        StarterTaskSpec,
        input_shape=x.shape[1:],
        reshape_expression=reshape_expression,
        feature_shape=features.shape[1:],
        input_normalisation=normalisation,
        constant_column_indices=np.flatnonzero(value_ranges == 0).tolist(),
    )
    if has_input_as_target(samples):
        return create_spec("reconstruction", output_shape=features.shape[1:])
    if class_count:
        if class_count < 2:
            raise CoveyError(
                f"{samples.source} contains only one class, but a classifier needs at least two.",
                hint="""Pass a sample with every class, or list them all with --set 'data.classes=["one", "other"]'.""",
            )
        return create_spec("classification", output_shape=(class_count,))
    y = np.asarray(samples.y[:])
    targets = y.reshape(len(y), -1) if y.ndim <= 2 else y.reshape(len(y), 1, -1)
    return create_spec(
        "regression", output_shape=y.shape[1:] or (1,), target_normalisation=NormalisationConstants.from_batch(targets)
    )


def has_input_as_target(samples: Samples) -> bool:
    if samples.y is samples.x:
        return True
    rows = slice(None, None, max(1, samples.x.size // _MAX_MEASURED_VALUE_COUNT))
    return samples.y.shape == samples.x.shape and np.allclose(samples.y[rows], samples.x[rows], rtol=1e-6, atol=0)


def _round_statistic(value: float, decimal_places: int) -> float:
    return round(value, decimal_places) or 0.0  # Converts -0.0 to 0.0.


def _move_channels_first(x: Array) -> tuple[str, Array]:
    """Return an expression that makes `x` channels-first, and its result. A short axis is taken as the channels."""
    shape = x.shape[1:]
    if len(shape) == 1 or (len(shape) == 3 and shape[0] <= _MAX_CHANNEL_COUNT and shape[0] <= shape[2]):
        return "x", x
    if len(shape) == 3 and shape[2] <= _MAX_COLOUR_CHANNEL_COUNT:
        return "x.permute(0, 3, 1, 2)", x.transpose(0, 3, 1, 2)
    if len(shape) != 2:
        return "x.reshape(len(x), -1)", x.reshape(len(x), -1)
    if shape[0] == shape[1] or min(shape) > _MAX_CHANNEL_COUNT:
        return "x.unsqueeze(1)", x[:, None]
    return ("x", x) if shape[0] < shape[1] else ("x.transpose(1, 2)", x.transpose(0, 2, 1))
