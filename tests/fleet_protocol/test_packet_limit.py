"""Tests the estimation of a broker's packet size limit."""

from fleet_protocol.packet_limit import PacketSizeProber
from fleet_protocol.transfer import CHUNK_BYTES


def test_each_disconnect_halves_chunk_size_until_minimum():
    prober = PacketSizeProber()
    outcomes = []
    for _ in range(7):
        prober.pending_probe_sizes[1] = prober.chunk_bytes + 42  # The chunk header is 42 bytes.
        outcomes.append((prober.handle_disconnect(), prober.chunk_bytes // 1024))
    assert outcomes == [(False, 32), (False, 16), (False, 8), (False, 4), (False, 2), (False, 1), (True, 1)]


def test_announced_limit_reserves_framing_and_never_increases_chunk_size():
    prober = PacketSizeProber()
    prober.limit_chunk_size(2**20)
    assert prober.chunk_bytes == CHUNK_BYTES
    prober.limit_chunk_size(8 * 1024)
    assert prober.chunk_bytes == 7 * 1024
