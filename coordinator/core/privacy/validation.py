"""Validates a private update. Each mask seed is verified on arrival, since one invalid seed invalidates its buffer."""

from typing import cast

import numpy as np

from coordinator.core.aggregation.validation import UpdateValidator
from coordinator.state.privacy_budget import PrivacyState
from fleet_protocol import codecs, masking
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import Job, UpdateMessage
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import BytesLike
from model_runtime.clipping import is_finite
from model_runtime.spec import ModelSpec, Vector


class PrivateUpdateValidator(UpdateValidator):
    def __init__(self, spec: ModelSpec, privacy_state: PrivacyState) -> None:
        super().__init__(spec)
        self._privacy_state = privacy_state

    def validate_metadata(self, device_name: str, update: UpdateMessage, job: Job, latest_version: int) -> None:
        super().validate_metadata(device_name, update, job, latest_version)
        seed = update.encapsulated_seed
        protection = job.plan.protection
        if protection is None or (seed is None) != (protection.keyholder_public_key is None):
            raise ProtocolError("the masking of the update differs from what its job specifies")
        if seed is None:
            return
        expected = (device_name, job.id, job.version, self.spec.size)
        if (seed.device_name, seed.job_id, seed.version, seed.element_count) != expected:
            raise ProtocolError(f"encapsulated_seed is not bound to job {job.id.number} of {device_name}")
        if policy := self._privacy_state.unmask_policy:
            masking.verify_encapsulated_seed(seed, policy)

    def decode_payload(self, data: BytesLike, plan: TrainingPlan) -> tuple[Vector, Vector, dict[str, Vector]]:
        """Return the whole vector in place of the delta. A masked vector has an integer dtype."""
        empty = np.zeros(0, np.float32)
        if plan.protection and plan.protection.keyholder_public_key:
            return cast(Vector, masking.decode_masked_vector(data, self.spec.size)), empty, {}
        vector = np.concatenate(codecs.decode_update(data, *self._get_payload_layout(plan), None))
        if not is_finite(vector):
            raise ProtocolError("a value in the update is not finite, or is large enough to overflow")
        return vector, empty, {}

    def _get_payload_layout(self, plan: TrainingPlan) -> tuple[tuple[int, ...], int]:
        return self.spec.trainable_tensor_sizes, self.spec.size - self.spec.trainable_size
