"""The key holder's state machine. It only replies to requests, and its only side effects are on `KeyholderStore`."""

import hashlib
import logging

import numpy as np
from pydantic import ValidationError

from covey.keyholder.store import KeyholderStore
from fleet_protocol import masking, secure_random
from fleet_protocol.errors import ProtocolError
from fleet_protocol.events import LogMessage
from fleet_protocol.frames import Frame
from fleet_protocol.masking import MAX_WEIGHT, MIN_WEIGHT, UnmaskRequest
from fleet_protocol.messages import ChunkRequest, Envelope, KeyholderRequest, KeyholderResponse
from fleet_protocol.secure_random import Uint32Array
from fleet_protocol.transfer import Blob, Chunk, DownloadTracker
from fleet_protocol.wire_types import BlobRef


def compute_mask_sum(request: UnmaskRequest, store: KeyholderStore) -> Uint32Array:
    """Return the weighted sum of the masks in `request`, or raise `ProtocolError` if it could expose a device's update.

    An identical request may be repeated.
    """
    policy = store.load_policy()
    seeds = [seed for seed, _ in request.weighted_seeds]
    if len({seed.device_name for seed in seeds}) < len(seeds):
        raise ProtocolError("the request names a device twice")
    if len(seeds) < policy.minimum:
        raise ProtocolError(f"the request has {len(seeds)} devices, and the key holder's minimum is {policy.minimum}")
    if not all(MIN_WEIGHT <= weight <= MAX_WEIGHT for _, weight in request.weighted_seeds):
        raise ProtocolError(f"the request's weights are not all from {MIN_WEIGHT} to {MAX_WEIGHT}")
    if len({(seed.job_id.run_id, seed.element_count) for seed in seeds}) > 1:
        raise ProtocolError("the request's seeds are of different runs or models")
    for seed in seeds:
        masking.verify_encapsulated_seed(seed, policy)
    seed_records = [(hashlib.sha256(masking.build_signed_payload(seed)).digest(), seed.epoch) for seed in seeds]
    store.record_used_seeds(seed_records, hashlib.sha256(request.model_dump_json().encode()).digest())
    mask_sum = np.zeros(seeds[0].element_count, np.uint32)
    for seed, weight in request.weighted_seeds:
        secure_random.add_mask(mask_sum, masking.decapsulate_seed(seed, store.decapsulation_key), weight)
    return mask_sum


class KeyholderCore:
    def __init__(self, store: KeyholderStore) -> None:
        self._store = store
        self._downloads = DownloadTracker()
        self._policy_blob: Blob | None = None
        self._last_result: tuple[str, Blob | str] | None = None
        """The last request's digest, with its mask sum or its rejection reason."""

    def handle_frame(self, frame: Frame, now: float) -> list[Frame | LogMessage]:
        if isinstance(frame, Chunk):
            return self._handle_chunk(frame, now)
        actions: list[Frame | LogMessage] = []
        for message in frame.messages:
            if isinstance(message, KeyholderRequest):
                actions += self._handle_request(message.unmask_request_ref, now)
            elif isinstance(message, ChunkRequest):
                for blob in (self._policy_blob, self._last_result and self._last_result[1]):
                    if isinstance(blob, Blob) and blob.ref.digest == message.digest:
                        actions += blob.get_chunks(message.byte_ranges)
        return actions

    def _handle_request(self, request_ref: BlobRef | None, now: float) -> list[Envelope]:
        if request_ref is None or (self._last_result and self._last_result[0] == request_ref.digest):
            self._downloads.clear()
        elif request_ref.size_bytes > masking.MAX_DOCUMENT_BYTES:
            self._last_result = request_ref.digest, "the request is oversized"
        else:
            self._downloads.set_downloads([request_ref], now)
        return [self._build_response(), *self._build_chunk_requests(now)]

    def _handle_chunk(self, chunk: Chunk, now: float) -> list[Frame | LogMessage]:
        if chunk.digest not in self._downloads:
            return []
        try:
            request_blob = self._downloads.receive_chunk(chunk, now)
        except ProtocolError as error:
            return [LogMessage(str(error), logging.WARNING)]
        if request_blob is None:
            return [*self._build_chunk_requests(now)]
        result: Blob | str
        try:
            unmask_request = UnmaskRequest.model_validate_json(bytes(request_blob.data))
            result = masking.encode_masked_vector(compute_mask_sum(unmask_request, self._store))
        except (ProtocolError, ValidationError) as error:
            result = str(error) if isinstance(error, ProtocolError) else "the request is malformed"
        self._last_result = chunk.digest, result
        log_messages = [LogMessage(f"rejected a request: {result}", logging.WARNING)] if isinstance(result, str) else []
        return [self._build_response(), *log_messages]

    def _build_chunk_requests(self, now: float) -> list[Envelope]:
        return [Envelope(messages=(request,)) for request in self._downloads.build_requests(now)]

    def _build_response(self) -> Envelope:
        self._policy_blob = Blob.from_bytes(self._store.load_policy().model_dump_json().encode())
        request_digest, result = self._last_result or (None, None)
        response = KeyholderResponse(
            policy_ref=self._policy_blob.ref,
            request_digest=request_digest,
            mask_sum_ref=result.ref if isinstance(result, Blob) else None,
            rejection_reason=None if isinstance(result, Blob) else result,
        )
        return Envelope(messages=(response,))
