"""Encodes and decodes the job checkpoints with which an agent resumes after a restart."""

import io

import numpy as np
from pydantic import Field, ValidationError

from edge_agent.core.events import (
    JobCheckpoint,
    PendingUpdate,
    TrainingCompleted,
    TrainingProgress,
    TrainingRequest,
)
from fleet_protocol import tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import EncapsulatedSeed, Job
from fleet_protocol.transfer import Blob
from fleet_protocol.wire_types import WireModel

_ARRAY_LAYOUT = {"record": ("U8", None), "payload": ("U8", None), "weights": ("F32", None)}


class _JobCheckpointHeader(WireModel):
    job: Job
    is_finished: bool = Field(alias="finished")
    step_count: int = Field(alias="steps")
    elapsed_s: float = Field(alias="seconds")
    loss: float
    loss_magnitude: float | None = Field(default=None, alias="loss_spread")
    """The `loss_rms` of a pending update, or the `loss_norm` of a job in progress."""
    early_stop_reason: str | None = Field(default=None, alias="cut_short")
    era: int | None = None
    encapsulated_seed: EncapsulatedSeed | None = Field(default=None, alias="seal")


def encode_job_checkpoint(checkpoint: JobCheckpoint) -> bytes:
    """Encode `checkpoint`. The payload array holds a pending update, or else the job's base weights and attachments."""
    if isinstance(checkpoint, PendingUpdate):
        result = checkpoint.result
        payload = result.payload.data
        weights = np.zeros(0, np.float32)
        header = _JobCheckpointHeader(
            job=checkpoint.job,
            is_finished=True,
            step_count=result.step_count,
            elapsed_s=result.duration_s,
            loss=result.loss,
            loss_magnitude=result.loss_rms,
            early_stop_reason=result.early_stop_reason,
            era=result.era,
            encapsulated_seed=result.encapsulated_seed,
        )
    else:
        assert checkpoint.progress is not None
        progress = checkpoint.progress
        weights = progress.weights
        payload = b"".join(
            [checkpoint.weights, *(checkpoint.attachments[name] for name in checkpoint.job.plan.attached or ())]
        )
        header = _JobCheckpointHeader(
            job=checkpoint.job,
            is_finished=False,
            step_count=progress.step_count,
            elapsed_s=progress.elapsed_s,
            loss=progress.total_loss,
            loss_magnitude=progress.loss_norm,
        )
    header_array = np.frombuffer(header.model_dump_json().encode(), np.uint8)
    return tensors.encode_with_checksum(
        {"record": header_array, "payload": np.frombuffer(payload, np.uint8), "weights": weights}
    )


def decode_job_checkpoint(content: bytes) -> JobCheckpoint | None:
    """Return the checkpoint in `content`, or None if it is corrupt."""
    try:
        arrays = tensors.decode_with_checksum(content, _ARRAY_LAYOUT)
        header = _JobCheckpointHeader.model_validate_json(arrays["record"].tobytes())
    except (ProtocolError, ValidationError):
        return None
    job = header.job
    payload = arrays["payload"].tobytes()
    if header.is_finished:
        result = TrainingCompleted(
            job.id,
            header.step_count,
            header.elapsed_s,
            header.loss,
            Blob.from_bytes(payload),
            header.early_stop_reason,
            loss_rms=header.loss_magnitude,
            era=header.era,
            encapsulated_seed=header.encapsulated_seed,
        )
        return PendingUpdate(job, result)
    stream = io.BytesIO(payload)
    base_weights = stream.read(job.weights.size_bytes)
    attachments = {name: stream.read(ref.size_bytes) for name, ref in (job.plan.attached or {}).items()}
    progress = TrainingProgress(
        header.step_count, header.elapsed_s, header.loss, arrays["weights"], header.loss_magnitude or 0.0
    )
    return TrainingRequest(job, base_weights, progress=progress, attachments=attachments)
