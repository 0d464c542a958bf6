"""Computes 32-bit digests of sample values, independent of their stored dtype and byte order.

A change to these functions would move samples between the training and held-out parts on every device.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint32]

GOLDEN_RATIO_STEP = np.uint32(0x9E3779B9)
"""2**32 divided by the golden ratio. Its consecutive multiples are evenly distributed."""
_CHUNK_VALUE_COUNT = 1 << 16


def mix_bits(values: Digests) -> Digests:
    """Return a bijective hash of each of `values`: MurmurHash3's finaliser, offset so that 0 does not map to 0."""
    mixed = values + GOLDEN_RATIO_STEP
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed ^= mixed >> np.uint32(shift)
        mixed *= np.uint32(multiplier)
    return mixed ^ (mixed >> np.uint32(16))


def compute_digests(batch: NDArray[Any]) -> Digests:
    """Return a digest of each row of `batch`, from its values as float32."""
    row_size = math.prod(batch.shape[1:])
    chunk_row_count = max(1, _CHUNK_VALUE_COUNT // max(1, row_size))
    sums = np.empty(len(batch), np.uint32)
    for start in range(0, len(batch), chunk_row_count):
        with np.errstate(all="ignore"):
            values = batch[start : start + chunk_row_count].astype(np.float32, order="C")
            values += np.float32(0)  # This turns -0.0 into 0.0.
        bits = values.reshape(len(values), row_size).view(np.uint32)
        # The low bits of a small integer's float32 are zero, and would stay zero in a product.
        bits ^= bits >> np.uint32(16)
        sums[start : start + chunk_row_count] = np.einsum("ij,j->i", bits, _get_multipliers(row_size))
    return mix_bits(sums)


def compute_sequence_digests(digests: Digests, length: int) -> Digests:
    """Return a digest of each run of `length` consecutive `digests` along the last axis."""
    span = 1
    while span < length:
        step = min(span, length - span)
        digests = mix_bits(digests[..., step:] + GOLDEN_RATIO_STEP * digests[..., :-step])
        span += step
    return digests


def to_unit_interval(digests: Digests) -> NDArray[np.float32]:
    return (digests >> np.uint32(8)).astype(np.float32) / np.float32(2**24)


@lru_cache(4)
def _get_multipliers(count: int) -> Digests:
    return mix_bits(np.arange(count, dtype=np.uint32)) | np.uint32(1)
