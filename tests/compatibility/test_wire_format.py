"""Frames and payloads that the released code encoded."""

import json
from base64 import b64decode

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tests.compatibility import internals
from tests.compatibility.stored_data import FIXTURE_DIRECTORY, assert_preserved, read_json

WIRE = read_json(FIXTURE_DIRECTORY / "wire.json")
PAYLOADS = WIRE["payloads"]
TOPIC = WIRE["topics"]["up"]


def parse_signed_frame(frame):
    """Verify and parse `frame` as the released code does: two header bytes, a 64-byte signature, then JSON."""
    header = frame[:2]
    signature = frame[2:66]
    body = frame[66:]
    public_key = Ed25519PublicKey.from_public_bytes(b64decode(WIRE["public_key"]))
    public_key.verify(signature, header + TOPIC.encode() + b"\0" + body)
    return {"header": header, "body": json.loads(body)}


@pytest.mark.parametrize("kind", WIRE["frames"])
def test_every_message_field_is_preserved(kind):
    frame = b64decode(WIRE["frames"][kind])
    rewritten_frame = internals.rewrite_frame(frame, TOPIC, WIRE["private_key"])
    assert_preserved(parse_signed_frame(frame), parse_signed_frame(rewritten_frame))


def test_chunk_is_parsed():
    chunk = WIRE["chunk"]
    expected = (chunk["digest"], chunk["offset"], b64decode(chunk["data"]))
    assert internals.parse_chunk(b64decode(chunk["frame"]), WIRE["public_key"]) == expected


def test_chunk_is_encoded_identically():
    frame = b64decode(WIRE["chunk"]["frame"])
    assert internals.rewrite_frame(frame, TOPIC, WIRE["private_key"]) == frame


def test_topics_are_unchanged():
    assert internals.build_topics(WIRE["project"], "alpha", "aaaaaaaaaaaa") == WIRE["topics"]


@pytest.mark.parametrize("procedure", WIRE["plans"])
def test_agent_accepts_released_procedure_with_all_its_options(procedure):
    assert internals.find_procedure(WIRE["plans"][procedure])


def test_disclosure_names_are_unchanged():
    assert set(WIRE["shares"]) <= set(internals.DISCLOSURE_NAMES)


@pytest.mark.parametrize("codec", PAYLOADS["updates"])
def test_update_decodes_to_released_values(codec):
    update = PAYLOADS["updates"][codec]
    payload = b64decode(update["payload"])
    decoded = internals.decode_update(payload, PAYLOADS["sizes"], len(update["statistics"]), update["codec"])
    assert decoded == (update["delta"], update["statistics"])


def test_weights_are_encoded_identically():
    # The digest of these bytes identifies a version, so a merely equivalent encoding would not do.
    assert internals.encode_weights(PAYLOADS["model"]["weights"]) == b64decode(PAYLOADS["model"]["payload"])


@pytest.mark.parametrize(("name", "base"), [("with-base", PAYLOADS["base"]), ("without-base", None)])
def test_patch_rebuilds_released_model(name, base):
    payload = internals.apply_patch(base, b64decode(PAYLOADS["patches"][name]), len(PAYLOADS["base"]))
    assert payload == b64decode(PAYLOADS["model"]["payload"])


def test_update_is_masked_identically():
    masked = PAYLOADS["masked"]
    payload = internals.mask_update(PAYLOADS["base"], masked["range"], bytes.fromhex(masked["seed"]))
    assert payload == b64decode(masked["payload"])
