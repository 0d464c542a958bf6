"""Projects updates onto the subspaces in which weights may change.

Devices apply the projections, and the coordinator enforces them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fleet_protocol import tensors
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, TensorSpec, Vector
from model_runtime.steering import LayerSpec

BASES_KEY = "bases"
"""The name of the job attachment that contains the result of `pack_bases`."""
_RELATIVE_EPSILON = 1e-6
"""An eigenvalue or singular value below this fraction of the largest one is indistinguishable from 0."""


@dataclass(frozen=True)
class SubspaceBasis:
    """Orthonormal columns that span the null space or its orthogonal complement, whichever has fewer dimensions."""

    columns: Array
    spans_null_space: bool = False

    def project(self, rows: Array) -> Array:
        """Return the component of `rows` that is in the null space."""
        projection: Array = rows @ self.columns @ self.columns.T
        return projection if self.spans_null_space else rows - projection


def compute_null_space(
    covariance: Array, trace_fraction: float, max_eigenvalue_ratio: float | None = None
) -> SubspaceBasis:
    """Return the approximate null space of `covariance`: the eigenvectors with the smallest eigenvalues.

    Those eigenvalues sum to at most `trace_fraction` of the trace or, if `max_eigenvalue_ratio` is given, are within
    that ratio of the smallest.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(covariance.astype(np.float64))
    if max_eigenvalue_ratio is None:
        null_dimension = int((np.cumsum(eigenvalues.clip(0)) <= trace_fraction * eigenvalues.sum()).sum())
    else:
        null_dimension = int(
            (eigenvalues <= max_eigenvalue_ratio * max(eigenvalues[0], _RELATIVE_EPSILON * eigenvalues[-1])).sum()
        )
    spans_null_space = 2 * null_dimension < len(eigenvalues)
    return SubspaceBasis(
        np.ascontiguousarray(
            eigenvectors[:, :null_dimension] if spans_null_space else eigenvectors[:, null_dimension:], np.float32
        ),
        spans_null_space,
    )


def select_layers_by_fan_in(layers: Iterable[LayerSpec], max_fan_in: float) -> list[LayerSpec]:
    return [layer for layer in layers if layer.fan_in <= max_fan_in]


def get_covariance_dimension(layer: LayerSpec) -> int:
    """Return the dimension of the input covariance of `layer`. A bias counts as the weight of a constant input of 1."""
    return layer.fan_in + (layer.bias_name is not None)


def get_lower_triangle_size(layer: LayerSpec) -> int:
    return get_covariance_dimension(layer) * (get_covariance_dimension(layer) + 1) // 2


def pack_lower_triangle(symmetric: Array) -> Vector:
    return np.asarray(symmetric[np.tri(len(symmetric), dtype=bool)], np.float32)


def unpack_covariances(triangles: Vector, layers: Sequence[LayerSpec]) -> Iterable[Array]:
    """Yield the covariance of each of `layers` from the concatenated results of `pack_lower_triangle`."""
    parts = tensors.split_by_lengths(triangles, {layer.weight_name: get_lower_triangle_size(layer) for layer in layers})
    for layer in layers:
        lower = np.zeros((get_covariance_dimension(layer),) * 2, np.float32)
        lower[np.tri(len(lower), dtype=bool)] = parts[layer.weight_name]
        yield lower + np.tril(lower, -1).T


def pack_bases(bases: Iterable[SubspaceBasis]) -> Vector:
    return tensors.concatenate(
        part for basis in bases for part in (np.array([basis.spans_null_space, basis.columns.shape[1]]), basis.columns)
    )


def unpack_bases(vector: Vector, layers: Sequence[LayerSpec]) -> dict[LayerSpec, SubspaceBasis]:
    bases = {}
    for layer in layers:
        dimension = get_covariance_dimension(layer)
        end = 2 + dimension * int(vector[1])
        bases[layer] = SubspaceBasis(vector[2:end].reshape(dimension, -1), bool(vector[0]))
        vector = vector[end:]
    return bases


def project_to_null_space(delta: Vector, bases: dict[LayerSpec, SubspaceBasis], spec: ModelSpec) -> Vector:
    """Return the component of `delta` that preserves the layers' outputs. It is 0 for a tensor without a basis."""
    projected = np.zeros_like(delta)
    source = get_trainable_views(delta, spec)
    target = get_trainable_views(projected, spec)
    for layer, basis in bases.items():
        rows = source[layer.weight_name].reshape(-1, layer.fan_in)
        if layer.bias_name:
            rows = np.column_stack([rows, source[layer.bias_name]])
        if rows.any():  # The delta is zero for a layer that the device does not train.
            rows = basis.project(rows)
            target[layer.weight_name].reshape(-1, layer.fan_in)[:] = rows[:, : layer.fan_in]
            if layer.bias_name:
                target[layer.bias_name][:] = rows[:, -1]
    return projected


def find_prompt_tensors(spec: ModelSpec) -> list[TensorSpec]:
    """Return the trainable prompt tensors, whose last two axes are the token and the embedding dimension."""
    return [tensor for tensor in spec.trainable if "prompt" in tensor.name.lower() and len(tensor.shape) > 1]


class PromptProjector:
    """Blocks updates along the top singular vectors of each prompt in `weights`, up to the prompt's rank."""

    def __init__(self, weights: Vector, spec: ModelSpec, null_space_fraction: float) -> None:
        self._spec = spec
        self._blocked_directions = {}
        views = get_trainable_views(weights, spec)
        for prompt in find_prompt_tensors(spec):
            blocked_count = math.floor((1 - null_space_fraction) * prompt.shape[-1] + 1e-9)
            _, singular_values, directions = np.linalg.svd(views[prompt.name], full_matrices=False)
            is_nonzero = singular_values > _RELATIVE_EPSILON * singular_values[..., :1]
            self._blocked_directions[prompt.name] = (directions * is_nonzero[..., None])[..., :blocked_count, :]

    def project_in_place(self, weights: Vector, base_weights: Vector) -> None:
        """Remove the blocked components of each prompt's change from `base_weights`, modifying `weights`."""
        current = get_trainable_views(weights, self._spec)
        base = get_trainable_views(base_weights, self._spec)
        for name, blocked in self._blocked_directions.items():
            current[name] -= (current[name] - base[name]) @ blocked.swapaxes(-1, -2) @ blocked


def get_trainable_views(weights: Vector, spec: ModelSpec) -> dict[str, Vector]:
    parts = tensors.split_by_lengths(weights, {tensor.name: tensor.size for tensor in spec.trainable})
    return {tensor.name: parts[tensor.name].reshape(tensor.shape) for tensor in spec.trainable}
