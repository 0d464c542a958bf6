"""The method that uses only sums of clipped updates, which can therefore be masked and noised."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.optimisers import ExponentialMovingAverage, RestartingNesterov
from coordinator.methods.pacing import BufferSizeTrigger, FixedStepCount, sample_devices
from coordinator.methods.preset import DecayFactor, Preset
from coordinator.methods.recipe import ClientUpdate, PrivateBufferConfig, Recipe, RunContext
from coordinator.state.fleet import Device
from fleet_protocol.masking import MAX_BUFFER_SIZE, MIN_BUFFER_SIZE


@dataclass(frozen=True)
class EligibleFixedConcurrency:
    """Keeps `concurrency` devices training, by randomly selecting idle devices not in `run.ineligible_names`."""

    concurrency: int

    def __call__(self, run: RunContext) -> list[Device]:
        free_slot_count = self.concurrency - len(run.fleet.training)
        if free_slot_count <= 0:
            return []
        candidates = [run.fleet.idle[name] for name in sorted(run.fleet.idle.keys() - run.ineligible_names)]
        return sample_devices(candidates, free_slot_count, run)


def compute_inverse_staleness_weight(update: ClientUpdate, run: RunContext) -> float:
    """Return 1 / (1 + staleness). With FedBuff's square root, momentum oscillates if one job almost converges."""
    return 1 / (1 + update.staleness)


class PrivatePreset(Preset):
    """Steps on sums of clipped updates from distinct devices, so that [privacy] can mask them and add noise."""

    concurrency: PositiveInt = 100
    buffer_size: Annotated[int, Field(ge=MIN_BUFFER_SIZE, le=MAX_BUFFER_SIZE)] | None = None
    job_steps: PositiveInt = 20
    momentum: DecayFactor = 0.3
    server_rate: PositiveFloat = 1.0
    averaging: DecayFactor = 0.7

    def recipe(self) -> Recipe:
        return Recipe(
            select=EligibleFixedConcurrency(self.concurrency),
            steps=FixedStepCount(self.job_steps),
            weigh=compute_inverse_staleness_weight,
            ready=BufferSizeTrigger(MIN_BUFFER_SIZE),
            combine=MeanDelta(divide_by="count"),
            optimise=RestartingNesterov(self.momentum, self.server_rate),
            serve=ExponentialMovingAverage(self.averaging),
            buffering=PrivateBufferConfig(self.buffer_size),
        )
