"""The history of each device, for reports and charts. No decision depends on it."""

import math
from collections import defaultdict, deque
from enum import IntEnum
from typing import NamedTuple

from coordinator.state.clock import RunClock

_MIN_SAMPLE_INTERVAL_S = 0.1
_SAMPLE_INTERVAL_FRACTION = 1 / 60
"""The sampling interval as a fraction of the elapsed time.

A chart cannot show a finer resolution, and the number of samples grows only logarithmically with the run's duration.
"""


class JobOutcome(IntEnum):
    ACCEPTED = 0
    PARTIAL = 1
    """The update was accepted, with fewer steps than the job specified."""
    REFUSED = 2
    """The update was rejected. The CSV export shows each member's name, so the names must not change."""
    DROPPED = 3
    """The job was closed without an update."""


class JobClosedEvent(NamedTuple):
    device: str
    began: float
    ended: float
    outcome: int
    staleness: int | None


class OfflineEvent(NamedTuple):
    device: str
    began: float
    ended: float
    reason: str | None
    """The reason that the device reported, if it was connected but unavailable."""


class RejectionEvent(NamedTuple):
    device: str
    seconds: float
    what: str
    """A verb phrase that follows the device's name in a report, such as "declined its job"."""
    reason: str


class TemperatureEvent(NamedTuple):
    device: str
    seconds: float
    celsius: int


class TrafficEvent(NamedTuple):
    seconds: float
    bytes_up: int
    bytes_down: int


class Contribution(NamedTuple):
    """The sum of a device's shares in the server steps, where the shares in one step total about 1."""

    device_name: str
    weight: float


LogEvent = JobClosedEvent | OfflineEvent | RejectionEvent | TemperatureEvent | TrafficEvent
LogEntry = LogEvent | Contribution

MAX_EVENT_COUNTS: dict[type[LogEvent], int] = {
    JobClosedEvent: 10_000,
    OfflineEvent: 4000,
    RejectionEvent: 500,
    TemperatureEvent: 4000,
    TrafficEvent: 4000,
}
"""The number of events of each type kept in memory and on disk. Separate limits stop jobs from evicting rare events."""


class EventLog:
    def __init__(self, clock: RunClock) -> None:
        self._clock = clock
        self._unsaved_events = {
            event_type: deque[LogEvent](maxlen=max_count) for event_type, max_count in MAX_EVENT_COUNTS.items()
        }
        self._contributions: dict[str, float] = defaultdict(float)
        self._last_temperatures: dict[str, TemperatureEvent] = {}
        self._traffic_sampled_at = -math.inf

    def record_event(self, event: LogEvent) -> None:
        self._unsaved_events[type(event)].append(event)

    def record_rejection(self, device_name: str, description: str, reason: str) -> None:
        self.record_event(RejectionEvent(device_name, self._clock.now_s, description, reason))

    def record_contribution(self, device_name: str, weight: float) -> None:
        if 0 < weight < math.inf:
            self._contributions[device_name] += weight

    def record_temperature(self, device_name: str, temperature_c: int) -> None:
        previous = self._last_temperatures.get(device_name)
        if previous is None or (previous.celsius != temperature_c and self._is_sample_due(previous.seconds)):
            self._last_temperatures[device_name] = event = TemperatureEvent(
                device_name, self._clock.now_s, temperature_c
            )
            self.record_event(event)

    def record_traffic(self, bytes_up: int, bytes_down: int) -> None:
        if self._is_sample_due(self._traffic_sampled_at):
            self._traffic_sampled_at = self._clock.now_s
            self.record_event(TrafficEvent(self._clock.now_s, bytes_up, bytes_down))

    def drain_entries(self) -> list[LogEntry]:
        entries: list[LogEntry] = [Contribution(*item) for item in self._contributions.items()]
        self._contributions.clear()
        for events in self._unsaved_events.values():
            entries += events
            events.clear()
        return entries

    def _is_sample_due(self, last_sampled_at: float) -> bool:
        return self._clock.now_s - last_sampled_at >= max(
            _MIN_SAMPLE_INTERVAL_S, _SAMPLE_INTERVAL_FRACTION * self._clock.now_s
        )
