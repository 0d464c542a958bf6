"""Tests that oversized or malformed input raises Covey's own errors, without large allocations."""

import json
import tracemalloc

import numpy as np
import pytest

from fleet_protocol import codecs, frames, keys, tensors
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.transfer import CHUNK_BYTES, Blob, BlobDownload, Chunk
from model_runtime.data_config import DataConfig

zstd = codecs.zstd


def compress_zeros_without_size(count):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(bytes(count)) + compressor.flush()


@pytest.mark.parametrize(
    ("build_payload", "available_bytes", "reason"),
    [
        (lambda: zstd.compress(bytes(70_000_000)), 2**40, "would decompress to 70 MB"),
        (lambda: zstd.compress(bytes(6_000_000)), 10_000_000, "would decompress to 6 MB"),
        (lambda: compress_zeros_without_size(70_000_000), 2**40, "cannot be decompressed"),
        (lambda: zstd.compress(bytes(range(256)))[:-1], 2**40, "cannot be decompressed"),
        (lambda: b"not zstd", 2**40, "cannot be decompressed"),
    ],
)
def test_oversized_or_corrupt_graph_is_rejected_without_large_allocation(build_payload, available_bytes, reason):
    payload = build_payload()
    tracemalloc.start()
    try:
        with pytest.raises(CoveyError, match=reason):
            codecs.decompress_graph(payload, available_bytes)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_large_highly_compressible_graph_round_trips():
    graph = bytes(70_000_000)
    assert codecs.decompress_graph(codecs.compress_graph(graph)) == graph


@pytest.mark.parametrize("data", [b"", b"\xff" * 9, bytes(9)])
def test_invalid_weights_payload_is_rejected(data):
    with pytest.raises(ProtocolError):
        tensors.view_weights(data)


def test_patch_statistics_count_towards_weight_limit():
    patch = codecs.create_patch(None, np.ones(6, np.float32), [4], [1.0])
    with pytest.raises(ProtocolError, match="do not match"):
        codecs.apply_patch(None, patch.data, max_weight_count=5)


def test_oversized_safetensors_header_is_rejected():
    tensor = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
    header = json.dumps({"a": tensor, "__metadata__": dict.fromkeys(map(str, range(10_000)), "")}).encode()
    with pytest.raises(ProtocolError):
        tensors.decode_arrays(len(header).to_bytes(8, "little") + header + b"x", {"a": ("U8", 1)})


def test_oversized_chunk_is_rejected():
    key = keys.load_signing_key(keys.generate_private_key())
    with pytest.raises(ProtocolError):
        frames.decode_frame(
            frames.encode_frame(Chunk("0" * 64, 0, bytes(CHUNK_BYTES + 1)), "up", key), "up", key.public_key()
        )


@pytest.mark.parametrize("fraction", ["NaN", "-1", "1e308"])
def test_invalid_held_out_fraction_is_rejected(fraction):
    with pytest.raises(CoveyError):
        DataConfig.from_bytes(b'{"held_out": %s}' % fraction.encode())


@pytest.mark.parametrize("offset", [0, 1])
def test_corrupt_chunks_are_reported_once_and_requests_are_throttled(offset):
    blob = Blob.from_bytes(b"right")
    download = BlobDownload(blob.ref, 0, is_first_window_pushed=True)
    corrupt_chunk = Chunk(blob.ref.digest, offset, b"wrong")
    with pytest.raises(ProtocolError):
        download.receive_chunk(corrupt_chunk, 0)
    assert [(download.receive_chunk(corrupt_chunk, 0), download.build_next_request(0)) for _ in range(3)] == [
        (None, None)
    ] * 3
    assert download.build_next_request(download.stall_deadline).byte_ranges == ((0, 5),)
    assert download.receive_chunk(Chunk(blob.ref.digest, 0, b"right"), 3) == blob
