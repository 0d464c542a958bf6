"""Encode and decode MQTT payloads. Each is a signed envelope, or a chunk of a blob that an envelope references."""

import struct

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import ValidationError

from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Envelope
from fleet_protocol.provisioning_messages import ProvisioningEnvelope
from fleet_protocol.transfer import CHUNK_BYTES, Chunk

WIRE_VERSION = 1
MAX_ENVELOPE_BYTES = 32_768

Frame = Envelope | Chunk

_ENVELOPE_PREFIX = bytes([WIRE_VERSION]) + b"E"
_PROVISIONING_PREFIX = bytes([WIRE_VERSION]) + b"L"
_CHUNK_PREFIX = bytes([WIRE_VERSION]) + b"C"
_CHUNK_HEADER = struct.Struct(">2s32sQ")
_BODY_OFFSET = len(_ENVELOPE_PREFIX) + 64


def encode_packets(
    frame: Frame | ProvisioningEnvelope, topic: str, signing_key: Ed25519PrivateKey, chunk_bytes: int = CHUNK_BYTES
) -> list[bytes]:
    """Return the MQTT payloads for `frame`, splitting a chunk into pieces of at most `chunk_bytes`."""
    pieces = frame.split_by_size(chunk_bytes) if isinstance(frame, Chunk) else [frame]
    return [encode_frame(piece, topic, signing_key) for piece in pieces]


def encode_frame(frame: Frame | ProvisioningEnvelope, topic: str, signing_key: Ed25519PrivateKey) -> bytes:
    if isinstance(frame, Chunk):
        return _CHUNK_HEADER.pack(_CHUNK_PREFIX, bytes.fromhex(frame.digest), frame.offset) + frame.data
    prefix = _PROVISIONING_PREFIX if isinstance(frame, ProvisioningEnvelope) else _ENVELOPE_PREFIX
    body = _serialize_envelope(frame)
    return prefix + signing_key.sign(_build_signed_payload(prefix, topic, body)) + body


def compute_packet_sizes(frame: Frame) -> list[int]:
    """Return the lengths of `encode_packets(frame, ...)` without signing or copying."""
    if isinstance(frame, Envelope):
        return [_BODY_OFFSET + len(_serialize_envelope(frame))]
    size = len(frame.data)
    return [_CHUNK_HEADER.size + min(CHUNK_BYTES, size - start) for start in range(0, size, CHUNK_BYTES)]


def is_chunk(data: bytes) -> bool:
    return data.startswith(_CHUNK_PREFIX) and 0 < len(data) - _CHUNK_HEADER.size <= CHUNK_BYTES


def decode_frame(data: bytes, topic: str, public_key: Ed25519PublicKey) -> Frame | ProvisioningEnvelope:
    """Return a chunk, or an envelope that `public_key` signed for `topic`. Otherwise raise `ProtocolError`."""
    if is_chunk(data):
        _, digest, offset = _CHUNK_HEADER.unpack_from(data)
        return Chunk(digest.hex(), offset, memoryview(data)[_CHUNK_HEADER.size :])
    if data[1:2] in (b"E", b"L", b"C") and data[0] != WIRE_VERSION:
        raise ProtocolError(
            f"the peer uses wire version {data[0]} and this side uses {WIRE_VERSION}; install the same Covey on both"
        )
    if not data.startswith((_ENVELOPE_PREFIX, _PROVISIONING_PREFIX)) or len(data) > MAX_ENVELOPE_BYTES:
        raise ProtocolError("the payload is not a Covey message")
    prefix = data[: len(_ENVELOPE_PREFIX)]
    body = data[_BODY_OFFSET:]
    try:
        public_key.verify(data[len(_ENVELOPE_PREFIX) : _BODY_OFFSET], _build_signed_payload(prefix, topic, body))
        return (ProvisioningEnvelope if prefix == _PROVISIONING_PREFIX else Envelope).model_validate_json(body)
    except InvalidSignature:
        raise ProtocolError("the signature is invalid; the device's bundle may be outdated") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        raise ProtocolError(
            f"the envelope is malformed at {first_error['loc']!r:.120}: {first_error['type']}"
        ) from None


def _serialize_envelope(envelope: Envelope | ProvisioningEnvelope) -> bytes:
    return envelope.model_dump_json(exclude_none=True).encode()


def _build_signed_payload(prefix: bytes, topic: str, body: bytes) -> bytes:
    # The topic contains the project, the device and the direction, so an envelope cannot be replayed on another topic.
    return prefix + topic.encode() + b"\0" + body
