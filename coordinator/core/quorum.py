"""Tracks the quorum: the number of devices that must participate before the run can end or spend a privacy budget."""

import logging
from typing import NamedTuple

from coordinator.core.context import CoreContext
from coordinator.core.events import EnrolmentCounts

_SAVE_INTERVAL_S = 10.0


class JoinStage(NamedTuple):
    """How far a device has progressed in joining the run: not connected, connected, or with an accepted update."""

    has_contributed: bool = False
    session_id: str | None = None
    """The session of a device that is available and has not contributed yet."""


class QuorumTracker:
    def __init__(self, context: CoreContext, joined_names: set[str]) -> None:
        """`joined_names` are the devices that took part before the coordinator restarted."""
        self._settings = context.settings.fleet
        self._state = context.state.quorum
        self._fleet = context.fleet
        self._sessions = context.sessions
        self._joined_names = joined_names
        self._updated_at: float | None = None

    def set_enrolment(self, enrolment: EnrolmentCounts) -> None:
        state = self._state
        if enrolment.device_count + enrolment.token_use_count > state.enrolled_count + state.token_use_count:
            self.reset_timeout()
        state.enrolled_count = enrolment.device_count
        state.token_use_count = enrolment.token_use_count

    def get_join_stage(self, device_name: str) -> JoinStage:
        device = self._fleet.devices.get(device_name)
        if device and device.has_contributed:
            return JoinStage(has_contributed=True)
        return JoinStage(session_id=device.session_id if device and device.is_online else None)

    def record_arrival(self, device_name: str, previous_stage: JoinStage) -> bool:
        """Return whether the device has just connected or first contributed, while the fleet lacked a quorum.

        Each device can extend the timeout twice at most, so one that keeps reconnecting cannot block the run.
        """
        stage = self.get_join_stage(device_name)
        if stage in (previous_stage, JoinStage()):
            return False
        if device_name not in self._joined_names or (stage.has_contributed and not self._state.has_timed_out):
            self._joined_names.add(device_name)
            self.reset_timeout()
        return self._state.is_waiting

    def reset_arrivals(self) -> None:
        """Restart the timeout, and let every device extend it again."""
        self._joined_names.clear()
        self.reset_timeout()

    def reset_timeout(self) -> None:
        self._state.waited_s = 0.0

    def update_state(self, now: float, *, is_clock_running: bool) -> None:
        state = self._state
        was_waiting = state.is_waiting
        if self._updated_at is not None:
            state.waited_s += now - self._updated_at
        self._updated_at = now if is_clock_running else None
        state.timeout_s = self._settings.quorum_timeout_seconds
        state.participant_count = len(self._fleet.participants)
        majority = (state.enrolled_count + state.token_use_count) // 2 + 1
        state.required_count = self._settings.quorum or (majority if self._settings.has_quorum else 0)
        if was_waiting and state.missing_count and state.has_timed_out:
            counts = f"{state.participant_count} of the {state.required_count} devices needed"
            text = f"no device has joined for {state.timeout_s:g} s; continuing with {counts}"
            self._sessions.log_message(text, logging.WARNING)

    def get_status_key(self) -> tuple[int, ...]:
        """Return a value that changes whenever the stored status should be refreshed."""
        state = self._state
        if not state.is_waiting:
            return (state.missing_count,)
        interval_index = int(state.waited_s // _SAVE_INTERVAL_S)
        return (state.missing_count, state.required_count, state.enrolled_count, interval_index)
