"""Schedules the restart of emulated agents that another process killed, as systemd does on a board."""

import logging
import time

from coordinator.state.summary import RunSummary

logger = logging.getLogger("covey")

MAX_RESTARTS_WITHOUT_UPDATE = 4


class RestartSchedule:
    """Holds the pending restarts by device name. The caller serialises access."""

    def __init__(self) -> None:
        self._due_at: dict[str, float] = {}
        self._restarts: dict[str, tuple[int, int]] = {}
        """Each device's update count at its last restart, and the number of restarts at that count."""

    def schedule_restart(self, device_name: str, delay_s: float, summary: RunSummary | None) -> bool:
        """Schedule a restart of `device_name` after `delay_s`, and return True, unless it is in a crash loop."""
        update_count = _get_update_count(device_name, summary)
        previous_update_count, restart_count = self._restarts.get(device_name, (update_count, 0))
        if update_count != previous_update_count:
            restart_count = 0
        if restart_count >= MAX_RESTARTS_WITHOUT_UPDATE:
            return False
        self._restarts[device_name] = (update_count, restart_count + 1)
        self._due_at[device_name] = time.monotonic() + delay_s
        logger.warning("the agent %s was killed; restarting it in %g s", device_name, delay_s)
        return True

    def cancel_restart(self, device_name: str) -> None:
        self._due_at.pop(device_name, None)

    def pop_due_restarts(self) -> list[str]:
        """Remove and return the names whose delay has elapsed."""
        due_names = [device_name for device_name, due_at in self._due_at.items() if due_at <= time.monotonic()]
        for device_name in due_names:
            del self._due_at[device_name]
        return due_names


def _get_update_count(device_name: str, summary: RunSummary | None) -> int:
    """Return the count of updates accepted from `device_name`, or the fleet's total for the key holder."""
    if summary is None:
        return 0
    return next((device.updates for device in summary.devices if device.name == device_name), summary.updates)
