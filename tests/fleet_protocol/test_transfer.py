"""Tests chunked transfers over simulated unreliable links."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_protocol.errors import ProtocolError
from fleet_protocol.transfer import CHUNK_BYTES, WINDOW_BYTES, Blob, BlobDownload, Chunk


def create_random_blob(size):
    return Blob.from_bytes(random.Random(size).randbytes(size))


def simulate_download(blob, transmit, seconds_per_chunk=0.0):
    """Return the received blob and the bytes sent. `transmit` maps the sent chunks to the delivered ones."""
    download = BlobDownload(blob.ref, 0.0, is_first_window_pushed=False)
    now = 0.0
    sent_bytes = 0
    in_flight = []
    for _ in range(10_000):
        if request := download.build_next_request(now):
            chunks = [piece for chunk in blob.get_chunks(request.byte_ranges) for piece in chunk.split_by_size()]
            sent_bytes += sum(len(chunk.data) for chunk in chunks)
            in_flight += transmit(chunks)
        if not in_flight:
            now = download.stall_deadline
            continue
        assert now + seconds_per_chunk < download.stall_deadline
        now += seconds_per_chunk
        if received_blob := download.receive_chunk(in_flight.pop(0), now):
            return received_blob, sent_bytes
    pytest.fail("the transfer never ended")


@given(size=st.integers(1, 3 * WINDOW_BYTES), seed=st.integers(0, 2**32), loss=st.floats(0, 0.6))
def test_transfer_survives_loss_duplication_and_reordering(size, seed, loss):
    rng = random.Random(seed)
    blob = create_random_blob(size)

    def transmit(chunks):
        delivered = [chunk for chunk in chunks for _ in range(rng.randint(1, 2)) if rng.random() >= loss]
        return rng.sample(delivered, len(delivered))

    assert simulate_download(blob, transmit)[0] == blob


def test_only_lost_chunks_are_retransmitted():
    blob = create_random_blob(40 * CHUNK_BYTES + 5)
    offsets_to_drop = {4 * CHUNK_BYTES, 20 * CHUNK_BYTES, 36 * CHUNK_BYTES}

    def transmit(chunks):
        delivered = [chunk for chunk in chunks if chunk.offset not in offsets_to_drop]
        offsets_to_drop.difference_update(chunk.offset for chunk in chunks)
        return delivered

    assert simulate_download(blob, transmit) == (blob, blob.ref.size_bytes + 3 * CHUNK_BYTES)


def test_slow_link_causes_no_retransmission():
    blob = create_random_blob(30 * CHUNK_BYTES)
    assert simulate_download(blob, list, seconds_per_chunk=1.9) == (blob, blob.ref.size_bytes)


def test_response_is_limited_to_one_window():
    chunks = create_random_blob(4 * WINDOW_BYTES).get_chunks([(0, 2**40)] * 64)
    assert sum(len(chunk.data) for chunk in chunks) == WINDOW_BYTES


@pytest.mark.parametrize(("offset", "length"), [(1, 1023), (0, 1000), (2048, 1024), (2**40, 1024)])
def test_misaligned_or_out_of_range_chunk_is_rejected(offset, length):
    blob = create_random_blob(2500)
    with pytest.raises(ProtocolError, match="not an aligned range"):
        BlobDownload(blob.ref, 0, is_first_window_pushed=True).receive_chunk(
            Chunk(blob.ref.digest, offset, bytes(length)), 0
        )
