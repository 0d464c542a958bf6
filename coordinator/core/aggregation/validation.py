"""Validates an update before it can affect the model. Each check raises `ProtocolError` with the reason."""

import math

import numpy as np

from fleet_protocol import codecs, tensors
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Job, UpdateMessage
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import BytesLike
from model_runtime.clipping import get_variance_mask
from model_runtime.spec import ModelSpec, Vector


class UpdateValidator:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._variance_mask = get_variance_mask(spec)

    def validate_metadata(self, device_name: str, update: UpdateMessage, job: Job, latest_version: int) -> None:
        """Check the fields of `update` against `job`, before any memory is allocated for the payload."""
        if update.base_version > latest_version:
            raise ProtocolError(f"base_version {update.base_version} lies in the future; expected {job.version}")
        if (update.base_version, update.base_digest) != (job.version, job.weights.digest):
            raise ProtocolError(f"base_version or base_digest differs from the job's; expected version {job.version}")
        if not 0 < update.step_count <= job.plan.steps:
            raise ProtocolError(f"step_count is {update.step_count}; expected 1 to {job.plan.steps}")
        max_bytes = codecs.compute_max_update_bytes(*self._get_payload_layout(job.plan))
        if update.payload.size_bytes > max_bytes:
            raise ProtocolError(f"the payload has {update.payload.size_bytes} bytes; expected at most {max_bytes}")

    def decode_payload(self, data: BytesLike, plan: TrainingPlan) -> tuple[Vector, Vector, dict[str, Vector]]:
        """Return the delta, the statistics and the returned vectors. The delta is zero for untrained tensors."""
        delta, trailer = codecs.decode_update(data, *self._get_payload_layout(plan), plan.upload)
        statistics = trailer[: trailer.size - _count_returned_values(plan)]
        returned = tensors.split_by_lengths(trailer[statistics.size :], plan.returns or {})
        for name, vector in (("delta", delta), ("statistics", statistics), *returned.items()):
            # One pass finds NaN, infinity, and values so large that a weighted sum of them could overflow.
            with np.errstate(all="ignore"):
                if not math.isfinite(codecs.compute_rms(vector)):
                    raise ProtocolError(f"a value in {name} is not finite, or is large enough to overflow")
        if statistics.size and (statistics[self._variance_mask] < 0).any():
            raise ProtocolError("the statistics contain a negative variance")
        untrained_count = self.spec.trainable_size - delta.size
        return np.pad(delta, (untrained_count, 0)) if untrained_count else delta, statistics, returned

    def _get_payload_layout(self, plan: TrainingPlan) -> tuple[tuple[int, ...], int]:
        """Return the sizes of the delta's tensors, and the number of values that follow them."""
        trailer_size = self._variance_mask.size + _count_returned_values(plan)
        return self.spec.trainable_tensor_sizes[plan.first_tensor :], trailer_size


class LocalModelUpdateValidator(UpdateValidator):
    """Validates the update of a local model, whose weights stay on the device and are not in the payload."""

    def _get_payload_layout(self, plan: TrainingPlan) -> tuple[tuple[int, ...], int]:
        return (), _count_returned_values(plan)


def _count_returned_values(plan: TrainingPlan) -> int:
    return sum((plan.returns or {}).values())
