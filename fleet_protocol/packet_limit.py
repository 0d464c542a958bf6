"""Estimate a broker's maximum packet size, whether or not the broker announces it."""

from fleet_protocol.transfer import BLOCK_BYTES, CHUNK_BYTES

_CHUNK_FRAMING_BYTES = 256


class PacketSizeProber:
    """Treat each message that is the largest so far on a connection as a probe, which the broker must acknowledge."""

    def __init__(self) -> None:
        self.chunk_bytes = CHUNK_BYTES
        self.pending_probe_sizes: dict[int, int] = {}
        """The size in bytes of each unacknowledged probe, by MQTT message ID."""
        self._max_acked_bytes = self._previous_max_acked_bytes = 0

    def should_probe(self, size_bytes: int) -> bool:
        return size_bytes > max([self._max_acked_bytes, *self.pending_probe_sizes.values()])

    def record_ack(self, message_id: int) -> None:
        self._max_acked_bytes = max(self._max_acked_bytes, self.pending_probe_sizes.pop(message_id, 0))

    def limit_chunk_size(self, max_packet_bytes: int) -> None:
        max_chunk_bytes = (max_packet_bytes - _CHUNK_FRAMING_BYTES) // BLOCK_BYTES * BLOCK_BYTES
        self.chunk_bytes = max(BLOCK_BYTES, min(self.chunk_bytes, max_chunk_bytes))

    def handle_disconnect(self) -> bool:
        """Reduce `chunk_bytes` if a probe was too large. Return whether even the smallest chunks may be rejected."""
        # A broker with an unannounced limit disconnects on a larger packet. A network failure looks the same, so a size
        # that was acknowledged earlier is retried once.
        max_unacked_bytes = max(self.pending_probe_sizes.values(), default=0)
        is_too_large = max_unacked_bytes > max(self._previous_max_acked_bytes, 2 * BLOCK_BYTES)
        if is_too_large:
            self.limit_chunk_size(max_unacked_bytes // 2 + _CHUNK_FRAMING_BYTES)
        self._previous_max_acked_bytes = max(
            self._max_acked_bytes, 0 if max_unacked_bytes else self._previous_max_acked_bytes
        )
        self._max_acked_bytes = 0
        self.pending_probe_sizes = {}
        return not is_too_large and max_unacked_bytes > BLOCK_BYTES == self.chunk_bytes
