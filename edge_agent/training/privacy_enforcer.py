"""Applies clipping, noise and masking to updates, and declines jobs that violate the device's privacy requirements."""

import logging
from pathlib import Path

import numpy as np

from edge_agent.training.privacy_requirements import MASKING, NOISE, PrivacyRequirements
from fleet_protocol import codecs, masking, secure_random
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.ledger_file import PrivacyLedgerFile
from fleet_protocol.messages import (
    EncapsulatedSeed,
    Envelope,
    EvaluationResult,
    Job,
    Message,
    StatusMessage,
    UpdateMessage,
)
from fleet_protocol.privacy_accounting import compute_epsilon
from fleet_protocol.reasons import Reason, decode_reason
from fleet_protocol.redundant_file import RedundantFile
from fleet_protocol.transfer import Blob
from model_runtime.clipping import compute_clipped_delta, is_finite
from model_runtime.spec import ModelSpec, Vector

logger = logging.getLogger("covey.agent")

_MIN_REPORTED_SAMPLE_COUNT = 256
_SPENT_KEY = "spent"
"""The ledger key of the sum of 1 / noise_multiplier**2 over all updates. The only other entry is for the latest job."""


class PrivacyEnforcer:
    def __init__(
        self,
        device_name: str = "",
        device_key: str | None = None,
        requirements: PrivacyRequirements | None = None,
        state_directory: Path | None = None,
    ) -> None:
        """`device_key` was generated on the device. Without `state_directory`, the state is held in memory."""
        self._device_name = device_name
        self._device_key = device_key
        self._requirements = requirements or PrivacyRequirements()
        self._ledger = PrivacyLedgerFile(state_directory / "ledger.v1") if state_directory else None
        # There are two copies, because a device that lost the pinned key holder key would trust the next key that a job
        # names.
        self._pin_file = (
            RedundantFile(state_directory / "keyholder.v1", "keyholder-copy.v1") if state_directory else None
        )
        self._pinned_key = self._requirements.keyholder_key
        self._ledger_entries: dict[str, float] = {}

    def can_resume(self, job: Job) -> bool:
        """Return whether a saved `job` meets the requirements, which may have changed since it was saved."""
        protection = job.plan.protection
        required_key = self._requirements.keyholder_key
        if self._describe_unmet_requirement(job) or (
            required_key and protection and protection.keyholder_public_key not in (None, required_key)
        ):
            return False
        try:
            return not self._is_over_budget(0.0)
        except CoveyError:
            return False

    def _describe_unmet_requirement(self, job: Job) -> str | None:
        protection = job.plan.protection
        required = self._requirements.required_protections
        if MASKING in required and not (protection and protection.keyholder_public_key):
            return "it requires masking, and this run has none; set [privacy] masking = true"
        if NOISE in required and not (protection and protection.noise_multiplier):
            return "it requires local noise, and this run has none; set [privacy] epsilon, delta and local = true"
        return None

    def get_rejection_reason(self, job: Job) -> str | None:
        reason = self._describe_unmet_requirement(job)
        protection = job.plan.protection
        if reason or protection is None:
            return reason
        try:
            if protection.keyholder_public_key and (
                reason := self._check_keyholder_key(protection.keyholder_public_key)
            ):
                return reason
            return self._check_budget(job, protection.noise_multiplier) if protection.noise_multiplier else None
        except CoveyError:
            return "its privacy ledger is corrupt, so its spent budget is unknown"
        except OSError as error:
            return f"it cannot save the key holder's key: {error.strerror}"

    def protect_update(
        self, job: Job, spec: ModelSpec, base_weights: Vector, trained_weights: Vector
    ) -> tuple[Blob, EncapsulatedSeed | None]:
        """Return the payload and mask seed for a `job` that `get_rejection_reason` accepted.

        Raise `CoveyError` if nothing can be sent.
        """
        protection = job.plan.protection
        assert protection is not None
        with np.errstate(all="ignore"):
            update = compute_clipped_delta(spec, base_weights, trained_weights, protection)
        if not is_finite(update):
            update = np.zeros_like(update)
        if protection.noise_multiplier:
            self._record_spending(job, protection.noise_multiplier)
            update = secure_random.add_gaussian_noise(
                update, secure_random.generate_seed(), protection.noise_multiplier * protection.clip_norm
            )
        if not protection.keyholder_public_key:
            return codecs.encode_update(update[: spec.trainable_size], update[spec.trainable_size :], (), None)[0], None
        assert self._device_key is not None
        try:
            encapsulated_seed, seed = masking.encapsulate_seed(self._device_name, self._device_key, job, update.size)
        except ProtocolError as error:
            raise CoveyError(str(error)) from None
        return masking.encode_masked_update(update, protection.max_magnitude, seed), encapsulated_seed

    def redact_envelope(self, envelope: Envelope) -> Envelope:
        if not self._requirements.required_protections:
            return envelope
        return envelope.model_copy(update={"messages": tuple(map(_redact_message, envelope.messages))})

    def _check_keyholder_key(self, keyholder_key: str) -> str | None:
        if self._device_key is None:
            return "it could not save its device key"
        if not self._pinned_key:
            self._pinned_key = self._pin_keyholder_key(keyholder_key)
        if keyholder_key != self._pinned_key:
            return (
                "the key holder's key is not the one that it has pinned; if the change is intended, or its storage is "
                "corrupt, give it --keyholder"
            )
        return None

    def _pin_keyholder_key(self, keyholder_key: str) -> str | None:
        """Write `keyholder_key` to both copies and return it, unless only different keys are pinned."""
        if self._pin_file is None:
            return keyholder_key
        pinned_keys = self._pin_file.read_valid_copies(lambda content: content.decode("ascii", "replace"))
        matching_paths = [path for path, key in pinned_keys.items() if key == keyholder_key]
        if pinned_keys and not matching_paths:
            return None
        self._pin_file.write(keyholder_key.encode(), matching_paths)
        if not pinned_keys:
            logger.warning("it had no key holder pinned, and from now on trusts %s", keyholder_key)
        return keyholder_key

    def _check_budget(self, job: Job, noise_multiplier: float) -> str | None:
        is_over_budget = self._is_over_budget(noise_multiplier**-2)
        if job.id.number <= self._ledger_entries.get(self._get_ledger_key(job), 0):
            return "it noised this job's update before a restart, and never noises one twice"
        if is_over_budget:
            epsilon = self._requirements.epsilon
            delta = self._requirements.delta
            return f"this job would exceed its own budget of epsilon {epsilon:g} at delta {delta:g}"
        return None

    def _get_ledger_key(self, job: Job) -> str:
        """Return the ledger key of `job`. It includes the device name, since job numbers restart after a rename."""
        return f"{job.id.run_id}/{self._device_name}"

    def _is_over_budget(self, additional_cost: float) -> bool:
        if self._ledger:
            self._ledger_entries = self._ledger.read() or {}
        epsilon = self._requirements.epsilon
        delta = self._requirements.delta
        # The margin is for the rounding of a sum that equals the budget exactly.
        total_cost = (self._ledger_entries.get(_SPENT_KEY, 0.0) + additional_cost) * (1 - 1e-12)
        return bool(epsilon and delta and compute_epsilon(1.0, total_cost, delta) > epsilon)

    def _record_spending(self, job: Job, noise_multiplier: float) -> None:
        self._ledger_entries = {
            _SPENT_KEY: self._ledger_entries.get(_SPENT_KEY, 0.0) + noise_multiplier**-2,
            self._get_ledger_key(job): job.id.number,
        }
        try:
            if self._ledger:
                self._ledger.write(self._ledger_entries)
        except OSError as error:
            raise CoveyError(f"it cannot write its privacy ledger: {error.strerror}") from None


def _redact_message(message: Message) -> Message:
    """Remove scores and round counts, because neither masking nor noise protects them.

    They could leak data, because the coordinator chooses the model and what is counted.
    """
    if isinstance(message, EvaluationResult):
        return message.model_copy(update={"score": None})
    if not isinstance(message, StatusMessage | UpdateMessage):
        return message
    rounded_count = message.sample_count and max(
        _MIN_REPORTED_SAMPLE_COUNT, 2 ** (message.sample_count - 1).bit_length()
    )
    reason = message.unavailable_reason
    if not message.sample_count and reason and decode_reason(reason) is not Reason.AWAITING_SCALING:
        reason = "its data cannot be used; its log says why"
    changes = {"sample_count": rounded_count, "dataset_stats": None, "fits_scaling": None, "unavailable_reason": reason}
    return message.model_copy(update=changes)
