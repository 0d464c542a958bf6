"""Prepares the samples from which an export infers shapes, and on which it is verified."""

import math

import numpy as np

from coordinator.export.ir.symbolic_sizes import Shape
from coordinator.export.request import ExportRequest
from model_runtime.data import Samples
from model_runtime.errors import ModelError
from model_runtime.layout import Layout
from model_runtime.readers.images import DEFAULT_IMAGE_SIZE
from model_runtime.scaling import MAX_FEATURE_COUNT, FeatureStatistics
from model_runtime.spec import DataSpec

_MIN_ROW_COUNT = 64
_MAX_ROW_COUNT = 4096
_MAX_ELEMENT_COUNT = 2**23


def subsample_rows(samples: Samples) -> Samples:
    """Return a bounded random subset of `samples`, which may be larger than memory or decoded on demand."""
    row_size = math.prod(samples.x.shape[1:]) + math.prod(samples.y.shape[1:])
    row_limit = _MAX_ROW_COUNT if isinstance(samples.x, np.ndarray) else 4 * _MIN_ROW_COUNT
    row_count = min(len(samples), row_limit, max(_MIN_ROW_COUNT, _MAX_ELEMENT_COUNT // row_size))
    row_indices = np.sort(np.random.default_rng(0).choice(len(samples), row_count, replace=False))
    if isinstance(samples.y, np.ndarray) and samples.y.dtype.kind != "f":  # A rare label may decide the task.
        extreme_label_rows = np.array([samples.y.argmin(), samples.y.argmax()]) // math.prod(samples.y.shape[1:])
        row_indices = np.union1d(row_indices, extreme_label_rows)
    return samples.select_rows(row_indices)


def get_layout_input_shape(layout: Layout) -> Shape | None:
    """Return the shape of one sample, or `None` if `layout` does not determine it."""
    if layout.data_format == "images":
        return (1 if layout.image_mode == "grey" else 3, *(layout.image_size or DEFAULT_IMAGE_SIZE))
    if layout.columns:
        return (len(layout.columns), layout.window) if layout.window else (len(layout.columns),)
    return None


def standardise_samples(samples: Samples, data_spec: DataSpec, request: ExportRequest) -> Samples:
    """Standardise `samples` by their own statistics, because those of the fleet are not known yet."""
    feature_count = data_spec.feature_count
    columns = request.layout.columns
    if data_spec.input_type == "int64":
        raise ModelError("The model takes tokens, which cannot be standardised.", hint="Remove [data] standardise.")
    if feature_count > MAX_FEATURE_COUNT:
        raise ModelError(
            f"[data] standardise covers up to {MAX_FEATURE_COUNT} features, and the model takes {feature_count}.",
            hint="Remove the setting, and scale x inside the model.",
        )
    if columns and feature_count != len(columns):
        raise ModelError(
            f"[data] standardise needs the {len(columns)} columns on a sample's first axis, but the model takes shape "
            f"{data_spec.input_shape}.",
            hint="Add the extra axis inside forward().",
        )
    x, _ = samples.get_batch(slice(None), data_spec)
    return samples.apply_scaling(FeatureStatistics.from_batch(x).to_scaling())
