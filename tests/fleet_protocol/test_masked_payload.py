"""Tests the blockwise construction of masked payloads."""

import tracemalloc

import numpy as np
import pytest

from fleet_protocol import masking, secure_random
from fleet_protocol.codecs import BLOCK_ELEMENT_COUNT

SEED = bytes(range(32))


@pytest.mark.parametrize("size", [1, 2 * BLOCK_ELEMENT_COUNT + 5])
def test_blockwise_masking_matches_whole_vector_masking(size):
    values = np.random.default_rng(0).standard_normal(size, np.float32)
    masked_values = masking.encode_fixed_point(values, 2)
    secure_random.add_mask(masked_values, SEED)
    assert masking.encode_masked_update(values, 2, SEED).ref == masking.encode_masked_vector(masked_values).ref


def test_masking_allocates_little_beyond_payload():
    values = np.ones(40 * BLOCK_ELEMENT_COUNT, np.float32)
    tracemalloc.start()
    try:
        masking.encode_masked_update(values, 2, SEED)
        assert tracemalloc.get_traced_memory()[1] < 1.2 * values.nbytes
    finally:
        tracemalloc.stop()
