"""FedMeta (Chen et al. 2018): each device uploads one meta-gradient, and the coordinator takes an Adam step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from coordinator.methods.adaptive_optimisers import ServerAdam
from coordinator.methods.combiners import MeanDelta, accumulate_weighted_sum
from coordinator.methods.context_helpers import open_array_scope
from coordinator.methods.custom_parts import find_combine_conflict
from coordinator.methods.fine_tuning import PLAIN_SGD_OVERRIDES, FineTuner
from coordinator.methods.optimisers import ExponentialMovingAverage
from coordinator.methods.pacing import CappedBufferSizeTrigger, FixedConcurrency, FixedStepCount
from coordinator.methods.personal.adaptation import MetaLearningPreset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, Tailoring
from coordinator.methods.weighting import PolynomialStalenessWeight
from coordinator.state.builtin_keys import ARRAY_KEYS, DELTA_SUM_KEY
from coordinator.state.fleet import Device
from fleet_protocol.meta_learning import LEARNED_RATES_KEY, RATES_GRADIENT_KEY
from fleet_protocol.plans import TrainingPlan
from model_runtime.spec import Vector

_SUPPORT_QUERY_PAIR_COUNT = 2
_UNADAPTED_MODEL_NOTICE = (
    "this method's global model is a starting point, and may never reach [stop] accuracy; "
    "end the run by versions, steps or seconds"
)
_RATES_KEY = ARRAY_KEYS.reserve(LEARNED_RATES_KEY)
_RATES_SCOPE_PREFIX = ARRAY_KEYS.reserve("rates_")


def get_learned_rate_attachments(device: Device, run: RunContext) -> Mapping[str, Vector]:
    return {LEARNED_RATES_KEY: run.builtin_arrays[_RATES_KEY]} if _RATES_KEY in run.builtin_arrays else {}


@dataclass(frozen=True, kw_only=True)
class MetaSgdMean(MeanDelta):
    """Averages the deltas, and updates Meta-SGD's per-weight learning rates from their mean gradient.

    `rate_optimiser` updates the learning rates once in each server step.
    """

    rate_optimiser: ServerAdam

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        super().fold(update, weight, run)
        rate_gradient = np.pad(update.returned[RATES_GRADIENT_KEY], (update.offset, 0))
        accumulate_weighted_sum(run, _RATES_SCOPE_PREFIX + DELTA_SUM_KEY, -weight, rate_gradient)

    def direction(self, run: RunContext) -> Vector:
        rates = run.builtin_arrays.get(_RATES_KEY, np.zeros_like(run.weights))
        # The combiner and the optimiser are reused in a nested run whose weights are the learning rates.
        with open_array_scope(_RATES_SCOPE_PREFIX, run) as arrays:
            rates_run = replace(run, weights=rates, builtin_arrays=arrays)
            run.builtin_arrays[_RATES_KEY] = self.rate_optimiser(super().direction(rates_run), rates_run)
        return super().direction(run)

    def conflict(self, recipe: Recipe) -> str | None:
        return find_combine_conflict(recipe, self, ["local"], "the rates' gradient, which its own local requests")


class LearnedRateFineTuner(FineTuner):
    def __call__(self, plan: TrainingPlan, device: Device, run: RunContext) -> Tailoring:
        return replace(super().__call__(plan, device, run), attached=get_learned_rate_attachments(device, run))


class FedMetaMaml(MetaLearningPreset):
    """Learns an initialisation from which a device adapts in few steps, by MAML (Chen et al. 2018)."""

    concurrency: PositiveInt = 8
    buffer_size: PositiveInt = 4
    server_rate: PositiveFloat = 0.002

    def recipe(self) -> Recipe:
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=FixedStepCount(_SUPPORT_QUERY_PAIR_COUNT),
            local=self._configure_plan,
            weigh=PolynomialStalenessWeight(),
            ready=CappedBufferSizeTrigger(self.buffer_size),
            combine=MeanDelta(),
            optimise=self._server_optimiser,
            serve=ExponentialMovingAverage(),
            personalise=self._fine_tuner,
            notices=(_UNADAPTED_MODEL_NOTICE,),
        )

    def _configure_plan(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        changes = {
            "procedure": "fedmeta",
            "options": self._build_procedure_options(plan),
            # At a learning rate of 1, the delta is the negated meta-gradient.
            "learning_rate": 1.0,
            "weight_decay": plan.weight_decay,
        }
        return plan.model_copy(update=PLAIN_SGD_OVERRIDES | changes)

    @property
    def _server_optimiser(self) -> ServerAdam:
        return ServerAdam(self.server_rate, beta1=0.5, beta2=0.99, epsilon=1e-6)


class FedMetaSgd(FedMetaMaml):
    """fedmeta-maml that also learns an adaptation rate for each weight, by Meta-SGD (Chen et al. 2018)."""

    def recipe(self) -> Recipe:
        return replace(
            super().recipe(),
            attach=get_learned_rate_attachments,
            combine=MetaSgdMean(rate_optimiser=self._server_optimiser),
            personalise=LearnedRateFineTuner(self.adapt_steps, self.adapt_rate),
        )

    def _configure_plan(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        returns = {RATES_GRADIENT_KEY: sum(run.spec.trainable_tensor_sizes[plan.first_tensor :])}
        return super()._configure_plan(plan, device, run).model_copy(update={"returns": returns})
