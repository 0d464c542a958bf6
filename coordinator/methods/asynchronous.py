"""Asynchronous methods, which keep devices training and aggregate after a fixed number of updates."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from coordinator.methods.adaptive_optimisers import DelayedAmsGrad
from coordinator.methods.combiners import MeanDelta, ModelInterpolation, reject_if_base_evicted
from coordinator.methods.optimisers import ProximalTerm, ServerSgd
from coordinator.methods.pacing import (
    DEFAULT_JOB_STEPS,
    BufferSizeTrigger,
    CappedBufferSizeTrigger,
    FixedConcurrency,
    clamp_to_online_count,
)
from coordinator.methods.preset import DecayFactor, PositiveFraction, Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, WeightFunction
from coordinator.methods.weighting import ConstantWeight, HingeStalenessWeight, PolynomialStalenessWeight


@dataclass(frozen=True)
class DelayAdaptiveWeight:
    """Returns 1 / C for C training devices, or 1 / (C * staleness) if the staleness exceeds C, which is its mean."""

    concurrency: int

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        concurrency = clamp_to_online_count(self.concurrency, run)
        return 1 / concurrency / (update.staleness if update.staleness > concurrency else 1)


class FedAsync(Preset):
    """Interpolates towards each device's model on arrival, with a discount for staleness (Xie et al. 2019)."""

    concurrency: PositiveInt = 100
    mixing: PositiveFraction = 0.6
    staleness: Literal["constant", "polynomial", "hinge"] = "polynomial"
    exponent: NonNegativeFloat = 0.5
    slope: NonNegativeFloat = 10.0
    grace: NonNegativeInt = 4
    proximal: NonNegativeFloat = 0.005

    def recipe(self) -> Recipe:
        weight_functions: dict[str, WeightFunction] = {
            "constant": ConstantWeight(self.mixing),
            "polynomial": PolynomialStalenessWeight(self.exponent, self.mixing),
            "hinge": HingeStalenessWeight(self.slope, self.grace, self.mixing),
        }
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            local=ProximalTerm(self.proximal),
            admit=reject_if_base_evicted,
            weigh=weight_functions[self.staleness],
            ready=BufferSizeTrigger(1),
            combine=ModelInterpolation(),
            optimise=ServerSgd(),
        )


class FedBuff(Preset):
    """Steps on each full buffer of deltas, discounting stale ones (Nguyen et al. 2022)."""

    concurrency: PositiveInt = 100
    buffer_size: PositiveInt = 10
    server_rate: PositiveFloat = 1.0
    exponent: NonNegativeFloat = 0.5

    def recipe(self) -> Recipe:
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            weigh=PolynomialStalenessWeight(self.exponent),
            ready=BufferSizeTrigger(self.buffer_size),
            combine=MeanDelta(divide_by="count"),
            optimise=ServerSgd(self.server_rate),
        )


class DelayAdaptive(Preset):
    """Steps on each update, and divides an unusually stale one by its staleness (Koloskova et al. 2022)."""

    concurrency: PositiveInt = 100
    server_rate: PositiveFloat = 1.0

    def recipe(self) -> Recipe:
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            weigh=DelayAdaptiveWeight(self.concurrency),
            ready=BufferSizeTrigger(1),
            combine=MeanDelta(divide_by="count"),
            optimise=ServerSgd(self.server_rate),
        )


class Fadas(Preset):
    """Applies AMSGrad to each buffer of updates, with a smaller step if one is very stale (Wang et al. 2024)."""

    concurrency: PositiveInt = 25
    buffer_size: PositiveInt = 5
    server_rate: PositiveFloat = 0.01
    beta1: DecayFactor = 0.9
    beta2: DecayFactor = 0.99
    epsilon: PositiveFloat = 1e-8
    grace: NonNegativeInt = 10

    def recipe(self) -> Recipe:
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            weigh=ConstantWeight(),
            ready=CappedBufferSizeTrigger(self.buffer_size),
            combine=MeanDelta(divide_by="count"),
            optimise=DelayedAmsGrad(self.server_rate, self.beta1, self.beta2, self.epsilon, self.grace),
        )
