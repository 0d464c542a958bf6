"""The options with which a device adapts a model, both for its own use and within a meta-learning job."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from coordinator.methods.fine_tuning import FineTuner
from coordinator.methods.preset import Preset
from fleet_protocol.meta_learning import HESSIAN_OPTION, INNER_RATE_OPTION, INNER_STEPS_OPTION
from fleet_protocol.plans import TrainingPlan

MetaGradientOrder = Literal["first-order", "hessian-free"]


class AdaptationPreset(Preset):
    """The options of every method whose devices fine-tune the served model."""

    adapt_steps: PositiveInt = 30
    adapt_rate: PositiveFloat | None = None

    @property
    def _fine_tuner(self) -> FineTuner:
        return FineTuner(self.adapt_steps, self.adapt_rate)


class MetaLearningPreset(AdaptationPreset):
    """The options of every method that minimises the loss after adaptation."""

    order: MetaGradientOrder = "hessian-free"
    inner_steps: Annotated[int, Field(ge=1, le=10)] = 1
    """A device holds a copy of the weights for each inner step."""

    def _build_procedure_options(self, plan: TrainingPlan) -> dict[str, float]:
        return {
            INNER_RATE_OPTION: self._fine_tuner.resolve_learning_rate(plan),
            INNER_STEPS_OPTION: float(self.inner_steps),
            HESSIAN_OPTION: float(self.order == "hessian-free"),
        }
