"""Sageflow: models are scored on a small public set, averaged within groups of equal staleness, then across groups."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from coordinator.methods.combiners import (
    WeightNormalizedCombiner,
    accumulate_weighted_sum,
    iter_segments,
    reject_if_base_evicted,
)
from coordinator.methods.context_helpers import get_base_weights
from coordinator.methods.fedfix import FixedIntervalTrigger, OncePerIntervalSelection
from coordinator.methods.pacing import DEFAULT_JOB_STEPS
from coordinator.methods.preset import PositiveFraction, Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, DEVICE_NOTE_KEYS, RUN_NOTE_KEYS
from model_runtime.spec import Vector

_MIN_LOSS = 1e-3
_ENTROPY_MARGIN = 0.25
"""The entropy limit is at least this fraction of the way from the latest version's entropy to the maximum."""

_VERSION_ENTROPY_KEY = RUN_NOTE_KEYS.reserve("entropy")
_PUBLIC_LOSS_KEY = DEVICE_NOTE_KEYS.reserve("public_loss")
_STALENESS_SUM_PREFIX = ARRAY_KEYS.reserve("staleness_sum/")


@dataclass(frozen=True)
class EntropyFilter:
    """Rejects a model whose predictions on the public set have high entropy, and records an admitted model's loss.

    While the latest version has high entropy, so does every honest model, and the limit is raised.
    """

    max_entropy: float
    needs_public_set: ClassVar[bool] = True

    def __call__(self, update: ClientUpdate, run: RunContext) -> str | None:
        rejection_reason = reject_if_base_evicted(update, run)
        if rejection_reason or run.score_on_public is None:
            return rejection_reason
        scored_version, version_entropy = run.builtin_notes.get(_VERSION_ENTROPY_KEY, (None, 0.0))
        if scored_version != run.version:
            version_entropy = run.score_on_public(run.weights, None).entropy
            run.builtin_notes[_VERSION_ENTROPY_KEY] = [run.version, version_entropy]
        score = run.score_on_public(get_base_weights(update, run) + update.delta, update.statistics)
        if not math.isfinite(score.loss + score.entropy):
            return "its model's loss on the public set is not finite"
        if score.entropy >= max(self.max_entropy, version_entropy + _ENTROPY_MARGIN * (1 - version_entropy)):
            return f"its model is too unsure of the public set, with an entropy of {score.entropy:.2f}"
        run.fleet.devices[update.device].builtin_notes[_PUBLIC_LOSS_KEY] = score.loss
        return None


@dataclass(frozen=True)
class PublicLossWeight:
    """Returns `samples / loss ** loss_exponent`, for the loss that `EntropyFilter` recorded."""

    loss_exponent: float

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        loss = run.fleet.devices[update.device].builtin_notes.get(_PUBLIC_LOSS_KEY, 1.0)
        return update.samples * float(np.power(max(_MIN_LOSS, loss), -self.loss_exponent))


@dataclass(frozen=True)
class StalenessGroupedMean(WeightNormalizedCombiner):
    """Averages the models of each staleness, then the groups by `samples / (1 + staleness) ** staleness_exponent`."""

    staleness_exponent: float

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        difference = get_base_weights(update, run) + update.delta - run.weights
        difference[: update.offset] = 0
        accumulate_weighted_sum(run, f"{_STALENESS_SUM_PREFIX}{update.staleness}", weight, difference)

    def direction(self, run: RunContext) -> Vector:
        direction = np.zeros_like(run.weights)
        total_weights = np.zeros_like(run.weights)
        for staleness in sorted({entry.staleness for entry in run.buffer}):
            group_sum = run.builtin_arrays.pop(f"{_STALENESS_SUM_PREFIX}{staleness}")
            group = [entry for entry in run.buffer if entry.staleness == staleness]
            for segment in iter_segments((entry.offset for entry in group), group_sum.size):
                entries = [entry for entry in group if entry.offset <= segment.start]
                group_weight = sum(entry.samples for entry in entries) / (1 + staleness) ** self.staleness_exponent
                direction[segment] += group_weight / self.divisor(entries) * group_sum[segment]
                total_weights[segment] += group_weight
        return np.divide(direction, total_weights, out=direction, where=total_weights > 0)

    def conflict(self, recipe: Recipe) -> str | None:
        if recipe.admit is reject_if_base_evicted or isinstance(recipe.admit, EntropyFilter):
            return None
        return (
            "StalenessGroupedMean needs each update's base version, "
            "so admit must be EntropyFilter or reject_if_base_evicted"
        )


@dataclass(frozen=True)
class StepDecaySgd:
    learning_rate: float
    halving_interval_versions: int | None

    def __call__(self, direction: Vector, run: RunContext) -> Vector:
        halving_count = run.version // self.halving_interval_versions if self.halving_interval_versions else 0
        return run.weights + math.ldexp(self.learning_rate, -halving_count) * direction


class Sageflow(Preset):
    """Groups models by staleness, and filters and weighs them on a small public set (Park et al. 2021)."""

    concurrency: PositiveInt = 100
    interval_seconds: PositiveFloat | None = None
    max_entropy: PositiveFraction = 0.43
    loss_exponent: NonNegativeFloat = 1.0
    exponent: NonNegativeFloat = 0.5
    mixing: PositiveFraction = 1.0
    halve_every: PositiveInt | None = None

    def recipe(self) -> Recipe:
        return Recipe(
            select=OncePerIntervalSelection(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            admit=EntropyFilter(self.max_entropy),
            weigh=PublicLossWeight(self.loss_exponent),
            ready=FixedIntervalTrigger(self.interval_seconds),
            combine=StalenessGroupedMean(self.exponent),
            optimise=StepDecaySgd(self.mixing, self.halve_every),
        )
