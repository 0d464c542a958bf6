"""FedDC: control variates, and a drift vector for each device that penalises its loss and is added to the average.

The coordinator stores both vectors. A device receives one correction with its job, and stores or uploads nothing extra.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, PositiveFloat

from coordinator.methods.deadline import RoundDeadline
from coordinator.methods.device_vector_table import DeviceVectorTable
from coordinator.methods.pacing import reject_if_stale
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.scaffold import CONTROL_VARIATES, ControlVariateMean
from coordinator.methods.synchronous import FedAvg
from coordinator.state.fleet import Device
from fleet_protocol.plans import GRADIENT_CORRECTION_KEY, TrainingPlan
from model_runtime.spec import Vector

DEVICE_DRIFTS = DeviceVectorTable("drifts", is_sample_weighted=True)
"""The sum of each device's deltas."""


@dataclass(frozen=True)
class DriftCorrectedMean(ControlVariateMean):
    """Implements a recipe's `attach` and `combine` parts.

    The penalty's gradient is `penalty_coefficient * (local_weights - global_weights + drift)`. The plan's proximal term
    supplies the first difference, and the attached correction supplies the drift, which is constant during a job.
    """

    penalty_coefficient: float = 0.1

    def build_attachments(self, device: Device, run: RunContext) -> Mapping[str, Vector]:
        correction = (
            CONTROL_VARIATES.compute_mean(run)
            - CONTROL_VARIATES.get_vector(device.name, run)
            + self.penalty_coefficient * DEVICE_DRIFTS.get_vector(device.name, run)
        )
        return {GRADIENT_CORRECTION_KEY: correction} if correction.any() else {}

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        drift = DEVICE_DRIFTS.get_vector(update.device, run)
        # The new control variate includes the penalty's gradient, so only the rest of the correction is subtracted.
        variate_correction = update.attached.get(GRADIENT_CORRECTION_KEY, 0) - self.penalty_coefficient * drift
        super().fold(replace(update, attached={GRADIENT_CORRECTION_KEY: variate_correction}), weight, run)
        DEVICE_DRIFTS.store_for_update(update, drift + update.delta, run)

    def direction(self, run: RunContext) -> Vector:
        return super().direction(run) + DEVICE_DRIFTS.compute_mean(run)

    def conflict(self, recipe: Recipe) -> str | None:
        if recipe.admit is reject_if_stale:
            return None
        return "feddc diverges on stale updates, so admit must be reject_if_stale"

    def plan_conflict(self, plan: TrainingPlan) -> str | None:
        if plan.proximal:
            return "feddc has a proximal term of its own; remove [training] proximal, and set [method] penalty"
        return super().plan_conflict(plan)


class FedDc(FedAvg):
    """scaffold that also tracks each device's drift, and adds the mean drift to each round (Gao et al. 2022)."""

    penalty: PositiveFloat = 0.1
    patience: Annotated[float, Field(ge=1)] = 3.0

    def recipe(self) -> Recipe:
        combiner = DriftCorrectedMean(self._divide_by, self.penalty)
        add_deadline = RoundDeadline(self.patience)

        def configure_plan(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
            return add_deadline(plan, device, run).model_copy(update={"proximal": self.penalty})

        return replace(super().recipe(), local=configure_plan, attach=combiner.build_attachments, combine=combiner)
