"""The features from which the selector network scores a device.

Principal components differ in every run, so the features are norms and cosines in their space, relative to the rest of
the fleet. A network that was trained on one fleet and model can therefore be used with another.
"""

from collections.abc import Sequence

import numpy as np

from coordinator.methods.count_sketch import NORM_EPSILON, compute_count_sketch, normalize_rows
from coordinator.methods.recipe import RunContext
from coordinator.methods.selection.job_sketches import LastJobSketch, get_recent_direction_sketch
from coordinator.state.fleet import Device
from model_runtime.data import Array

FEATURE_DESCRIPTIONS = (
    "sample count",
    "loss",
    "versions since its last job",
    "norm of its residual",
    "distance from its last model to the global model",
    "cosine of its residual and the model's change since its last job",
    "cosine of its residual and the model's recent steps",
    "cosine of its residual and the selected devices' mean residual",
    "largest cosine of its residual and a selected device's residual",
    "fraction of the round already selected",
)
"""A device's residual is its last delta less the fleet's mean delta."""

MAX_PRINCIPAL_COMPONENT_COUNT = 16
_MAX_PCA_DEVICE_COUNT = 256
_MAX_Z_SCORE = 3.0


def compute_principal_axes(rows: Array) -> Array:
    """Return up to `MAX_PRINCIPAL_COMPONENT_COUNT` axes, one in each row, omitting those with no variance."""
    centred_rows = rows - rows.mean(axis=0)
    variances, eigenvectors = np.linalg.eigh(centred_rows @ centred_rows.T)
    min_variance = max(1e-9 * variances[-1], NORM_EPSILON**2)
    indices = np.flatnonzero(variances > min_variance)[::-1][:MAX_PRINCIPAL_COMPONENT_COUNT]
    axes: Array = (eigenvectors[:, indices] / np.sqrt(variances[indices])).T @ centred_rows
    return axes


class DeviceFeatureExtractor:
    """Computes features from the fleet's state at the start of a round. All `devices` must have trained before."""

    def __init__(self, devices: Sequence[Device], run: RunContext) -> None:
        jobs = [LastJobSketch.from_run(device.name, run) for device in devices]
        pca_jobs = jobs if len(jobs) <= _MAX_PCA_DEVICE_COUNT else run.rng.sample(jobs, _MAX_PCA_DEVICE_COUNT)
        axes = compute_principal_axes(np.array([_to_finite_float64(job.delta_sketch) for job in pca_jobs]))
        deltas = np.array([axes @ _to_finite_float64(job.delta_sketch) for job in jobs])
        base_weights = np.array([axes @ _to_finite_float64(job.base_sketch) for job in jobs])
        model_changes = axes @ _to_finite_float64(compute_count_sketch(run.weights)) - base_weights
        recent_direction = axes @ _to_finite_float64(get_recent_direction_sketch(run))
        self._sample_counts = np.array([max(1, device.sample_count) for device in devices], float)
        residuals = deltas - np.average(deltas, axis=0, weights=self._sample_counts)
        self._unit_residuals = normalize_rows(residuals)
        self._static_features = np.column_stack(
            [
                _standardise(np.log(self._sample_counts)),
                _standardise(_to_finite_float64(np.array([job.loss for job in jobs]))),
                _standardise(np.log([max(1, run.version - job.base_version) for job in jobs])),
                _standardise(np.linalg.norm(residuals, axis=1)),
                _standardise(np.linalg.norm(deltas - model_changes, axis=1)),
                (self._unit_residuals * normalize_rows(model_changes)).sum(axis=1),
                self._unit_residuals @ normalize_rows(recent_direction),
            ]
        )

    def compute_features(self, candidate_indices: list[int], selected_indices: list[int], round_size: int) -> Array:
        """Return one row of `FEATURE_DESCRIPTIONS` for each candidate. The indices refer to `devices`."""
        candidate_residuals = self._unit_residuals[candidate_indices]
        selected_residuals = self._unit_residuals[selected_indices]
        mean_cosines = candidate_residuals @ normalize_rows(self._sample_counts[selected_indices] @ selected_residuals)
        max_cosines = (candidate_residuals @ selected_residuals.T).max(axis=1, initial=0)
        selected_fractions = np.full(len(candidate_indices), len(selected_indices) / round_size)
        columns = [self._static_features[candidate_indices], mean_cosines, max_cosines, selected_fractions]
        return np.column_stack(columns).astype(np.float32)


def _to_finite_float64(values: Array) -> Array:
    """Replace non-finite values with 0. In float64, the square of any float32 value is finite."""
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


def _standardise(values: Array) -> Array:
    # The lower bound keeps rounding errors among equal values from being amplified.
    deviation = max(values.std(), 1e-6 * np.abs(values).max(), NORM_EPSILON)
    z_scores: Array = np.clip((values - values.mean()) / deviation, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    return z_scores
