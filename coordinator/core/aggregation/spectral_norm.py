"""Keeps the power-iteration vectors of torch's spectral norm at norm 1 after averaging.

In eval mode the layer divides its weight `W` by `u @ W @ v`, which estimates the largest singular value only for unit
vectors `u` and `v`. A mean of unit vectors is shorter, which would inflate the layer's output.
"""

import re

import numpy as np

from model_runtime.spec import ModelSpec, Vector

_PARAMETRIZATION_PREFIX = re.compile(r"(.+\.)?parametrizations\.[^.]+\.\d+\.")


def normalize_singular_vectors(spec: ModelSpec, weights: Vector) -> Vector:
    """Return a copy of `weights` with each power-iteration vector at norm 1, or `weights` if the model has none."""
    names = _list_singular_vectors(spec)
    if not names:
        return weights
    normalized = weights.copy()
    views = spec.get_tensor_views(normalized)
    for name in names:
        views[name] /= np.linalg.norm(views[name]) or 1
    return normalized


def _list_singular_vectors(spec: ModelSpec) -> list[str]:
    """Return the names of the power-iteration vectors. A stored `ModelSpec` does not mark them, so match by name."""
    statistics = {tensor.name for tensor in spec.statistics}
    prefixes = [name.removesuffix("_u") for name in statistics if name.endswith("_u") and f"{name[:-1]}v" in statistics]
    return [prefix + suffix for prefix in prefixes if _is_spectral_norm(spec, prefix) for suffix in ("_u", "_v")]


def _is_spectral_norm(spec: ModelSpec, prefix: str) -> bool:
    if _PARAMETRIZATION_PREFIX.fullmatch(prefix):
        return True
    # `nn.utils.spectral_norm` renames the parameter to NAME_orig, which the spec omits if it is frozen.
    return prefix.rpartition(".")[2] == "weight" or any(tensor.name == f"{prefix}_orig" for tensor in spec.trainable)
