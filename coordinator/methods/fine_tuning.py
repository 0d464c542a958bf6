"""Personalisation by fine-tuning on a device's own samples."""

from dataclasses import dataclass
from typing import Any

from coordinator.methods.recipe import RunContext, Tailoring
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan

PLAIN_SGD_OVERRIDES: dict[str, Any] = {"optimiser": "sgd", "momentum": 0.0, "weight_decay": 0.0, "proximal": 0.0}

_TRAINING_RATE_FRACTION = 0.4
_LEARNING_RATE_AFTER_ADAM = 0.02
"""A learning rate for Adam gives no indication of a suitable one for SGD."""


@dataclass(frozen=True)
class FineTuner:
    """Fine-tunes the served model by plain SGD."""

    step_count: int
    learning_rate: float | None = None
    last_layer_only: bool = False

    def __call__(self, plan: TrainingPlan, device: Device, run: RunContext) -> Tailoring:
        changes = {"procedure": "adapt", "steps": self.step_count, "learning_rate": self.resolve_learning_rate(plan)}
        if self.last_layer_only:
            changes["first_tensor"] = run.spec.find_first_trained_tensor(0)
        return Tailoring(plan=plan.model_copy(update=PLAIN_SGD_OVERRIDES | changes))

    def resolve_learning_rate(self, plan: TrainingPlan) -> float:
        if self.learning_rate:
            return self.learning_rate
        return _LEARNING_RATE_AFTER_ADAM if plan.optimiser == "adam" else _TRAINING_RATE_FRACTION * plan.learning_rate
