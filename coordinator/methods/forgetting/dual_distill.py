"""Distillation from two teachers on each device, with no extra traffic."""

from dataclasses import replace

from pydantic import NonNegativeFloat, PositiveFloat

from coordinator.methods.default import DefaultPreset
from coordinator.methods.recipe import Recipe, RunContext
from coordinator.state.builtin_keys import DEVICE_NOTE_KEYS
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan

_FIRST_ERA_KEY = DEVICE_NOTE_KEYS.reserve("first_era")


class DualDistill(DefaultPreset):
    """default, with distillation from the received model and from the one at the device's last data change."""

    received_weight: NonNegativeFloat = 1.0
    earlier_weight: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 1.0

    def recipe(self) -> Recipe:
        base_recipe = super().recipe()

        def configure_plan(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
            options = {
                "received": self.received_weight,
                "earlier": self.earlier_weight,
                "temperature": self.temperature,
                "era": device.era,
                # The model has never trained on data that was replaced before the device's first job.
                "first_era": device.builtin_notes.setdefault(_FIRST_ERA_KEY, device.era),
            }
            changes = {"procedure": "dual-distill", "options": options}
            return base_recipe.local(plan, device, run).model_copy(update=changes)

        return replace(base_recipe, local=configure_plan, abilities=frozenset({"steering"}))
