"""Parts that compute the aggregation weight of an update."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from coordinator.methods.recipe import ClientUpdate, RunContext, WeightFunction
from coordinator.state.builtin_keys import MISSED_ROUNDS_KEY, RUN_NOTE_KEYS

_MAX_NORM_WINDOW_SIZE = 31
_RECENT_NORMS_KEY = RUN_NOTE_KEYS.reserve("norms")
_PEAK_MEDIAN_NORM_KEY = RUN_NOTE_KEYS.reserve("usual_norm")


def get_sample_count_weight(update: ClientUpdate, run: RunContext) -> float:
    return update.samples


@dataclass(frozen=True)
class ConstantWeight:
    scale: float = 1.0

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        return self.scale


@dataclass(frozen=True)
class PolynomialStalenessWeight:
    """Returns `scale * (1 + staleness) ** -exponent`."""

    exponent: float = 0.5
    scale: float = 1.0

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        return self.scale * float((1 + update.staleness) ** -self.exponent)


@dataclass(frozen=True)
class HingeStalenessWeight:
    """Returns `scale` up to `staleness_threshold`, and `scale / (slope * excess_staleness + 1)` beyond it."""

    slope: float = 10.0
    staleness_threshold: int = 4
    scale: float = 1.0

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        return self.scale / (self.slope * max(0, update.staleness - self.staleness_threshold) + 1)


def compute_sample_fraction_weight(update: ClientUpdate, run: RunContext) -> float:
    """Return the device's fraction of the samples of all members, including offline ones."""
    return update.samples / max(update.samples, run.fleet.total_sample_count)


def compute_complete_job_weight(update: ClientUpdate, run: RunContext) -> float:
    """Return the weight of scheme A of Ruan et al. 2021. The combiner must divide by the number of complete jobs."""
    return len(run.fleet.member_sample_counts) if update.steps == update.steps_asked else 0


@dataclass(frozen=True)
class PartialJobWeight:
    """Scales a partial job up to a complete one (Ruan et al.'s scheme C), so interrupted devices keep their weight.

    The factor also scales noise, so it is limited to `max_weight`.
    """

    max_weight: float = 10.0

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        return min(self.max_weight, update.steps_asked / update.steps)


@dataclass(frozen=True)
class NewDeviceBoost:
    """Returns `1 + initial_extra_weight / (1 + j / decay_update_count) ** 2` for a new device's j-th update.

    The defaults give 3, 1.5, 1.22 and so on, as in Ruan et al. 2021. j counts the device's own updates, because many
    versions pass before a slow device first reports. The extra weights never sum to more than the number of rounds that
    the device missed, so a device gains nothing by staying offline.
    """

    initial_extra_weight: float = 2.0
    decay_update_count: float = 1.0

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        device = run.fleet.devices[update.device]
        if device.updates_since_boost is None:
            return 1.0
        # The extra weights sum to less than extra_weight * (decay_update_count + 1).
        missed_rounds = device.builtin_notes.get(MISSED_ROUNDS_KEY, math.inf)
        extra_weight = min(self.initial_extra_weight, missed_rounds / (self.decay_update_count + 1))
        return float(1 + extra_weight / (1 + device.updates_since_boost / self.decay_update_count) ** 2)


@dataclass(frozen=True)
class ProductWeight:
    factors: tuple[WeightFunction, ...]

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        return math.prod(factor(update, run) for factor in self.factors)


@dataclass(frozen=True)
class NormClippedWeight:
    """Limits each weighted update's norm to `max_norm_ratio` times the peak of the running median norm.

    A device reports its own step and sample counts, so clipping is applied after every factor that uses them. The limit
    follows the peak, because an honest new device's updates are as large as all updates were early in the run.
    """

    weight_function: WeightFunction
    max_norm_ratio: float = 10.0

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        weight = self.weight_function(update, run)
        norm = weight * float(np.linalg.norm(update.delta))
        notes = run.builtin_notes
        recent_norms = notes.setdefault(_RECENT_NORMS_KEY, [])
        peak_median = max(notes.get(_PEAK_MEDIAN_NORM_KEY, 0.0), statistics.median(recent_norms or [0.0]))
        window_size = min(_MAX_NORM_WINDOW_SIZE, 2 * len(run.fleet.online) + 1)
        if len(recent_norms) >= window_size:
            notes[_PEAK_MEDIAN_NORM_KEY] = peak_median
        if 0 < norm < math.inf:
            recent_norms[:] = [*recent_norms, norm][-window_size:]
        max_norm = self.max_norm_ratio * peak_median or math.inf
        return weight * max_norm / norm if norm > max_norm else weight
