"""Tests frame encoding, signatures and topic parsing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_protocol import frames, keys, tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import ChunkRequest, Envelope, JobDeclined, JobId, JobPhase, StatusMessage
from fleet_protocol.topics import DEVICE_NAME_PATTERN, TopicScheme
from fleet_protocol.transfer import Chunk

PRIVATE_KEY = keys.generate_private_key()
SIGNING_KEY = keys.load_signing_key(PRIVATE_KEY)
PUBLIC_KEY = keys.load_verification_key(keys.derive_public_key(PRIVATE_KEY))
TOPICS = TopicScheme("a" * 12)
TOPIC = TOPICS.get_uplink_topic("pi")
STATUS_ENVELOPE = Envelope(session_id="b" * 12, messages=(StatusMessage(sample_count=5, phase=JobPhase.IDLE),))

counts = st.integers(1, 2**48 - 1)
hex_ids = st.binary(min_size=6, max_size=6).map(bytes.hex)
digests = st.binary(min_size=32, max_size=32).map(bytes.hex)
# `st.builds` reads the signature of a pydantic model, in which fields have their aliases.
job_ids = st.builds(JobId, run=hex_ids, number=counts)
messages = (
    st.builds(StatusMessage, samples=counts, phase=st.sampled_from(JobPhase), job=st.none() | job_ids)
    | st.builds(JobDeclined, job=job_ids, reason=st.text())
    | st.builds(ChunkRequest, digest=digests, spans=st.lists(st.tuples(counts, counts), max_size=64))
)
envelopes = st.builds(Envelope, session=hex_ids, messages=st.lists(messages, max_size=4))
chunks = st.builds(Chunk, digests, counts, st.binary(min_size=1))


@given(envelopes | chunks)
def test_frame_round_trips(frame):
    data = frames.encode_frame(frame, TOPIC, SIGNING_KEY)
    assert frames.decode_frame(data, TOPIC, PUBLIC_KEY) == frame
    assert frames.compute_packet_sizes(frame) == [len(data)]


def test_large_chunk_is_split_into_packets():
    chunk = Chunk("ab" * 32, 1024, bytes(range(256)) * 600)
    packets = frames.encode_packets(chunk, TOPIC, SIGNING_KEY)
    pieces = [frames.decode_frame(packet, TOPIC, PUBLIC_KEY) for packet in packets]
    assert [piece.offset for piece in pieces] == [1024, 1024 + 65_536, 1024 + 2 * 65_536]
    assert b"".join(piece.data for piece in pieces) == chunk.data
    assert frames.compute_packet_sizes(chunk) == [len(packet) for packet in packets]


def test_changing_any_envelope_byte_is_detected():
    data = frames.encode_frame(STATUS_ENVELOPE, TOPIC, SIGNING_KEY)
    for position in range(len(data)):
        with pytest.raises(ProtocolError):
            frames.decode_frame(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :], TOPIC, PUBLIC_KEY)


@pytest.mark.parametrize(
    "topic",
    [TOPICS.get_uplink_topic("other"), TOPICS.get_downlink_topic("pi"), TopicScheme("c" * 12).get_uplink_topic("pi")],
)
def test_envelope_is_rejected_on_another_topic(topic):
    with pytest.raises(ProtocolError, match="signature"):
        frames.decode_frame(frames.encode_frame(STATUS_ENVELOPE, TOPIC, SIGNING_KEY), topic, PUBLIC_KEY)


def test_envelope_signed_by_another_key_is_rejected():
    with pytest.raises(ProtocolError, match="signature"):
        frames.decode_frame(
            frames.encode_frame(STATUS_ENVELOPE, TOPIC, keys.load_signing_key(keys.generate_private_key())),
            TOPIC,
            PUBLIC_KEY,
        )


def test_wire_version_mismatch_is_reported():
    with pytest.raises(ProtocolError, match="wire version 2"):
        frames.decode_frame(b"\2" + frames.encode_frame(STATUS_ENVELOPE, TOPIC, SIGNING_KEY)[1:], TOPIC, PUBLIC_KEY)


@given(st.binary() | st.sampled_from([b"[" * 20_000, b'{"messages": [{"kind": "job"}]}', b" " * 40_000]))
def test_malformed_body_is_rejected_even_when_signed(body):
    signed = b"\1E" + SIGNING_KEY.sign(b"\1E" + TOPIC.encode() + b"\0" + body) + body
    for decode in (
        lambda: frames.decode_frame(signed, TOPIC, PUBLIC_KEY),
        lambda: tensors.decode_arrays(body, {"weights": 1}),
    ):
        with pytest.raises(ProtocolError):
            decode()


def test_peer_text_is_sanitized_and_truncated():
    decline = JobDeclined(job_id=JobId(run_id="a" * 12, number=1), reason="\x1b[2Jall\nwell" + "x" * 5000)
    assert decline.reason.startswith(" [2Jall well")
    assert len(decline.reason) == 600


@given(st.from_regex(DEVICE_NAME_PATTERN, fullmatch=True))
def test_sender_is_parsed_from_uplink_topic(name):
    assert TOPICS.parse_sender(TOPICS.get_uplink_topic(name)) == name


@pytest.mark.parametrize(
    "topic",
    [
        TOPICS.get_downlink_topic("pi"),
        TOPICS.get_uplink_topic(".."),
        TOPICS.get_uplink_topic("a/b"),
        TOPICS.get_uplink_topic(""),
        "up",
    ],
)
def test_invalid_uplink_topic_is_rejected(topic):
    with pytest.raises(ProtocolError):
        TOPICS.parse_sender(topic)
