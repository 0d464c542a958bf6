"""The coordinator's client for the key holder, a separate process that holds the key to the devices' mask seeds.

The key holder returns only the sum of the masks of a buffer. The client repeats its request periodically, which
tolerates lost messages.
"""

import logging
import math

from pydantic import ValidationError

from coordinator.core.events import SendToDevice
from fleet_protocol import masking
from fleet_protocol.errors import ProtocolError
from fleet_protocol.events import LogMessage
from fleet_protocol.frames import Frame
from fleet_protocol.masking import UnmaskPolicy, UnmaskRequest
from fleet_protocol.messages import ChunkRequest, Envelope, KeyholderRequest, KeyholderResponse
from fleet_protocol.secure_random import Uint32Array
from fleet_protocol.topics import KEYHOLDER_NAME
from fleet_protocol.transfer import Blob, Chunk, DownloadTracker
from fleet_protocol.wire_types import BlobRef

_REQUEST_INTERVAL_S = 2.0
_RESPONSE_TIMEOUT_S = 8.0
_FRAMING_BYTES = 1024


class KeyholderClient:
    def __init__(self, vector_size: int, now: float) -> None:
        self.unmask_policy: UnmaskPolicy | None = None
        self.response: Uint32Array | str | None = None
        """The response to the current request: the weighted sum of its masks, or the reason for its rejection."""
        self._vector_size = vector_size
        self._last_seen_at = now
        self._next_request_at = now
        self._policy_ref: BlobRef | None = None
        self._request: Blob | None = None
        self._policy_download = DownloadTracker()
        self._mask_download = DownloadTracker()
        self._actions: list[SendToDevice | LogMessage] = []

    @property
    def wake_at(self) -> float:
        return min(self._next_request_at, self._policy_download.stall_deadline, self._mask_download.stall_deadline)

    def is_unresponsive(self, now: float) -> bool:
        return now - self._last_seen_at > _RESPONSE_TIMEOUT_S

    def set_request(self, request: UnmaskRequest | None) -> None:
        self._request = Blob.from_bytes(request.model_dump_json().encode()) if request else None
        self.response = None
        self._mask_download.clear()
        if request:
            self._next_request_at = -math.inf

    def handle_frame(self, frame: Frame, now: float) -> None:
        try:
            if isinstance(frame, Chunk):
                self._handle_chunk(frame, now)
                return
            self._last_seen_at = now
            for message in frame.messages:
                if isinstance(message, KeyholderResponse):
                    self._handle_response(message, now)
                elif isinstance(message, ChunkRequest) and self._request and message.digest == self._request.ref.digest:
                    self._actions += [
                        SendToDevice(KEYHOLDER_NAME, chunk) for chunk in self._request.get_chunks(message.byte_ranges)
                    ]
        except (ProtocolError, ValidationError) as error:
            self._actions.append(LogMessage(f"invalid message from the key holder: {error!s:.200}", logging.WARNING))

    def drain_actions(self, now: float) -> list[SendToDevice | LogMessage]:
        messages: list[KeyholderRequest | ChunkRequest] = [
            *self._policy_download.build_requests(now),
            *self._mask_download.build_requests(now),
        ]
        if now >= self._next_request_at:
            self._next_request_at = now + _REQUEST_INTERVAL_S
            messages.append(KeyholderRequest(unmask_request_ref=self._request.ref if self._request else None))
        actions = self._actions
        self._actions = []
        if messages:
            actions.append(SendToDevice(KEYHOLDER_NAME, Envelope(messages=tuple(messages))))
        return actions

    def _handle_response(self, response: KeyholderResponse, now: float) -> None:
        if response.policy_ref != self._policy_ref:
            self._start_download(self._policy_download, "policy", response.policy_ref, masking.MAX_DOCUMENT_BYTES, now)
        else:
            # A delayed response may have referred to an older policy, which the key holder will never send.
            self._policy_download.clear()
        if self._request and response.request_digest == self._request.ref.digest and self.response is None:
            if response.mask_sum_ref:
                self._start_download(
                    self._mask_download, "mask sum", response.mask_sum_ref, 4 * self._vector_size + _FRAMING_BYTES, now
                )
            else:
                self.response = response.rejection_reason

    def _start_download(
        self, tracker: DownloadTracker, description: str, ref: BlobRef, max_bytes: int, now: float
    ) -> None:
        if ref.size_bytes > max_bytes:
            raise ProtocolError(f"the {description} has {ref.size_bytes} bytes; expected at most {max_bytes}")
        tracker.set_downloads([ref], now)

    def _handle_chunk(self, chunk: Chunk, now: float) -> None:
        if blob := self._policy_download.receive_chunk(chunk, now):
            self.unmask_policy = UnmaskPolicy.model_validate_json(bytes(blob.data))
            self._policy_ref = blob.ref
        if blob := self._mask_download.receive_chunk(chunk, now):
            self.response = masking.decode_masked_vector(blob.data, self._vector_size)
