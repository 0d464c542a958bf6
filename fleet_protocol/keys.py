"""Ed25519 keys, and their Base64 form in bundles and in the device registry."""

import base64
import hashlib
import secrets
from typing import Annotated

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import StringConstraints

Base64Key = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/]{43}=$")]
Signature = Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{128})?$")]
"""A hexadecimal Ed25519 signature, or the empty string before signing."""
Fingerprint = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]


def generate_id() -> str:
    return secrets.token_hex(6)


def generate_private_key() -> str:
    return base64.b64encode(Ed25519PrivateKey.generate().private_bytes_raw()).decode()


def derive_public_key(private_key: str) -> str:
    return base64.b64encode(load_signing_key(private_key).public_key().public_bytes_raw()).decode()


def compute_fingerprint(public_key: str) -> str:
    return hashlib.sha256(public_key.encode()).hexdigest()[:32]


def load_signing_key(private_key: str) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(base64.b64decode(private_key))


def load_verification_key(public_key: str) -> Ed25519PublicKey:
    return Ed25519PublicKey.from_public_bytes(base64.b64decode(public_key))
