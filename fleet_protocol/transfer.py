"""Transfer blobs in chunks. The receiver controls the flow, and requests lost chunks again."""

import hashlib
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import MAX_BYTE_RANGE_COUNT, ChunkRequest
from fleet_protocol.wire_types import BlobRef

BLOCK_BYTES = 1024
"""Chunks are aligned to this size, whatever chunk size the sender chooses."""
CHUNK_BYTES = 64 * BLOCK_BYTES
WINDOW_BYTES = 16 * CHUNK_BYTES
"""The flow control window: the maximum number of bytes that a receiver has requested but not yet received."""

BytesLike = bytes | memoryview

_MIN_STALL_TIMEOUT_S = 2.0
_MAX_STALL_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class Chunk:
    digest: str
    offset: int
    data: BytesLike
    source_blob: "Blob | None" = field(default=None, compare=False)
    """The blob that the chunk is a slice of.

    It is never transmitted. In a simulation, the receiver uses it instead of copying and hashing the data.
    """

    def split_by_size(self, max_chunk_bytes: int = CHUNK_BYTES) -> list["Chunk"]:
        """Split the chunk into chunks of at most `max_chunk_bytes`."""
        offsets = range(0, len(self.data), max_chunk_bytes)
        return [
            Chunk(self.digest, self.offset + start, self.data[start : start + max_chunk_bytes]) for start in offsets
        ]


@dataclass(frozen=True)
class Blob:
    """A complete payload and its reference."""

    ref: BlobRef
    data: BytesLike = field(compare=False)
    patched_weights: "Blob | None" = field(default=None, compare=False)
    """For a patch, the resulting weights. Like `Chunk.source_blob`, this is never transmitted."""

    @classmethod
    def from_bytes(cls, data: BytesLike) -> "Blob":
        return cls(BlobRef(digest=hashlib.sha256(data).hexdigest(), size_bytes=len(data)), data)

    def get_chunks(self, byte_ranges: Iterable[tuple[int, int]] = ((0, WINDOW_BYTES),)) -> list[Chunk]:
        """Return one chunk for each of `byte_ranges`, limited to `WINDOW_BYTES` in total."""
        view = memoryview(self.data)
        chunks = []
        remaining_bytes = WINDOW_BYTES
        for start, requested_end in byte_ranges:
            end = min(requested_end, len(view), start + remaining_bytes)
            if end > start:
                chunks.append(Chunk(self.ref.digest, start, view[start:end], self))
                remaining_bytes -= end - start
        return chunks


class BlobDownload:
    """One download in progress. Call `build_next_request` after each `receive_chunk`, and at `stall_deadline`."""

    def __init__(self, ref: BlobRef, now: float, *, is_first_window_pushed: bool) -> None:
        self.ref = ref
        self._data = bytearray()
        self._received_blocks = bytearray(_count_blocks(ref.size_bytes))
        self._requested_end_block = (
            min(len(self._received_blocks), _count_blocks(WINDOW_BYTES)) if is_first_window_pushed else 0
        )
        self._first_missing_block = 0
        self._stall_timeout_s = _MIN_STALL_TIMEOUT_S
        self._last_activity_at = self._waiting_since = now
        self._probe_block = -1
        self._has_reported_bad_range = False
        self._digest_mismatch_count = 0
        self._max_chunk_blocks = 1
        self._max_range_blocks = _count_blocks(WINDOW_BYTES)

    @property
    def stall_deadline(self) -> float:
        return self._last_activity_at + self._stall_timeout_s

    def receive_chunk(self, chunk: Chunk, now: float) -> Blob | None:
        """Return the blob once it is complete and matches its digest. Each kind of error is raised only once."""
        if (
            chunk.source_blob is not None
            and len(chunk.data) == self.ref.size_bytes
            and chunk.source_blob.ref == self.ref
        ):
            return chunk.source_blob
        end = chunk.offset + len(chunk.data)
        if (
            chunk.offset % BLOCK_BYTES
            or end > self.ref.size_bytes
            or (end % BLOCK_BYTES and end != self.ref.size_bytes)
        ):
            if self._has_reported_bad_range:
                return None
            self._has_reported_bad_range = True
            raise ProtocolError(
                f"a chunk covers bytes {chunk.offset} to {end}, which is not an aligned range of its payload"
            )
        # On a slow link the next chunk takes as long as this one, and a repeated request would add congestion.
        self._stall_timeout_s = min(
            _MAX_STALL_TIMEOUT_S, max(_MIN_STALL_TIMEOUT_S, self._stall_timeout_s / 2, 3 * (now - self._waiting_since))
        )
        self._last_activity_at = self._waiting_since = now
        self._data = self._data or bytearray(self.ref.size_bytes)
        self._data[chunk.offset : end] = chunk.data
        start_block = _count_blocks(chunk.offset)
        end_block = _count_blocks(end)
        self._received_blocks[start_block:end_block] = b"\1" * (end_block - start_block)
        self._max_chunk_blocks = max(self._max_chunk_blocks, end_block - start_block)
        self._first_missing_block = self._received_blocks.find(0, self._first_missing_block)
        if self._first_missing_block >= 0:
            return None
        blob = Blob.from_bytes(bytes(self._data))
        if blob.ref != self.ref:
            self._received_blocks = bytearray(len(self._received_blocks))
            self._requested_end_block = 0
            self._first_missing_block = 0
            self._probe_block = -1
            self._digest_mismatch_count += 1
            if self._digest_mismatch_count > 1:
                return None
            raise ProtocolError("a payload does not match its hash, and will be fetched again")
        return blob

    def build_next_request(self, now: float) -> ChunkRequest | None:
        """Return the request to send at `now`, if any."""
        if self._digest_mismatch_count > 1 and not self._requested_end_block and now < self.stall_deadline:
            return None  # This throttles requests to a sender that keeps sending corrupt data.
        if self._probe_block >= 0 and self._received_blocks[self._probe_block]:
            # The connection preserves order, so any block that is still missing before the probe was lost.
            if self._first_missing_block < self._probe_block:
                self._requested_end_block = 0
                self._reduce_range_size()
            self._probe_block = -1
        if (
            now >= self.stall_deadline
            and (last_missing_block := self._received_blocks.rfind(0, 0, self._requested_end_block)) >= 0
        ):
            # The link may only be slow, and repeating a whole window would congest it, so probe with one block.
            self._stall_timeout_s = min(_MAX_STALL_TIMEOUT_S, 2 * self._stall_timeout_s)
            self._probe_block = last_missing_block
            self._last_activity_at = now
            return ChunkRequest(
                digest=self.ref.digest, byte_ranges=(self._to_byte_range(last_missing_block, last_missing_block + 1),)
            )
        start = max(self._requested_end_block, self._first_missing_block)
        free_block_count = _count_blocks(WINDOW_BYTES) - self._received_blocks.count(
            0, self._first_missing_block, start
        )
        if free_block_count < _count_blocks(WINDOW_BYTES) // 2:
            return None
        byte_ranges = self._reserve_missing_ranges(start, free_block_count)
        if not byte_ranges:
            return None
        self._last_activity_at = now
        return ChunkRequest(digest=self.ref.digest, byte_ranges=byte_ranges)

    def handle_reconnect(self, now: float) -> None:
        """Treat all chunks that were in flight as lost."""
        self._requested_end_block = 0
        self._probe_block = -1
        self._last_activity_at = now
        self._waiting_since = now

    def _reduce_range_size(self) -> None:
        """Request shorter ranges, which limits the chunk size, in case the broker silently drops large packets."""
        max_blocks = min(self._max_range_blocks, _count_blocks(CHUNK_BYTES))
        if self._max_chunk_blocks < max_blocks:
            self._max_range_blocks = max(self._max_chunk_blocks, max_blocks // 4)

    def _to_byte_range(self, start_block: int, end_block: int) -> tuple[int, int]:
        return start_block * BLOCK_BYTES, min(end_block * BLOCK_BYTES, self.ref.size_bytes)

    def _reserve_missing_ranges(self, start: int, free_block_count: int) -> tuple[tuple[int, int], ...]:
        byte_ranges: list[tuple[int, int]] = []
        while (
            free_block_count
            and len(byte_ranges) < MAX_BYTE_RANGE_COUNT
            and (start := self._received_blocks.find(0, start)) >= 0
        ):
            limit = min(start + free_block_count, start + self._max_range_blocks, len(self._received_blocks))
            next_received_block = self._received_blocks.find(1, start, limit)
            end = limit if next_received_block < 0 else next_received_block
            byte_ranges.append(self._to_byte_range(start, end))
            free_block_count -= end - start
            self._requested_end_block = start = end
        return tuple(byte_ranges)


class DownloadTracker:
    """Holds the downloads that are in progress, and routes chunks to them by digest."""

    def __init__(self) -> None:
        self._downloads: dict[str, BlobDownload] = {}

    def __len__(self) -> int:
        return len(self._downloads)

    def __contains__(self, digest: str) -> bool:
        return digest in self._downloads

    @property
    def stall_deadline(self) -> float:
        """The time at which `build_requests` must next be called, which is infinite if there are no downloads."""
        if not self._downloads:
            return math.inf
        return min(download.stall_deadline for download in self._downloads.values())

    def add_download(self, ref: BlobRef, now: float) -> None:
        self._downloads[ref.digest] = BlobDownload(ref, now, is_first_window_pushed=False)

    def set_downloads(self, refs: Iterable[BlobRef], now: float, pushed_refs: Container[BlobRef] = ()) -> None:
        """Download exactly `refs`, keeping the progress of any that have started.

        The peer sends the first window of each of `pushed_refs` without a request.
        """
        in_progress = {download.ref: download for download in self._downloads.values()}
        self._downloads = {
            ref.digest: in_progress.get(ref) or BlobDownload(ref, now, is_first_window_pushed=ref in pushed_refs)
            for ref in refs
        }

    def clear(self) -> None:
        self._downloads.clear()

    def receive_chunk(self, chunk: Chunk, now: float) -> Blob | None:
        """Return the payload that `chunk` completes, if any, and stop tracking it. May raise `ProtocolError`."""
        download = self._downloads.get(chunk.digest)
        blob = download.receive_chunk(chunk, now) if download else None
        if blob:
            del self._downloads[chunk.digest]
        return blob

    def build_requests(self, now: float) -> list[ChunkRequest]:
        return [request for download in self._downloads.values() if (request := download.build_next_request(now))]

    def handle_reconnect(self, now: float) -> None:
        for download in self._downloads.values():
            download.handle_reconnect(now)


def _count_blocks(size_bytes: int) -> int:
    return math.ceil(size_bytes / BLOCK_BYTES)
