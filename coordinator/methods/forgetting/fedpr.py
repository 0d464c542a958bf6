"""FedPR: prompts on a frozen backbone are updated only in the approximate null space of the global prompts."""

from dataclasses import dataclass, replace

from coordinator.methods.default import DefaultPreset
from coordinator.methods.preset import PositiveFraction
from coordinator.methods.recipe import Recipe, RunContext
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan
from model_runtime.spec import ModelSpec, Vector
from model_runtime.subspaces import PromptProjector, find_prompt_tensors


@dataclass(frozen=True)
class PromptProjection:
    """Projects the whole server step, because stale deltas and momentum were projected for older prompts."""

    null_space_fraction: float

    def __call__(self, weights: Vector, run: RunContext) -> Vector:
        weights = weights.copy()
        PromptProjector(run.weights, run.spec, self.get_null_space_fraction(run)).project_in_place(weights, run.weights)
        return weights

    def get_null_space_fraction(self, run: RunContext) -> float:
        """Return 1 for version 0, whose prompts are untrained and need no protection."""
        return self.null_space_fraction if run.version else 1.0

    def model_conflict(self, spec: ModelSpec) -> str | None:
        if find_prompt_tensors(spec):
            return None
        return (
            'fedpr trains prompts, and this model has none. Give it a trainable parameter with "prompt" in its name '
            'and the shape (..., tokens, width), and freeze its backbone with [model] freeze; or choose "null-space"'
        )


class FedPr(DefaultPreset):
    """default for prompts on a frozen backbone, updated in the global prompts' null space (Feng et al. 2023)."""

    free_share: PositiveFraction = 0.8

    def recipe(self) -> Recipe:
        base_recipe = super().recipe()
        projection = PromptProjection(self.free_share)

        def configure_plan(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
            changes = {"procedure": "fedpr", "options": {"free_share": projection.get_null_space_fraction(run)}}
            return base_recipe.local(plan, device, run).model_copy(update=changes)

        return replace(base_recipe, local=configure_plan, refine=projection)
