"""Count sketches, which compare the directions of long vectors in little memory."""

import hashlib
import math
from functools import lru_cache

import numpy as np

from model_runtime.data import Array
from model_runtime.spec import Vector

SKETCH_SIZE = 1021
"""The size is prime, so that it shares no factor with a layer's width."""
NORM_EPSILON = 1e-12


def normalize_rows(rows: Array) -> Array:
    unit_rows: Array = rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + NORM_EPSILON)
    return unit_rows


def compute_count_sketch(vector: Vector) -> Vector:
    """Return a linear sketch of `vector` that preserves cosines to within about 1 / sqrt(SKETCH_SIZE)."""
    signs = _generate_signs(vector.size)
    aligned_size = vector.size - vector.size % SKETCH_SIZE
    vector_rows = vector[:aligned_size].reshape(-1, SKETCH_SIZE)
    sign_rows = signs[:aligned_size].reshape(-1, SKETCH_SIZE)
    sketch: Vector = np.einsum("ij,ij->j", vector_rows, sign_rows)
    sketch[: vector.size - aligned_size] += vector[aligned_size:] * signs[aligned_size:]
    return sketch


@lru_cache(1)
def _generate_signs(size: int) -> Array:
    # The signs come from a hash, because NumPy's generators may change between a run and its resumption.
    random_bytes = np.frombuffer(hashlib.shake_128(b"sketch").digest(math.ceil(size / 8)), np.uint8)
    return np.unpackbits(random_bytes, count=size).view(np.int8) * np.int8(2) - np.int8(1)
