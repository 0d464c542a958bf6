"""Cache-aided asynchronous learning, in which a device's last delta substitutes for it until it reports again."""

from pydantic import PositiveFloat, PositiveInt

from coordinator.methods.combiners import MeanDelta, accumulate_weighted_sum
from coordinator.methods.device_vector_table import DeviceVectorTable
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import DEFAULT_JOB_STEPS, CappedBufferSizeTrigger, FixedConcurrency
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.weighting import PartialJobWeight
from coordinator.state.builtin_keys import ARRAY_KEYS, DELTA_SUM_KEY, RUN_NOTE_KEYS
from model_runtime.spec import Vector

_CACHED_DELTAS = DeviceVectorTable("cache", is_sample_weighted=False)
_PREVIOUS_MEAN_KEY = ARRAY_KEYS.reserve("cache_before")
_LEARNING_RATE_KEY = RUN_NOTE_KEYS.reserve("learning_rate")


class CachedDeltaMean(MeanDelta):
    """Returns the mean of all members' cached deltas, corrected by the mean change that the buffer made to them.

    The cache holds deltas per unit of learning rate, so that old ones shrink with the schedule.
    """

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        if not run.buffer:
            # The correction applies to the cache as it was before this buffer, or new deltas would count twice.
            run.builtin_arrays[_PREVIOUS_MEAN_KEY] = _CACHED_DELTAS.compute_mean(run)
        normalized_delta = weight / update.learning_rate * update.delta
        change = normalized_delta - _CACHED_DELTAS.get_vector(update.device, run)
        change[: update.offset] = 0
        accumulate_weighted_sum(run, DELTA_SUM_KEY, 1.0, change)
        _CACHED_DELTAS.store_for_update(update, normalized_delta, run)
        run.builtin_notes[_LEARNING_RATE_KEY] = update.learning_rate

    def direction(self, run: RunContext) -> Vector:
        previous_mean: Vector = run.builtin_arrays.pop(_PREVIOUS_MEAN_KEY)
        return float(run.builtin_notes[_LEARNING_RATE_KEY]) * (previous_mean + super().direction(run))


class Ca2fl(Preset):
    """Buffers updates and caches each device's last delta, so slow devices keep their weight (Wang et al. 2024)."""

    concurrency: PositiveInt = 20
    buffer_size: PositiveInt = 10
    server_rate: PositiveFloat = 1.0

    def recipe(self) -> Recipe:
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            weigh=PartialJobWeight(),
            ready=CappedBufferSizeTrigger(self.buffer_size),
            combine=CachedDeltaMean(divide_by="count"),
            optimise=ServerSgd(self.server_rate),
        )
