"""Covey's default method."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from coordinator.methods.anomaly_weight import AnomalyWeight
from coordinator.methods.combiners import MeanDelta
from coordinator.methods.learning_rate_schedules import InverseTimeDecay
from coordinator.methods.optimisers import ExponentialMovingAverage, RestartingNesterov
from coordinator.methods.preset import DecayFactor, Preset
from coordinator.methods.recipe import CompressionConfig, Recipe
from coordinator.methods.semi_sync import RoundWeight, SemiSyncScheduler
from coordinator.methods.weighting import NewDeviceBoost, NormClippedWeight, ProductWeight


class DefaultPreset(Preset):
    """Runs timed rounds with server momentum, sizes each job to its device, and serves a moving average."""

    concurrency: PositiveInt = 100
    job_steps: PositiveInt = 20
    short_job_exponent: Annotated[float, Field(ge=0, le=1)] = 0.35
    momentum: DecayFactor = 0.9
    server_rate: PositiveFloat = 1.2
    averaging: DecayFactor = 0.85

    def recipe(self) -> Recipe:
        scheduler = SemiSyncScheduler(self.job_steps, self.concurrency)
        # The boost of Ruan et al. 2021 ends within three updates, so momentum and averaging would smooth it away.
        boost = NewDeviceBoost(initial_extra_weight=4, decay_update_count=20)
        unclipped_weight = ProductWeight((RoundWeight(self.short_job_exponent), AnomalyWeight(boost)))
        return Recipe(
            select=scheduler.select_devices,
            steps=scheduler.compute_step_count,
            local=scheduler.configure_plan,
            ready=scheduler.should_aggregate,
            schedule=InverseTimeDecay(half_life_rounds=120, restart_warmup_rounds=20),
            weigh=NormClippedWeight(unclipped_weight, max_norm_ratio=3.0),
            combine=MeanDelta(divide_by="excess"),
            optimise=RestartingNesterov(self.momentum, self.server_rate),
            serve=ExponentialMovingAverage(self.averaging, rejoin_weight_boost=0.5),
            compression=CompressionConfig(upload="quantised", download="patch", coarseness=1.5),
        )
