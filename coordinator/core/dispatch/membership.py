"""Tracks the devices in the training objective, with a fast restart when they change (Ruan et al. 2021).

A member is a device whose data the model is trained for. A member that stays offline has departed, and is then kept in
the objective or excluded. A device that joins late, or returns after exclusion, causes a fast restart: the
learning-rate schedule restarts, and the device's first updates are boosted, which means that they get a higher weight.
"""

import math

from coordinator.core.context import CoreContext
from coordinator.core.evaluation.progress import compute_run_fraction
from coordinator.state.builtin_keys import AGE_AT_RESTART_KEY, MISSED_ROUNDS_KEY, REJOIN_ROUND_KEY
from coordinator.state.fleet import Device

_LATE_JOIN_ROUNDS = 10
_LATE_JOIN_S = 10.0
"""A device joins late only after both thresholds have passed. Before that, the model has not converged without it."""
_MIN_ROUNDS_BETWEEN_RESTARTS = 20
"""This is at least the length of the learning-rate warm-up that follows a restart."""
_MIN_UPDATES_BETWEEN_BOOSTS = 10


class MembershipTracker:
    def __init__(self, context: CoreContext) -> None:
        self._settings = context.settings.membership
        self._stop_settings = context.settings.stop
        self._run = context.aggregator.run
        self._state = context.state

    def record_arrival(self, device: Device, *, is_new: bool) -> bool:
        """Return whether `device` causes a fast restart. Call this before `Fleet.mark_online` ends its absence."""
        run = self._run
        is_late = run.rounds >= _LATE_JOIN_ROUNDS and run.seconds >= _LATE_JOIN_S
        changes_objective = device.is_excluded or (is_new and is_late)
        missed_rounds = run.rounds - (device.offline_since[1] if device.offline_since else 0.0)
        update_count = device.updates_since_boost
        # A device that disconnected again within a few updates of its last boost is not boosted again.
        if not changes_objective or (update_count is not None and 0 < update_count < _MIN_UPDATES_BETWEEN_BOOSTS):
            return False
        if self._settings.boost:
            device.updates_since_boost = 0
            device.builtin_notes[MISSED_ROUNDS_KEY] = missed_rounds
        if self._settings.restart and not is_new:
            run.builtin_notes[REJOIN_ROUND_KEY] = run.rounds
        self.restart_schedule()
        return True

    def revoke_device(self, device: Device) -> None:
        if not device.is_excluded:
            self.restart_schedule()
        self._run.fleet.mark_revoked(device)

    def expire_offline_devices(self) -> list[Device]:
        """Mark and return the devices that have been offline for too many seconds and too many rounds.

        A limit in seconds alone would expire devices while no training occurs. A limit in rounds alone would expire a
        rebooting device in a fast fleet.
        """
        run = self._run
        settings = self._settings
        departed_devices = []
        for device in [device for device in run.fleet.offline.values() if device.sample_count]:
            seconds, rounds = run.fleet.start_offline_timer(device)
            if (
                run.seconds - seconds >= settings.departs_after_seconds
                and run.rounds - rounds >= settings.departs_after_rounds
            ):
                run.fleet.mark_departed(device, is_excluded=self._should_exclude(device))
                if device.is_excluded:
                    self.restart_schedule()
                departed_devices.append(device)
        return departed_devices

    def _should_exclude(self, device: Device) -> bool:
        if self._settings.on_departure != "rule":
            return self._settings.on_departure == "exclude"
        # The paper's rule, T - t >= c * sqrt(G * t), in rounds. The paper does not specify c, which is 1 here. The
        # device's last loss approximates G, which measures how much its data differs from the fleet's.
        run = self._run
        run_fraction = compute_run_fraction(self._state, self._stop_settings)
        remaining_rounds = run.rounds * (1 / run_fraction - 1) if run_fraction else math.inf
        return remaining_rounds >= math.sqrt(max(0.0, device.loss or 0.0) * run.rounds)

    def restart_schedule(self) -> None:
        """Restart the learning-rate schedule, unless it restarted within `_MIN_ROUNDS_BETWEEN_RESTARTS` rounds.

        Without that limit, frequent membership changes would keep the learning rate high.
        """
        if self._settings.restart and self._run.rounds - self._run.restarted_at >= _MIN_ROUNDS_BETWEEN_RESTARTS:
            self._run.builtin_notes[AGE_AT_RESTART_KEY] = self._run.rounds - self._run.restarted_at
            self._run.restarted_at = self._run.rounds
