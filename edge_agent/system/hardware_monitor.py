"""Polls the hardware sensors and the training hours every few seconds, for `AgentCore` to report."""

import time
from importlib import metadata

from edge_agent.config.options import AgentOptions
from edge_agent.config.training_hours import get_local_time, is_clock_plausible
from edge_agent.core.events import HardwarePolled
from edge_agent.system.hardware_sensors import HardwareSensors
from fleet_protocol.messages import HardwareInfo

_POLL_INTERVAL_S = 5.0


class HardwareMonitor:
    def __init__(self, options: AgentOptions, sensors: HardwareSensors, min_timestamp: int) -> None:
        self.next_poll_at = 0.0
        self._min_timestamp = min_timestamp
        self._options = options
        self._sensors = sensors
        self._version = _get_covey_version()
        self._backend = ""

    def poll_if_due(self, backend: str) -> HardwarePolled | None:
        """Return the hardware status, or None if no poll is due and `backend` is unchanged."""
        if time.monotonic() < self.next_poll_at and backend == self._backend:
            return None
        self.next_poll_at = time.monotonic() + _POLL_INTERVAL_S
        self._backend = backend
        sensors = self._sensors
        temperature_c = sensors.read_temperature_c()
        hardware_info = HardwareInfo(
            model=sensors.board_model,
            version=self._version,
            backend=backend,
            temperature_c=None if temperature_c is None else round(temperature_c),
            throttled=sensors.is_throttled(),
            undervoltage=sensors.has_undervoltage(),
        )
        return HardwarePolled(hardware_info, self._get_unavailable_reason())

    def _get_unavailable_reason(self) -> str | None:
        if self._options.hours is None:
            return None
        now = get_local_time()
        is_clock_set = is_clock_plausible(now, self._min_timestamp, self._options.sysfs)
        return self._options.hours.get_unavailable_reason(now, is_clock_set=is_clock_set)


def _get_covey_version() -> str:
    try:
        return metadata.version("covey")
    except metadata.PackageNotFoundError:
        return "unknown"
