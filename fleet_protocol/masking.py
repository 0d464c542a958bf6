"""Secure aggregation with encapsulated mask seeds, after PAPAYA (Huba et al. 2022).

The key holder is a separate process that holds the only private key from which mask seeds can be derived. It replaces
PAPAYA's enclave. A device adds a mask to its update, and encapsulates the mask's seed for the key holder. The
coordinator sums a buffer of masked updates, and the key holder returns only the sum of their masks.
"""

import base64
from typing import Annotated, Literal

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from fleet_protocol import keys, tensors
from fleet_protocol.bundle import DeviceBundle, DeviceName
from fleet_protocol.codecs import iter_block_slices
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import EncapsulatedSeed, Job
from fleet_protocol.secure_random import Uint32Array, add_mask
from fleet_protocol.tensors import Float32Array
from fleet_protocol.transfer import Blob, BytesLike
from fleet_protocol.wire_types import Count, WireModel

MIN_BUFFER_SIZE = 3
MAX_BUFFER_SIZE = 1000
"""The bounds on the number of updates in one sum."""
MIN_WEIGHT = 2
MAX_WEIGHT = 8
"""The bounds on an update's weight. With weights such as 1000, 1, 1, a sum would reveal the first update."""
FIXED_POINT_LEVEL_COUNT = 2**18
"""The number of levels on each side of zero.

Its product with `MAX_BUFFER_SIZE * MAX_WEIGHT` is below 2**31, so no sum overflows.
"""
MAX_DOCUMENT_BYTES = 2**21


class KeyholderBundle(DeviceBundle):
    """The key holder's broker credentials. The coordinator generated `private_key`, so it is not used for unmasking."""

    device: Literal["-keyholder"]


class UnmaskPolicy(WireModel):
    """The conditions under which a key holder unmasks a sum."""

    key: keys.Base64Key
    """The key holder's public key."""
    epoch: Count
    """A counter that advances after a fixed number of seeds, so that the records of older seeds can be deleted.

    The key holder accepts and records only the seeds of this epoch and the previous one.
    """
    minimum: Annotated[int, Field(ge=MIN_BUFFER_SIZE, le=MAX_BUFFER_SIZE)]
    """The minimum number of updates in one sum."""
    approved: dict[DeviceName, keys.Fingerprint]
    """The key fingerprint of each device whose seeds the key holder accepts."""


class UnmaskRequest(WireModel):
    """A request for the weighted sum of the masks of these seeds."""

    weighted_seeds: Annotated[tuple[tuple[EncapsulatedSeed, int], ...], Field(max_length=MAX_BUFFER_SIZE)] = Field(
        alias="seals"
    )


def encode_fixed_point(
    values: Float32Array, max_magnitude: float, level_count: int = FIXED_POINT_LEVEL_COUNT
) -> Uint32Array:
    """Encode `values`, rounding towards zero so that a clipped update stays within its clip norm."""
    scaled = values / np.float32(max_magnitude)
    np.clip(scaled, -1, 1, out=scaled)
    scaled *= level_count
    return scaled.astype(np.int32).view(np.uint32)


def decode_fixed_point(
    fixed_point_values: Uint32Array, max_magnitude: float, level_count: int = FIXED_POINT_LEVEL_COUNT
) -> Float32Array:
    return (fixed_point_values.view(np.int32) * (max_magnitude / level_count)).astype(np.float32)


def encode_masked_update(values: Float32Array, max_magnitude: float, seed: bytes) -> Blob:
    """Return the masked payload of an update, without making another full copy of `values`."""

    def fill_masked(masked_values: Uint32Array) -> None:
        for block in iter_block_slices(0, values.size):
            masked_values[block] = encode_fixed_point(values[block], max_magnitude)
        add_mask(masked_values, seed)

    return tensors.build_array_blob("masked", "U32", values.size, fill_masked)


def encode_masked_vector(values: Uint32Array) -> Blob:
    return tensors.encode_arrays({"masked": values})


def decode_masked_vector(data: BytesLike, element_count: int) -> Uint32Array:
    return tensors.decode_arrays(data, {"masked": ("U32", element_count)})["masked"]


def generate_encapsulation_key() -> str:
    return base64.b64encode(X25519PrivateKey.generate().private_bytes_raw()).decode()


def derive_encapsulation_public_key(private_key: str) -> str:
    return base64.b64encode(_load_x25519_key(private_key).public_key().public_bytes_raw()).decode()


def encapsulate_seed(
    device_name: str, private_key: str, job: Job, element_count: int
) -> tuple[EncapsulatedSeed, bytes]:
    """Return the signed encapsulation and its seed.

    The seed is derived from an ephemeral X25519 key agreement with the key holder, and from all signed fields.
    """
    protection = job.plan.protection
    ephemeral_key = generate_encapsulation_key()
    assert protection and protection.keyholder_public_key
    encapsulated_seed = EncapsulatedSeed(
        device_name=device_name,
        job_id=job.id,
        version=job.version,
        element_count=element_count,
        epoch=protection.epoch,
        keyholder_public_key=protection.keyholder_public_key,
        ephemeral_public_key=derive_encapsulation_public_key(ephemeral_key),
        signer_public_key=keys.derive_public_key(private_key),
    )
    signature = keys.load_signing_key(private_key).sign(build_signed_payload(encapsulated_seed)).hex()
    seed = _derive_seed(ephemeral_key, encapsulated_seed.keyholder_public_key, encapsulated_seed)
    return encapsulated_seed.model_copy(update={"signature": signature}), seed


def decapsulate_seed(encapsulated_seed: EncapsulatedSeed, private_key: str) -> bytes:
    return _derive_seed(private_key, encapsulated_seed.ephemeral_public_key, encapsulated_seed)


def verify_encapsulated_seed(encapsulated_seed: EncapsulatedSeed, policy: UnmaskPolicy) -> None:
    """Raise `ProtocolError` unless `policy` accepts the seed. The coordinator also checks this before buffering."""
    device_name = encapsulated_seed.device_name
    fingerprint = keys.compute_fingerprint(encapsulated_seed.signer_public_key)
    if policy.approved.get(device_name) != fingerprint:
        detail = ", but another fingerprint under that name" if device_name in policy.approved else ""
        raise ProtocolError(f"the key holder has not approved {device_name} {fingerprint}{detail}")
    is_current_epoch = policy.epoch - 1 <= encapsulated_seed.epoch <= policy.epoch
    if encapsulated_seed.keyholder_public_key != policy.key or not is_current_epoch:
        raise ProtocolError(f"the seed of {device_name} is for another key holder, or has expired")
    try:
        verification_key = keys.load_verification_key(encapsulated_seed.signer_public_key)
        verification_key.verify(bytes.fromhex(encapsulated_seed.signature), build_signed_payload(encapsulated_seed))
    except (InvalidSignature, ValueError):
        raise ProtocolError(f"the seed of {device_name} is not signed by its key") from None
    # A low-order ephemeral key fails the key agreement with any private key, so a random one detects it.
    decapsulate_seed(encapsulated_seed, generate_encapsulation_key())


def build_signed_payload(encapsulated_seed: EncapsulatedSeed) -> bytes:
    """Return the signed bytes. Two encapsulations have the same seed if and only if these are equal."""
    job_id = encapsulated_seed.job_id
    fields = (
        encapsulated_seed.device_name,
        job_id.run_id,
        job_id.number,
        encapsulated_seed.version,
        encapsulated_seed.element_count,
        encapsulated_seed.epoch,
        encapsulated_seed.keyholder_public_key,
        encapsulated_seed.ephemeral_public_key,
        encapsulated_seed.signer_public_key,
    )
    return " ".join(map(str, ("covey seal", *fields))).encode()


def _load_x25519_key(key: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(base64.b64decode(key))


def _derive_seed(private_key: str, public_key: str, encapsulated_seed: EncapsulatedSeed) -> bytes:
    try:
        shared_secret = _load_x25519_key(private_key).exchange(
            X25519PublicKey.from_public_bytes(base64.b64decode(public_key))
        )
    except ValueError:
        raise ProtocolError(f"the seed of {encapsulated_seed.device_name} has a low-order public key") from None
    return HKDF(SHA256(), 32, salt=None, info=build_signed_payload(encapsulated_seed)).derive(shared_secret)
