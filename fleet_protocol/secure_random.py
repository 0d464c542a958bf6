"""Generate masks and noise with ChaCha20, from seeds that the operating system provides."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms
from numpy.typing import NDArray

from fleet_protocol.codecs import iter_block_slices
from fleet_protocol.tensors import Float32Array

Uint32Array = NDArray[np.uint32]
"""An array whose arithmetic wraps modulo 2**32."""


def generate_seed() -> bytes:
    return secrets.token_bytes(32)


def add_mask(values: Uint32Array, seed: bytes, weight: int = 1) -> None:
    keystream = _create_keystream(seed)
    for block in iter_block_slices(0, values.size):
        values[block] += np.uint32(weight) * np.frombuffer(keystream.update(bytes(values[block].nbytes)), "<u4")


def add_gaussian_noise(values: Float32Array, seed: bytes, standard_deviation: float) -> Float32Array:
    """Return `values` plus Box-Muller noise in double precision. Rounding the sum once hides its low bits."""
    keystream = _create_keystream(seed)
    result = np.empty_like(values)
    for block in iter_block_slices(0, values.size):
        bits = np.frombuffer(keystream.update(bytes(16 * values[block].size)), "<u8").reshape(2, -1)
        radial_uniform, angular_uniform = ((bits >> np.uint64(11)) + 1.0) / 2**53
        radius = standard_deviation * np.sqrt(-2 * np.log(radial_uniform))
        result[block] = values[block] + radius * np.cos(2 * np.pi * angular_uniform)
    return result


def _create_keystream(seed: bytes) -> CipherContext:
    # Each seed is used for only one stream, so the nonce can be constant.
    return Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
