"""Tests the backoff, log deduplication, token bucket, redundant file and download tracker."""

import math

import pytest

from fleet_protocol.backoff import compute_backoff_s
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.redundant_file import RedundantFile
from fleet_protocol.token_bucket import TokenBucket
from fleet_protocol.transfer import BLOCK_BYTES, Blob, DownloadTracker


def test_backoff_doubles_up_to_maximum():
    assert [compute_backoff_s(count, 0.5, 3) for count in (0, 1, 2, 3, 10**6)] == [0.5, 1, 2, 3, 3]


@pytest.mark.parametrize(("evict_oldest", "expected"), [(False, "ab"), (True, "abca")])
def test_full_deduplicator_suppresses_or_evicts(evict_oldest, expected):
    deduplicator = LogDeduplicator(2, evict_oldest=evict_oldest)
    assert "".join(filter(deduplicator.try_add, "aabacca")) == expected


def test_token_bucket_refills_up_to_capacity():
    bucket = TokenBucket(capacity=10, refill_per_s=2)
    attempts = [(10, 0), (3, 1), (2, 1), (11, 100), (10, 100)]
    assert [bucket.try_consume(amount, now) for amount, now in attempts] == [True, False, True, False, True]


def test_redundant_file_omits_corrupt_copy(tmp_path):
    file = RedundantFile(tmp_path / "number")
    file.write(b"7")
    (tmp_path / "number").write_bytes(b"corrupt")
    assert file.read_valid_copies(int) == {tmp_path / "number.copy": 7}


def test_tracker_keeps_progress_of_retained_download():
    blob = Blob.from_bytes(bytes(2 * BLOCK_BYTES))
    first_chunk, second_chunk = blob.get_chunks()[0].split_by_size(BLOCK_BYTES)
    tracker = DownloadTracker()
    tracker.set_downloads([blob.ref, Blob.from_bytes(b"cancelled").ref], now=0)
    assert tracker.receive_chunk(first_chunk, now=0) is None
    tracker.set_downloads([blob.ref], now=0)
    assert tracker.receive_chunk(second_chunk, now=0) == blob
    assert tracker.stall_deadline == math.inf
