"""Stores the vectors that a procedure retains on the device between jobs, such as a local model."""

from collections.abc import Callable, Mapping

import numpy as np
from pydantic import Field, ValidationError

from fleet_protocol import tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Job
from fleet_protocol.wire_types import WireModel
from model_runtime.spec import Vector

LOCAL_MODEL_KEY = "own-model"
"""The key of the local model, which the device trains across jobs and whose weights it never uploads."""
_ARRAY_LAYOUT = {"record": ("U8", None), "values": ("F32", None)}

ClientStateWriter = Callable[[int, Callable[[], bytes], bool], bool]
"""Takes a size in bytes, an encoder and whether to ignore the write budget. Returns whether it wrote the state."""


class _ClientStateHeader(WireModel):
    run_id: str = Field(default="", alias="run")
    rollback_epoch: int = Field(default=0, alias="lineage")
    lengths: dict[str, int] = Field(default_factory=dict)


class ClientState:
    """Saves vectors as often as the write budget allows, and at shutdown. A crash may lose the latest changes."""

    def __init__(self, saved_state: bytes = b"", write_state: ClientStateWriter = lambda *_: True) -> None:
        self._write_state = write_state
        self._is_dirty = False
        try:
            arrays = tensors.decode_with_checksum(saved_state, _ARRAY_LAYOUT)
            self._header = _ClientStateHeader.model_validate_json(arrays["record"].tobytes())
            self._vectors = tensors.split_by_lengths(arrays["values"], self._header.lengths)
        except (ProtocolError, ValidationError):
            self._header = _ClientStateHeader()
            self._vectors = {}

    def get_run_vectors(self, run_id: str) -> dict[str, Vector]:
        return dict(self._vectors) if run_id == self._header.run_id else {}

    def get_job_vectors(self, job: Job) -> dict[str, Vector]:
        return self.get_run_vectors(job.id.run_id) if job.rollback_epoch == self._header.rollback_epoch else {}

    def save_vectors(self, job: Job, vectors: Mapping[str, Vector]) -> None:
        previous_vectors = self.get_job_vectors(job)
        if previous_vectors.keys() == vectors.keys() and all(
            vectors[name] is vector for name, vector in previous_vectors.items()
        ):
            return
        self._vectors = dict(vectors)
        lengths = {name: vector.size for name, vector in vectors.items()}
        self._header = _ClientStateHeader(run_id=job.id.run_id, rollback_epoch=job.rollback_epoch, lengths=lengths)
        self._save_state(is_required=not previous_vectors)

    def flush(self) -> None:
        if self._is_dirty:
            self._save_state(is_required=True)

    def _save_state(self, *, is_required: bool) -> None:
        size_bytes = 4 * sum(self._header.lengths.values())
        self._is_dirty = not self._write_state(size_bytes, self._encode_state, is_required)

    def _encode_state(self) -> bytes:
        header = np.frombuffer(self._header.model_dump_json().encode(), np.uint8)
        return tensors.encode_with_checksum({"record": header, "values": tensors.concatenate(self._vectors.values())})
