"""Generates each device's lifecycle, link and data events. A seed gives the same events in simulation and emulation."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from coordinator.config.fleet_settings import DeviceConditions
from covey.fleet.emulated_device import EmulatedDevice

TimeInterval = tuple[float, float]


class TimelineEventKind(Enum):
    """Each value completes a log line that starts with the device's name."""

    START = "starts"
    CRASH = "crashes"
    LEAVE = "leaves"
    LINK_DOWN = "loses its link"
    LINK_UP = "regains its link"
    DATA_CHANGE = "changes its data"


@dataclass(frozen=True)
class TimelineEvent:
    time_s: float
    """The time since the first job. Devices with `joins_at = 0` are running by then, and have no initial `START`."""
    device: EmulatedDevice
    kind: TimelineEventKind
    phase: int = 0
    """The phase that a `DATA_CHANGE` begins."""


def generate_timeline(devices: Sequence[EmulatedDevice], seed: int) -> Iterator[TimelineEvent]:
    """Return the events of `devices` in time order. The iterator may be infinite."""
    streams = (
        generate_events(device, seed)
        for device in devices
        for generate_events in (_generate_power_events, _generate_link_events, _generate_data_events)
    )
    return heapq.merge(*streams, key=lambda event: event.time_s)


class StepTriggeredEvents:
    """Holds the data changes that the fleet's step count triggers (`changes_at_steps`)."""

    def __init__(self, devices: Sequence[EmulatedDevice]) -> None:
        changes = [
            (trigger_step_count, device, phase)
            for device in devices
            for phase, trigger_step_count in enumerate(device.conditions.changes_at_steps, 1)
        ]
        self._pending_changes = deque(sorted(changes, key=lambda change: change[0]))

    def pop_due_events(self, step_count: int, elapsed_s: float) -> Iterator[TimelineEvent]:
        while self._pending_changes and self._pending_changes[0][0] <= step_count:
            _, device, phase = self._pending_changes.popleft()
            yield TimelineEvent(elapsed_s, device, TimelineEventKind.DATA_CHANGE, phase)


def _generate_power_events(device: EmulatedDevice, seed: int) -> Iterator[TimelineEvent]:
    conditions = device.conditions
    if conditions.joins_at:
        yield TimelineEvent(conditions.joins_at, device, TimelineEventKind.START)
    scheduled_crashes = [
        (time_s, time_s + conditions.restart_seconds)
        for time_s in sorted(conditions.crashes_at)
        if time_s >= conditions.joins_at
    ]
    intervals = heapq.merge(scheduled_crashes, _generate_random_crashes(conditions, f"{seed}/{device.name}/crashes"))
    yield from _generate_interval_events(device, intervals, TimelineEventKind.CRASH, TimelineEventKind.START)
    if conditions.leaves_at is not None:
        yield TimelineEvent(conditions.leaves_at, device, TimelineEventKind.LEAVE)


def _generate_link_events(device: EmulatedDevice, seed: int) -> Iterator[TimelineEvent]:
    conditions = device.conditions
    intervals = heapq.merge(
        sorted(conditions.offline), _generate_random_outages(conditions, f"{seed}/{device.name}/outages")
    )
    return _generate_interval_events(device, intervals, TimelineEventKind.LINK_DOWN, TimelineEventKind.LINK_UP)


def _generate_data_events(device: EmulatedDevice, _seed: int) -> Iterator[TimelineEvent]:
    return (
        TimelineEvent(time_s, device, TimelineEventKind.DATA_CHANGE, phase)
        for phase, time_s in enumerate(device.conditions.changes_at, 1)
    )


def _generate_interval_events(
    device: EmulatedDevice,
    intervals: Iterable[TimeInterval],
    start_kind: TimelineEventKind,
    end_kind: TimelineEventKind,
) -> Iterator[TimelineEvent]:
    """Yield the start and end of each interval until the device leaves. Overlapping intervals are merged."""
    leaves_at = device.conditions.leaves_at or math.inf
    merged_end = None
    for start, end in itertools.takewhile(lambda interval: interval[0] < leaves_at, intervals):
        if merged_end is not None and start <= merged_end:
            merged_end = max(merged_end, end)
            continue
        if merged_end is not None:
            yield TimelineEvent(merged_end, device, end_kind)
        yield TimelineEvent(start, device, start_kind)
        merged_end = end
    if merged_end is not None and merged_end < leaves_at:
        yield TimelineEvent(merged_end, device, end_kind)


def _generate_random_crashes(conditions: DeviceConditions, seed: str) -> Iterator[TimeInterval]:
    if conditions.crash_every_seconds is None:
        return
    rng = random.Random(seed)
    now = conditions.joins_at
    while True:
        crash_at = now + rng.expovariate(1 / conditions.crash_every_seconds)
        now = crash_at + conditions.restart_seconds
        yield crash_at, now


def _generate_random_outages(conditions: DeviceConditions, seed: str) -> Iterator[TimeInterval]:
    """Yield offline intervals. The random process starts well before time 0, so `offline_share` holds from time 0."""
    if conditions.offline_share < 1e-9:  # The online durations would overflow a float.
        return
    rng = random.Random(seed)
    min_duration_s, max_duration_s = conditions.offline_seconds
    online_ratio = (1 - conditions.offline_share) / conditions.offline_share
    now = -rng.uniform(5, 10) * max_duration_s * (1 + online_ratio)
    while True:
        start = now + online_ratio * rng.uniform(min_duration_s, max_duration_s)
        now = start + rng.uniform(min_duration_s, max_duration_s)
        if now > 0:
            yield max(0.0, start), now
