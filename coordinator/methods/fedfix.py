"""FedFix: aggregation at fixed intervals, with weights that compensate for how rarely a slow device reports."""

import math
import statistics
from dataclasses import dataclass
from typing import TypedDict

from pydantic import NonNegativeFloat, PositiveFloat

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import DEFAULT_JOB_STEPS, has_come, sample_devices
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.weighting import compute_sample_fraction_weight
from coordinator.state.builtin_keys import RUN_NOTE_KEYS
from coordinator.state.fleet import Device

_INTERVAL_MARGIN = 1.1
"""The default interval in median job times. The margin keeps the median device from narrowly missing it."""
_INTERVAL_KEY = RUN_NOTE_KEYS.reserve("window")


class _IntervalState(TypedDict):
    version: int
    length_s: float
    ends_at: float


@dataclass(frozen=True)
class FixedIntervalTrigger:
    """Triggers a server step at the end of each interval in which an update arrived, or if no device is training."""

    interval_s: float | None
    """The interval length. `None` derives it from the median job time, and 0 aggregates each update on arrival."""

    def __call__(self, run: RunContext) -> bool:
        return not run.fleet.training or has_come(self._get_or_start_interval(run)["ends_at"], run)

    def get_interval_s(self, run: RunContext) -> float:
        return self._get_or_start_interval(run)["length_s"]

    def _get_or_start_interval(self, run: RunContext) -> _IntervalState:
        """Return the current version's interval, which is computed when its first update arrives."""
        state: _IntervalState | None = run.builtin_notes.get(_INTERVAL_KEY)
        if state is None or state["version"] != run.version:
            length_s = self.interval_s
            if length_s is None:
                length_s = _INTERVAL_MARGIN * statistics.median_high(_list_job_times(run))
            interval_count = max(1, math.ceil((run.seconds - run.stepped_at) / length_s)) if length_s else 0
            ends_at = run.stepped_at + interval_count * length_s
            state = _IntervalState(version=run.version, length_s=length_s, ends_at=ends_at)
            run.builtin_notes[_INTERVAL_KEY] = state
        return state


@dataclass(frozen=True)
class OncePerIntervalSelection:
    """Selects idle devices, except that one with a buffered update waits to train from the next version."""

    concurrency: int | None = None

    def __call__(self, run: RunContext) -> list[Device]:
        reported_names = {entry.device for entry in run.buffer}
        candidates = [device for name, device in run.fleet.idle.items() if name not in reported_names]
        if self.concurrency is None:
            return candidates
        return sample_devices(candidates, max(0, self.concurrency - len(run.fleet.training)), run)


@dataclass(frozen=True)
class JobDurationWeight:
    """Returns a device's fraction of the samples, times the number of server steps that one of its jobs spans."""

    trigger: FixedIntervalTrigger
    max_weight: float

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        job_s = run.fleet.devices[update.device].job_s or 0.0
        interval_s = self.trigger.get_interval_s(run)
        if interval_s:
            server_step_count: float = math.ceil(job_s / interval_s)
        else:
            server_step_count = sum(job_s / other_job_s for other_job_s in _list_job_times(run))
        return min(self.max_weight, compute_sample_fraction_weight(update, run) * max(1, server_step_count))


def _list_job_times(run: RunContext) -> list[float]:
    """Return the job times of the online devices, else those of all devices, else one second."""
    for devices in (run.fleet.online, run.fleet.devices):
        if job_times := [device.job_s for device in devices.values() if device.job_s]:
            return job_times
    return [1.0]


class FedFix(Preset):
    """Steps at fixed intervals, weighing each device by the time that its jobs take (Fraboni et al. 2023)."""

    interval_seconds: NonNegativeFloat | None = None
    server_rate: PositiveFloat = 1.0
    max_weight: PositiveFloat = 3.0

    def recipe(self) -> Recipe:
        trigger = FixedIntervalTrigger(self.interval_seconds)
        return Recipe(
            select=OncePerIntervalSelection(),
            steps=DEFAULT_JOB_STEPS,
            weigh=JobDurationWeight(trigger, self.max_weight),
            ready=trigger,
            combine=MeanDelta(divide_by="nothing"),
            optimise=ServerSgd(self.server_rate),
        )
