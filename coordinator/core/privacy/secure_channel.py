"""The aggregation channel of a private run. It decides who may train, when a buffer closes and when the budget ends.

A device has at most one unreleased update. The devices of a buffer are therefore distinct, and the fleet's size bounds
the updates that wait for an unreachable key holder.
"""

import logging
import math

from coordinator.config.settings import Settings
from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.core.aggregation.validation import UpdateValidator
from coordinator.core.events import CoordinatorAction, SaveCheckpoint
from coordinator.core.privacy.keyholder_client import KeyholderClient
from coordinator.core.privacy.secure_buffers import SecureBuffer, SecureBufferStore
from coordinator.core.privacy.validation import PrivateUpdateValidator
from coordinator.methods.recipe import ClientUpdate, Recipe
from coordinator.state.fleet import Device
from coordinator.state.privacy_budget import PrivacyBudget, PrivacyState
from fleet_protocol.events import LogMessage
from fleet_protocol.frames import Frame
from fleet_protocol.masking import MAX_BUFFER_SIZE, MIN_BUFFER_SIZE
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.reasons import Reason, decode_reason
from model_runtime.spec import Vector

_MAX_DEFAULT_BUFFER_SIZE = 50
_DEFAULT_BUFFER_FRACTION = 0.5
"""The fraction of the eligible devices that fills a buffer, so that few updates are more than two versions stale."""
_NOISY_BUFFER_FRACTION = 0.8
"""That fraction under a privacy budget. Every release adds the same noise, so it should include most devices."""
_STALL_TIMEOUT_S = 5.0
_MAX_FAILURE_COUNT = 3


class SecureChannel:
    def __init__(self, settings: Settings, recipe: Recipe, aggregator: Aggregator, now: float) -> None:
        privacy = settings.privacy
        self._recipe = recipe
        self._aggregator = aggregator
        run = self._run = aggregator.run
        state = self._state = run.run_state.privacy = run.run_state.privacy or PrivacyState()
        state.is_masked = privacy.masking
        state.uses_local_noise = privacy.local
        state.wait_reason = None
        state.epsilon_budget = privacy.epsilon
        state.delta = privacy.delta if privacy.epsilon else None
        self._budget = PrivacyBudget(state, privacy.noise_multiplier, privacy.releases)
        self._protection = privacy.create_privacy_parameters()
        central_noise_multiplier = 0.0 if privacy.local else privacy.noise_multiplier
        self._store = SecureBufferStore(aggregator, self._protection, central_noise_multiplier)
        self._fixed_buffer_size = recipe.buffering.size if recipe.buffering else None
        self._departure_timeout_s = settings.membership.departs_after_seconds
        self._keyholder = KeyholderClient(run.spec.size, now) if privacy.masking else None
        self._requested_buffer: SecureBuffer | None = None
        """The buffer whose mask sum has been requested from the key holder."""
        self._unreleased_names: set[str] = set()
        self._stalled_since = math.inf
        self.validator: UpdateValidator = PrivateUpdateValidator(run.spec, state)
        self.wake_at = math.inf
        self.is_budget_exhausted = False
        self.has_unsaved_changes = False

    def protect_plan(self, plan: TrainingPlan, device: Device) -> TrainingPlan:
        # With local noise, the budget is charged when the job is leased, because the coordinator also sees an update
        # that it rejects.
        if self._state.uses_local_noise:
            self._budget.charge_device(device.name)
        protection = self._protection
        if policy := self._state.unmask_policy:
            protection = protection.model_copy(update={"keyholder_public_key": policy.key, "epoch": policy.epoch})
        return plan.model_copy(update={"protection": protection})

    def add_update(self, update: ClientUpdate, statistics: Vector) -> str | None:
        if any(update.device in buffer["entries"] for buffer in self._store.buffers):
            return "its last update has not been released yet"
        self._aggregator.record_timing(update)
        self._store.add_update(update, self._recipe.weigh(update, self._run))
        self._aggregator.advance_rounds()
        return None

    def handle_keyholder_frame(self, frame: Frame, now: float) -> None:
        if self._keyholder:
            self._keyholder.handle_frame(frame, now)

    def poll(self, now: float, *, is_stopping: bool, is_timeout_check_due: bool) -> list[CoordinatorAction]:
        """Release and close buffers as they become due. A buffer is never released in the event that closes it."""
        keyholder = self._keyholder
        if keyholder and keyholder.unmask_policy and keyholder.unmask_policy is not self._state.unmask_policy:
            self._state.unmask_policy = keyholder.unmask_policy
            self.has_unsaved_changes = True
        actions = [] if is_stopping else self._release_oldest_buffer()
        self._update_ineligible_names()
        if not is_stopping and self._close_buffer_if_full():
            actions.append(SaveCheckpoint())
        closed_buffer = self._store.oldest_closed_buffer
        is_release_due = closed_buffer and closed_buffer is not self._requested_buffer and not is_stopping
        self.wake_at = now if is_release_due else math.inf
        if keyholder:
            actions += keyholder.drain_actions(now)
            self.wake_at = min(self.wake_at, keyholder.wake_at)
        if is_timeout_check_due and not (is_stopping or self._run.buffer):
            self._update_device_errors()
            actions += self._check_stall(now)
        return actions

    def _release_oldest_buffer(self) -> list[CoordinatorAction]:
        buffer = self._store.oldest_closed_buffer
        keyholder = self._keyholder
        if keyholder and buffer is not self._requested_buffer:
            self._requested_buffer = buffer
            keyholder.set_request(self._store.build_unmask_request(buffer) if buffer else None)
        response = keyholder.response if keyholder else None
        if buffer is None or (keyholder and response is None):
            return []
        self.has_unsaved_changes = True
        if isinstance(response, str):
            self._store.discard_buffer(buffer)
            cause = f"the key holder refused it: {response}"
        elif self._store.release_buffer(buffer, response):
            return []
        else:
            cause = "the norm of its sum exceeds the limit, so a device did not clip or mask its update correctly"
        return [LogMessage(f"the buffer of {', '.join(buffer['entries']):.200} is dropped: {cause}", logging.WARNING)]

    def _update_ineligible_names(self) -> None:
        self._unreleased_names = {name for buffer in self._store.buffers for name in buffer["entries"]}
        self._run.ineligible_names = self._unreleased_names | self._budget.exhausted_names
        if self._keyholder:
            policy = self._state.unmask_policy
            self._run.ineligible_names |= self._run.fleet.idle.keys() - (policy.approved.keys() if policy else set())

    def _close_buffer_if_full(self) -> bool:
        buffer = self._store.open_buffer
        if buffer is None or len(buffer["entries"]) < self._min_buffer_size:
            return False
        if len(buffer["entries"]) < self._compute_target_buffer_size():
            return False
        member_count = len(self._run.fleet.member_sample_counts)
        min_divisor = min(MAX_BUFFER_SIZE, member_count // 2) if self._is_sized_for_noise else 0
        self._store.close_buffer(buffer, min_divisor)
        if not self._state.uses_local_noise:
            for name in buffer["entries"]:
                self._budget.charge_device(name)
        self.has_unsaved_changes = True
        return True

    @property
    def _min_buffer_size(self) -> int:
        policy = self._state.unmask_policy
        return max(self._fixed_buffer_size or MIN_BUFFER_SIZE, policy.minimum if policy else MIN_BUFFER_SIZE)

    @property
    def _is_sized_for_noise(self) -> bool:
        return bool(self._state.epsilon_budget and not self._fixed_buffer_size)

    def _count_eligible_devices(self) -> int:
        fleet = self._run.fleet
        return len(self._unreleased_names) + len(fleet.training) + len(fleet.idle.keys() - self._run.ineligible_names)

    def _compute_target_buffer_size(self) -> int:
        """Return the number of updates at which a buffer closes.

        The default scales with the number of eligible devices, which is public, so that an offline device cannot
        prevent the buffer from filling.
        """
        if self._fixed_buffer_size:
            return self._fixed_buffer_size
        if self._is_sized_for_noise:
            return min(MAX_BUFFER_SIZE, math.floor(_NOISY_BUFFER_FRACTION * self._count_eligible_devices()))
        return min(_MAX_DEFAULT_BUFFER_SIZE, math.ceil(_DEFAULT_BUFFER_FRACTION * self._count_eligible_devices()))

    def _update_device_errors(self) -> None:
        """Record why each idle device that is unapproved or out of budget gets no job."""
        fleet = self._run.fleet
        policy = self._state.unmask_policy
        for device in list(fleet.idle.values()):
            reason = Reason.BUDGET_EXHAUSTED if device.name in self._budget.exhausted_names else None
            if policy and device.name not in policy.approved:
                reason = Reason.UNAPPROVED
            previous_reason = decode_reason(device.last_error)
            was_ineligible = previous_reason in (Reason.UNAPPROVED, Reason.BUDGET_EXHAUSTED)
            if reason is not previous_reason and (reason or was_ineligible):
                device.last_error = reason.value if reason else None
                fleet.file(device)

    def _check_stall(self, now: float) -> list[LogMessage]:
        """Update `is_budget_exhausted` and the run's `wait_reason`, and log a change of the latter."""
        is_spent = self._is_budget_spent()
        reason = None if is_spent else self._find_stall_reason(now)
        self._stalled_since = min(self._stalled_since, now) if reason or is_spent else math.inf
        has_timed_out = now >= self._stalled_since + _STALL_TIMEOUT_S
        # At the start of a run, the devices with remaining budget may not have joined yet.
        self.is_budget_exhausted = is_spent and (has_timed_out or self._run.version > 0)
        if not has_timed_out:
            reason = None
        if reason == self._state.wait_reason:
            return []
        self._state.wait_reason = reason
        self.has_unsaved_changes = True
        return [LogMessage(f"training waits: {reason}", logging.WARNING) if reason else LogMessage("training resumes")]

    def _is_budget_spent(self) -> bool:
        fleet = self._run.fleet
        exhausted_names = self._budget.exhausted_names
        if not exhausted_names & fleet.member_sample_counts.keys() or self._store.oldest_closed_buffer:
            return False
        active_names = {name for name in fleet.member_sample_counts if self._may_contribute(fleet.devices[name])}
        remaining_names = (active_names - exhausted_names) | self._unreleased_names | fleet.training.keys()
        required_count = max(self._min_buffer_size, len(active_names) / 2 if self._is_sized_for_noise else 0)
        return len(remaining_names) < required_count

    def _may_contribute(self, device: Device) -> bool:
        if device.offline_since and self._run.seconds - device.offline_since[0] > self._departure_timeout_s:
            return False
        return device.consecutive_failure_count < _MAX_FAILURE_COUNT and not _is_unapproved(device)

    def _find_stall_reason(self, now: float) -> str | None:
        if self._keyholder and self._keyholder.is_unresponsive(now):
            return "the key holder does not answer; start `covey keyholder run`. No update is lost meanwhile"
        if self._keyholder and self._state.unmask_policy is None:
            return None
        fleet = self._run.fleet
        selectable_devices = [fleet.idle[name] for name in fleet.idle.keys() - self._run.ineligible_names]
        # If failing devices were counted, the stall would appear to end with each of their retries.
        failing_count = sum(
            device.consecutive_failure_count >= _MAX_FAILURE_COUNT
            for device in (*fleet.training.values(), *selectable_devices)
        )
        eligible_count = self._count_eligible_devices() - failing_count
        if eligible_count >= self._min_buffer_size:
            return None
        reason = f"a release needs {self._min_buffer_size} devices; {eligible_count} can take part"
        if unapproved_count := sum(_is_unapproved(device) for device in fleet.online.values()):
            reason += f", and {unapproved_count} await `covey keyholder approve`"
        return reason


def _is_unapproved(device: Device) -> bool:
    return decode_reason(device.last_error) is Reason.UNAPPROVED
