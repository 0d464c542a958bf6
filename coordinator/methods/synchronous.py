"""Synchronous methods, which aggregate when every device of a round has reported."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveFloat

from coordinator.methods.adaptive_optimisers import ServerAdam, ServerYogi
from coordinator.methods.combiners import MeanDelta, sum_weights
from coordinator.methods.learning_rate_schedules import InverseTimeDecay
from coordinator.methods.optimisers import ProximalTerm, ServerMomentum, ServerSgd
from coordinator.methods.pacing import (
    DEFAULT_JOB_STEPS,
    FixedEpochCount,
    SampleWeightedRoundSelection,
    UniformRoundSelection,
    get_selection_count,
    reject_if_stale,
)
from coordinator.methods.preset import DecayFactor, PositiveFraction, Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, WeightFunction, is_round_complete
from coordinator.methods.weighting import (
    ConstantWeight,
    NewDeviceBoost,
    NormClippedWeight,
    PartialJobWeight,
    ProductWeight,
    compute_complete_job_weight,
    compute_sample_fraction_weight,
    get_sample_count_weight,
)
from coordinator.state.builtin_keys import RUN_NOTE_KEYS
from model_runtime.spec import Vector

_WEIGHTED_STEPS_KEY = RUN_NOTE_KEYS.reserve("weighted_steps")


def compute_relative_sample_weight(update: ClientUpdate, run: RunContext) -> float:
    """Return N * p for N members and the sample fraction p, which is 1 for a member of average size."""
    return len(run.fleet.member_sample_counts) * compute_sample_fraction_weight(update, run)


class StepNormalizedMean(MeanDelta):
    """Averages the deltas per local step and scales by the mean step count, so that more steps add no weight."""

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        super().fold(update, weight / update.effective_steps, run)
        notes = run.builtin_notes
        notes[_WEIGHTED_STEPS_KEY] = notes.get(_WEIGHTED_STEPS_KEY, 0.0) + weight * update.effective_steps

    def direction(self, run: RunContext) -> Vector:
        mean_step_count = float(run.builtin_notes.pop(_WEIGHTED_STEPS_KEY)) / (sum_weights(run.buffer) or 1)
        return mean_step_count * super().direction(run)


class FedAvg(Preset):
    """Averages the updates of each synchronous round by sample count (McMahan et al. 2017)."""

    fraction: PositiveFraction = 1.0
    sampling: Literal["plain", "I", "II"] = "plain"

    def recipe(self) -> Recipe:
        # Schemes I and II are from Li et al. 2019. Their rounds are unbiased for any distribution of sample counts.
        weight_functions: dict[str, WeightFunction] = {
            "plain": get_sample_count_weight,
            "I": get_selection_count,
            "II": compute_relative_sample_weight,
        }
        selection_class = SampleWeightedRoundSelection if self.sampling == "I" else UniformRoundSelection
        return Recipe(
            select=selection_class(self.fraction),
            steps=FixedEpochCount(1),
            admit=reject_if_stale,
            weigh=weight_functions[self.sampling],
            ready=is_round_complete,
            combine=MeanDelta(self._divide_by),
            optimise=ServerSgd(),
        )

    @property
    def _divide_by(self) -> Literal["count", "weight"]:
        return "count" if self.sampling == "II" else "weight"


class FedAvgM(FedAvg):
    """fedavg with momentum on the server (Hsu et al. 2019)."""

    momentum: DecayFactor = 0.9
    server_rate: PositiveFloat = 1.0

    def recipe(self) -> Recipe:
        return replace(super().recipe(), optimise=ServerMomentum(self.momentum, self.server_rate))


class FedProx(FedAvg):
    """fedavg with a proximal term that keeps each device near the round's model (Li et al. 2020)."""

    proximal: PositiveFloat = 0.01

    def recipe(self) -> Recipe:
        return replace(super().recipe(), local=ProximalTerm(self.proximal))


class FedAdam(FedAvg):
    """fedavg with Adam on the server (Reddi et al. 2021)."""

    server_rate: PositiveFloat = 0.01
    beta1: DecayFactor = 0.9
    beta2: DecayFactor = 0.99
    epsilon: PositiveFloat = 0.001

    def recipe(self) -> Recipe:
        return replace(super().recipe(), optimise=ServerAdam(self.server_rate, self.beta1, self.beta2, self.epsilon))


class FedYogi(FedAdam):
    """fedavg with Yogi on the server, whose step size changes more slowly than Adam's (Reddi et al. 2021)."""

    def recipe(self) -> Recipe:
        return replace(super().recipe(), optimise=ServerYogi(self.server_rate, self.beta1, self.beta2, self.epsilon))


class FedNova(FedAvg):
    """fedavg with each update normalised by its number of local steps (Wang et al. 2020)."""

    def recipe(self) -> Recipe:
        return replace(super().recipe(), combine=StepNormalizedMean(self._divide_by))


class FlexiblePreset(Preset):
    """Runs rounds that accept partial jobs, and boosts new devices (Ruan et al. 2021)."""

    scheme: Literal["A", "B", "C"] = "C"

    def recipe(self) -> Recipe:
        scheme_weights: dict[str, WeightFunction] = {
            "A": compute_complete_job_weight,
            "B": ConstantWeight(),
            "C": PartialJobWeight(),
        }
        weight_factors = (compute_sample_fraction_weight, scheme_weights[self.scheme], NewDeviceBoost())
        return replace(
            FedAvg().recipe(),
            steps=DEFAULT_JOB_STEPS,
            schedule=InverseTimeDecay(half_life_rounds=1),
            weigh=NormClippedWeight(ProductWeight(weight_factors)),
            combine=MeanDelta(divide_by="count" if self.scheme == "A" else "nothing"),
        )
