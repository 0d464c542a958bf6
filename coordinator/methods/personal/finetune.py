"""The personalisation methods that aggregate as the default method does."""

from dataclasses import replace

from coordinator.methods.default import DefaultPreset
from coordinator.methods.personal.adaptation import AdaptationPreset, MetaGradientOrder, MetaLearningPreset
from coordinator.methods.recipe import Recipe, RunContext
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan


class FineTunePreset(AdaptationPreset, DefaultPreset):
    """default, with each device fine-tuning the served model for its own use."""

    last_layer: bool = False

    def recipe(self) -> Recipe:
        return replace(super().recipe(), personalise=replace(self._fine_tuner, last_layer_only=self.last_layer))


class PerFedAvg(MetaLearningPreset, DefaultPreset):
    """finetune with local steps that minimise the loss after adaptation (Fallah et al. 2020)."""

    order: MetaGradientOrder = "first-order"

    def recipe(self) -> Recipe:
        base_recipe = super().recipe()

        def configure_plan(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
            changes = {"procedure": "per-fedavg", "options": self._build_procedure_options(plan)}
            return base_recipe.local(plan, device, run).model_copy(update=changes)

        return replace(base_recipe, local=configure_plan, personalise=self._fine_tuner)
