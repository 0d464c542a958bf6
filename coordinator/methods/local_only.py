"""Local training without aggregation, the baseline for every method with a model for each device."""

from pydantic import PositiveInt

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import DEFAULT_JOB_STEPS, CappedBufferSizeTrigger, FixedConcurrency
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import Recipe
from coordinator.methods.weighting import ConstantWeight


class LocalOnlyPreset(Preset):
    """Trains a local model on each device, and uploads no weights. The global model stays untrained."""

    concurrency: PositiveInt = 100

    def recipe(self) -> Recipe:
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            weigh=ConstantWeight(),
            ready=CappedBufferSizeTrigger(self.concurrency),
            combine=MeanDelta(),
            optimise=ServerSgd(),
            own_models=True,
        )
