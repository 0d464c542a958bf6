"""Semi-synchronous scheduling: updates are aggregated in timed rounds, and each job is sized to end with its round.

Slow devices therefore report as often as fast ones and on the same version. That lets the server use momentum, which
staleness would turn into oscillation. A round waits for no device: an update that misses it joins a later round.
"""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

from coordinator.methods.pacing import sample_idle_devices
from coordinator.methods.recipe import ClientUpdate, RunContext
from coordinator.methods.reported_values import compute_training_sample_count_limit
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS, RUN_NOTE_KEYS
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan

_PROFILING_JOB_FRACTION = 1 / 6
"""The length of a job while no device's speed is known, as a fraction of a full job."""
_MAX_JOB_FRACTION = 1.5
_MIN_STEP_COUNT = 2
_GRACE_FRACTION = 0.25
"""The time that a round allows for slightly late updates, as a fraction of its length."""
_MAX_SAMPLED_DEVICE_COUNT = 200

_ROUND_KEY = RUN_NOTE_KEYS.reserve("beat")
_DEFERRED_VERSION_KEY = RUN_NOTE_KEYS.reserve("deferred_version")
_SELECTED_VERSION_KEY = DEVICE_NOTE_KEYS.reserve("beat")
_SIZED_JOB_NUMBER_KEY = DEVICE_NOTE_KEYS.reserve("sized")


class _RoundState(TypedDict):
    """The stored state of the current round. All times are in seconds."""

    version: int
    began: float
    """The start time of the round."""
    length: float | None
    """The first round's length is `None` until a device has reported."""
    shortest_job: float | None
    """The shortest estimated duration among the round's jobs."""
    link: float
    """The median time that a job spends on anything but training."""
    jobs: int
    """The number of jobs started."""
    claims: list[float] | None
    """The sum of the training devices' raw weights, and the limit on one device's sample count."""


@dataclass(frozen=True)
class SemiSyncScheduler:
    """Implements a recipe's `select`, `steps`, `local` and `ready` parts."""

    full_job_step_count: int
    """The number of steps that one of the fastest devices takes in a round."""
    concurrency: int

    def select_devices(self, run: RunContext) -> list[Device]:
        state = _get_round_state(run)
        if state is None or (not run.buffer and _is_round_over(state, run)):
            state = self._start_round(run)
            devices = sample_idle_devices(run, self.concurrency - len(run.fleet.training))
        elif (free_slot_count := self.concurrency - max(state["jobs"], len(run.fleet.training))) > 0:
            remaining_s = _get_remaining_s(state, run)
            candidates = (
                device
                for device in run.fleet.idle.values()
                if device.builtin_notes.get(_SELECTED_VERSION_KEY) != run.version
                and _estimate_job_s(device, _MIN_STEP_COUNT) < remaining_s
            )
            devices = list(itertools.islice(candidates, free_slot_count))
        else:
            devices = []
        state["jobs"] += len(devices)
        for device in devices:
            device.builtin_notes[_SELECTED_VERSION_KEY] = run.version
        return devices

    def compute_step_count(self, device: Device, run: RunContext) -> int:
        training_s = _get_training_budget_s(device, self._get_or_start_round(run), run)
        device.builtin_notes[_SIZED_JOB_NUMBER_KEY] = device.job_count
        if math.isinf(training_s):
            return math.ceil(_PROFILING_JOB_FRACTION * self.full_job_step_count)
        if device.step_s is None:
            return self.full_job_step_count
        step_count = math.floor(training_s / device.step_s + 0.01)
        return min(max(_MIN_STEP_COUNT, step_count), round(_MAX_JOB_FRACTION * self.full_job_step_count))

    def configure_plan(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        """Add a deadline that stops the job at the end of the round, unless the user has fixed the job's length."""
        state = self._get_or_start_round(run)
        training_s = _get_training_budget_s(device, state, run)
        if device.step_s:
            state["shortest_job"] = min(state["shortest_job"] or math.inf, _estimate_job_s(device, plan.steps))
        if device.builtin_notes.get(_SIZED_JOB_NUMBER_KEY) != device.job_count or math.isinf(training_s):
            return plan
        deadline_s = (1 + _GRACE_FRACTION / 2) * max(training_s, _MIN_STEP_COUNT * (device.step_s or 0.0), 1e-3)
        return plan.model_copy(update={"deadline_s": round(min(deadline_s, plan.deadline_s or math.inf), 4)})

    def should_aggregate(self, run: RunContext) -> bool:
        state = _get_round_state(run)
        if state is None:
            # The buffer holds only late updates. They join the next round if the next call of `select` starts one.
            was_deferred = run.builtin_notes.get(_DEFERRED_VERSION_KEY) == run.version
            run.builtin_notes[_DEFERRED_VERSION_KEY] = run.version
            return was_deferred or not run.fleet.idle
        if state["length"] is None:
            state["length"] = 2 * (run.seconds - state["began"])
        return _is_round_over(state, run)

    def _get_or_start_round(self, run: RunContext) -> _RoundState:
        """Return the current round. Under a custom `select`, the first job of a version starts it."""
        return _get_round_state(run) or self._start_round(run)

    def _start_round(self, run: RunContext) -> _RoundState:
        link_s = 0.0
        length_s = None
        # Offline members count too, or fast devices would return from a short outage to a round sized for slow ones.
        if timed_devices := _sample_members(run, lambda device: device.step_s):
            link_s = statistics.median_low(device.link_s or 0.0 for device in timed_devices)
            step_times = sorted(_estimate_verified_step_s(device, link_s) for device in timed_devices)
            # The 10th percentile keeps one outlier from determining the round length of a large fleet.
            length_s = self.full_job_step_count * step_times[len(step_times) // 10] + link_s
        state = _RoundState(
            version=run.version, began=run.seconds, length=length_s, shortest_job=None, link=link_s, jobs=0, claims=None
        )
        run.builtin_notes[_ROUND_KEY] = state
        return state


@dataclass(frozen=True)
class RoundWeight:
    """Returns an update's fraction of the round's total raw weight, discounted for staleness.

    The raw weight is `sqrt(samples) / steps ** step_count_exponent`.

    The square root keeps the model from depending on a few large devices, any of which may drop out. The exponent is
    below 1, because the later steps of a job move the weights less than the first.
    """

    step_count_exponent: float

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        state = _get_round_state(run)
        raw_weight_sum, sample_count_limit = (state and state["claims"]) or self._compute_round_totals(run)
        if state:
            state["claims"] = [raw_weight_sum, sample_count_limit]
        raw_weight = self._compute_raw_weight(min(update.samples, sample_count_limit or update.samples), update.steps)
        # Only staleness that the device's speed does not explain is discounted, so a slow device loses no weight.
        expected_round_count = 1.0
        if state and state["length"]:
            job_s = _estimate_job_s(run.fleet.devices[update.device], update.steps)
            expected_round_count = max(1.0, job_s / max(state["length"], state["shortest_job"] or 0.0))
        staleness_discount = min(1.0, math.sqrt(expected_round_count / (1 + update.staleness)))
        return raw_weight / max(raw_weight, raw_weight_sum) * staleness_discount

    def _compute_round_totals(self, run: RunContext) -> tuple[float, int]:
        """Return the sum of the training devices' raw weights, and the limit on one device's sample count."""
        members = _sample_members(run, lambda device: device.sample_count)
        sample_count_limit = compute_training_sample_count_limit([device.sample_count for device in members])
        raw_weight_sum = sum(
            self._compute_raw_weight(min(device.sample_count, sample_count_limit), device.job.plan.steps)
            for device in run.fleet.training.values()
            if device.job
        )
        return raw_weight_sum, sample_count_limit

    def _compute_raw_weight(self, sample_count: float, step_count: int) -> float:
        return float(math.sqrt(sample_count) / step_count**self.step_count_exponent)


def _get_round_state(run: RunContext) -> _RoundState | None:
    state: _RoundState | None = run.builtin_notes.get(_ROUND_KEY)
    return state if state and state["version"] == run.version else None


def _is_round_over(state: _RoundState, run: RunContext) -> bool:
    # This runs after every event, so it iterates over the devices lazily.
    devices = (device for device in run.fleet.training.values() if device.job and device.job.version == run.version)
    first_device = next(devices, None)
    if state["length"] is None or first_device is None:
        return first_device is None
    # If the user has fixed the jobs' length, all jobs may outlast the round, which is extended to the shortest.
    deadline = state["began"] + (1 + _GRACE_FRACTION) * max(state["length"], state["shortest_job"] or 0.0)
    run.wake_at = min(run.wake_at, deadline)
    end_times = map(_estimate_job_end_time, itertools.chain([first_device], devices))
    return run.seconds >= deadline or all(end_time > deadline for end_time in end_times)


def _sample_members(run: RunContext, predicate: Callable[[Device], object]) -> list[Device]:
    members = itertools.chain(run.fleet.online.values(), run.fleet.offline.values())
    return list(itertools.islice(filter(predicate, members), _MAX_SAMPLED_DEVICE_COUNT))


def _estimate_verified_step_s(device: Device, median_link_s: float) -> float:
    """Return the reported step time, or the one measured by the coordinator if that is longer.

    Job time beyond `median_link_s` counts as training. The minimum over recent jobs ignores a single outage.
    """
    measured_step_times = ((job_s - median_link_s) / step_count for step_count, job_s in device.recent_job_timings)
    return max(device.step_s or 0.0, min(measured_step_times, default=0.0))


def _get_remaining_s(state: _RoundState, run: RunContext) -> float:
    return math.inf if state["length"] is None else state["began"] + state["length"] - run.seconds


def _get_training_budget_s(device: Device, state: _RoundState, run: RunContext) -> float:
    return _get_remaining_s(state, run) - (state["link"] if device.link_s is None else device.link_s)


def _estimate_job_s(device: Device, step_count: int) -> float:
    return (device.link_s or 0.0) + step_count * (device.step_s or 0.0)


def _estimate_job_end_time(device: Device) -> float:
    return device.leased_at + _estimate_job_s(device, device.job.plan.steps if device.job else 0)
