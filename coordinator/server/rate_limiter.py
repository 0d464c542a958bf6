"""Limits the messages and bytes that one device may exchange with the coordinator.

Excess traffic is dropped as a broker might drop it, so the protocol's retries recover from it.
"""

from typing import NamedTuple

from fleet_protocol.frames import Frame
from fleet_protocol.messages import ChunkRequest, Envelope, Job, JobId, ModelSnapshot, UpdateAck
from fleet_protocol.provisioning_messages import ProvisioningEnvelope
from fleet_protocol.token_bucket import TokenBucket
from fleet_protocol.transfer import BLOCK_BYTES, WINDOW_BYTES, Chunk


class RateLimit(NamedTuple):
    burst: float
    refill_per_s: float


MESSAGE_LIMIT = RateLimit(200, 10)
UPLOAD_BYTES_LIMIT = RateLimit(4 * WINDOW_BYTES, WINDOW_BYTES / 4)
PAYLOAD_DOWNLOAD_LIMIT = RateLimit(32, 0.1)
"""The unit is the size of the payload, and at least `WINDOW_BYTES`, so that the limit suits a model of any size."""
DROPPED_PACKET_LIMIT = RateLimit(2000, 100)

_SENT_BYTES_PER_MESSAGE_TOKEN = 32 * BLOCK_BYTES


class DeviceRateLimiter:
    """Holds one device's token buckets.

    No fixed rate suits both a fast device and a flood, so the buckets are also refilled by progress: completely for
    each finished job and each new snapshot, and in proportion to the bytes of a transfer.
    """

    def __init__(self) -> None:
        self._messages = TokenBucket(*MESSAGE_LIMIT)
        self._upload_bytes = TokenBucket(*UPLOAD_BYTES_LIMIT)
        self._downloads = TokenBucket(*PAYLOAD_DOWNLOAD_LIMIT)
        self._dropped_packets = TokenBucket(*DROPPED_PACKET_LIMIT)
        self._open_job_id: JobId | None = None
        self._snapshot_id: tuple[str, int, bool, bool] | None = None

    def try_accept_messages(self, message_count: int, now: float) -> bool:
        return self._messages.try_consume(message_count, now)

    def try_accept_chunk(self, size_bytes: int, now: float) -> bool:
        return self._upload_bytes.try_consume(max(size_bytes, BLOCK_BYTES), now)

    def try_acquire_send_quota(self, frame: Frame | ProvisioningEnvelope, now: float) -> bool:
        """Return whether `frame` may be sent. Call this for every outgoing frame, since some frames add tokens."""
        if isinstance(frame, Chunk):
            payload_bytes = max(WINDOW_BYTES, frame.source_blob.ref.size_bytes if frame.source_blob else 0)
            if not self._downloads.try_consume(max(len(frame.data), BLOCK_BYTES) / payload_bytes, now):
                return False
            self._messages.add_tokens(len(frame.data) / _SENT_BYTES_PER_MESSAGE_TOKEN)
        for message in frame.messages if isinstance(frame, Envelope) else ():
            match message:
                case Job():
                    # Sending a job adds no tokens, because a device can get a new job by abandoning its previous one.
                    self._open_job_id = message.id
                case UpdateAck() if message.job_id == self._open_job_id:
                    self._open_job_id = None
                    self._refill_buckets()
                case ModelSnapshot():
                    snapshot_id = message.weights.digest, message.version, message.is_served, message.is_final
                    if snapshot_id != self._snapshot_id:
                        self._snapshot_id = snapshot_id
                        self._refill_buckets()
                case ChunkRequest():
                    # The factor allows for chunk headers and for a broker that duplicates packets.
                    self._upload_bytes.add_tokens(
                        sum(2 * (end - start + BLOCK_BYTES) for start, end in message.byte_ranges)
                    )
        return True

    def is_flooding(self, now: float) -> bool:
        """Count one dropped packet, and return whether `DROPPED_PACKET_LIMIT` is exceeded."""
        return not self._dropped_packets.try_consume(1, now)

    def _refill_buckets(self) -> None:
        for bucket in (self._messages, self._upload_bytes, self._downloads):
            bucket.add_tokens(bucket.capacity)
