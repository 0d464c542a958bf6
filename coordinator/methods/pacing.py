"""Parts that decide which devices train, how many local steps they take, and when updates are aggregated."""

import math
from collections import Counter
from dataclasses import dataclass

from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, is_round_complete
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS
from coordinator.state.fleet import Device

_DRAW_COUNT_KEY = DEVICE_NOTE_KEYS.reserve("draws")


@dataclass(frozen=True)
class FixedConcurrency:
    """Keeps `concurrency` devices training, by selecting idle devices at random."""

    concurrency: int

    def __call__(self, run: RunContext) -> list[Device]:
        return sample_idle_devices(run, self.concurrency - len(run.fleet.training))


@dataclass(frozen=True)
class UniformRoundSelection:
    """Samples `fraction` of the idle devices when the previous round is complete."""

    fraction: float

    def __call__(self, run: RunContext) -> list[Device]:
        if run.buffer or not is_round_complete(run):
            return []
        return self._sample_round(run, max(1, round(self.fraction * len(run.fleet.idle))))

    def _sample_round(self, run: RunContext, device_count: int) -> list[Device]:
        return sample_idle_devices(run, device_count)

    def conflict(self, recipe: Recipe) -> str | None:
        if isinstance(recipe.ready, BufferSizeTrigger):
            return (
                "a round that leaves the buffer partly full would never end; "
                "set ready to is_round_complete, or select to FixedConcurrency"
            )
        return None


class SampleWeightedRoundSelection(UniformRoundSelection):
    """Samples devices with replacement, in proportion to their sample counts.

    A device that is drawn twice trains once, so the recipe's `weigh` part must be `get_selection_count`.
    """

    def _sample_round(self, run: RunContext, device_count: int) -> list[Device]:
        idle_devices = run.fleet.idle
        sample_counts = [device.sample_count for device in idle_devices.values()]
        draw_counts = Counter(run.rng.choices(list(idle_devices), sample_counts, k=device_count))
        for name, draw_count in draw_counts.items():
            idle_devices[name].builtin_notes[_DRAW_COUNT_KEY] = draw_count
        return [idle_devices[name] for name in draw_counts]


def get_selection_count(update: ClientUpdate, run: RunContext) -> float:
    return float(run.fleet.devices[update.device].builtin_notes.get(_DRAW_COUNT_KEY, 1))


def reject_if_stale(update: ClientUpdate, run: RunContext) -> str | None:
    return "its round closed while the device was absent" if update.staleness else None


@dataclass(frozen=True)
class BufferSizeTrigger:
    buffer_size: int

    def __call__(self, run: RunContext) -> bool:
        return len(run.buffer) >= self.buffer_size


class CappedBufferSizeTrigger(BufferSizeTrigger):
    """Triggers a server step after `buffer_size` updates, or after one for each online device if that is fewer."""

    def __call__(self, run: RunContext) -> bool:
        return len(run.buffer) >= clamp_to_online_count(self.buffer_size, run)


def clamp_to_online_count(count: int, run: RunContext) -> int:
    return max(1, min(count, len(run.fleet.online)))


def has_come(seconds: float, run: RunContext) -> bool:
    """Return whether `run.seconds` has reached `seconds`. If not, `ready` and `select` are called again then."""
    if run.seconds < seconds:
        run.wake_at = min(run.wake_at, seconds)
    return run.seconds >= seconds


@dataclass(frozen=True)
class FixedStepCount:
    step_count: int

    def __call__(self, device: Device, run: RunContext) -> int:
        return self.step_count


DEFAULT_JOB_STEPS = FixedStepCount(30)


@dataclass(frozen=True)
class FixedEpochCount:
    epoch_count: int

    def __call__(self, device: Device, run: RunContext) -> int:
        return self.epoch_count * math.ceil(device.sample_count / run.batch_size)


def sample_idle_devices(run: RunContext, max_count: int) -> list[Device]:
    return sample_devices(list(run.fleet.idle.values()), max_count, run) if max_count > 0 else []


def sample_devices(candidates: list[Device], max_count: int, run: RunContext) -> list[Device]:
    """Return `max_count` random `candidates`, or all of them in order if there are no more than that."""
    return candidates if max_count >= len(candidates) else run.rng.sample(candidates, max_count)
