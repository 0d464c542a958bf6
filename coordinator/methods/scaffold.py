"""SCAFFOLD: each device corrects its gradients by the difference between the fleet's control variate and its own.

The coordinator stores every control variate and derives a new one from each delta, so a device stores and uploads
nothing extra.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.device_vector_table import DeviceVectorTable
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import DEFAULT_JOB_STEPS, BufferSizeTrigger, FixedConcurrency, clamp_to_online_count
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.synchronous import FedAvg
from coordinator.methods.weighting import PolynomialStalenessWeight, ProductWeight
from coordinator.state.fleet import Device
from fleet_protocol.plans import GRADIENT_CORRECTION_KEY, TrainingPlan
from model_runtime.spec import Vector

CONTROL_VARIATES = DeviceVectorTable("variates", is_sample_weighted=True)


def compute_drift_correction(device: Device, run: RunContext) -> Mapping[str, Vector]:
    correction = CONTROL_VARIATES.compute_mean(run) - CONTROL_VARIATES.get_vector(device.name, run)
    return {GRADIENT_CORRECTION_KEY: correction} if correction.any() else {}


class ControlVariateMean(MeanDelta):
    """Averages the deltas, and stores each job's mean gradient, unweighted, as its device's control variate."""

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        super().fold(update, weight, run)
        mean_gradient = update.delta / (-update.learning_rate * update.effective_steps)
        if GRADIENT_CORRECTION_KEY in update.attached:
            mean_gradient = mean_gradient - update.attached[GRADIENT_CORRECTION_KEY]
        CONTROL_VARIATES.store_for_update(update, mean_gradient, run)

    def plan_conflict(self, plan: TrainingPlan) -> str | None:
        if plan.optimiser != "sgd":
            return 'control variates are derived from deltas, which requires [training] optimiser = "sgd"'
        if plan.upload and plan.upload.top_k_fraction < 1:
            return 'control variates are derived from whole deltas; set [compression] upload = "quantised" or "exact"'
        return None


@dataclass(frozen=True)
class InverseSqrtConcurrencyWeight:
    """Returns 1 / sqrt(C) for C training devices. With the default staleness discount, C weights sum to about 1."""

    concurrency: int

    def __call__(self, update: ClientUpdate, run: RunContext) -> float:
        return float(clamp_to_online_count(self.concurrency, run) ** -0.5)


class Scaffold(FedAvg):
    """fedavg with each device's drift corrected by control variates (Karimireddy et al. 2020)."""

    server_rate: PositiveFloat = 1.0

    def recipe(self) -> Recipe:
        return replace(
            super().recipe(),
            attach=compute_drift_correction,
            combine=ControlVariateMean(self._divide_by),
            optimise=ServerSgd(self.server_rate),
        )


class ScaffoldAsync(Preset):
    """scaffold that steps on each update. Staleness discounts the step, but not the control variate."""

    concurrency: PositiveInt = 100
    server_rate: PositiveFloat = 1.0
    exponent: NonNegativeFloat = 0.5

    def recipe(self) -> Recipe:
        weight_factors = (PolynomialStalenessWeight(self.exponent), InverseSqrtConcurrencyWeight(self.concurrency))
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=DEFAULT_JOB_STEPS,
            attach=compute_drift_correction,
            weigh=ProductWeight(weight_factors),
            ready=BufferSizeTrigger(1),
            combine=ControlVariateMean(divide_by="count"),
            optimise=ServerSgd(self.server_rate),
        )
