"""The options of `specialists`, and the assembly of its parts."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.default import DefaultPreset
from coordinator.methods.preset import DecayFactor
from coordinator.methods.recipe import Recipe
from coordinator.methods.specialists.control_variates import GroupControlVariateMean
from coordinator.methods.specialists.gated_distillation import GatedDistillation
from coordinator.methods.specialists.group_assignment import GroupAssigner
from coordinator.methods.specialists.mixing_matrix import GroupMixingMatrix
from coordinator.methods.specialists.similarity import ClassDistributionMetric, SimilarityMetric, UpdateCosineMetric
from coordinator.methods.specialists.training import GroupTrainingStrategy
from fleet_protocol.disclosures import CLASS_COUNTS

_GROUPING_NOTICE = "the coordinator computes which devices are similar, and does not send the groups to any device"
_DISTIL_NOTICE = "distil is experimental; it changes the global model only if its score on the public set is no worse"


class SpecialistsPreset(DefaultPreset):
    """default, with a model for each group of devices whose updates are similar."""

    similarity: Literal["updates", "class-counts"] = "updates"
    cuts: Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=8)] | None = None
    global_every: Annotated[int, Field(ge=2, le=10)] = 4
    adapt_steps: NonNegativeInt = 0
    anchor: DecayFactor = 0.0
    matrix: bool = False
    matrix_temperature: PositiveFloat | None = None
    matrix_rate: NonNegativeFloat = 10.0
    variates: bool = False
    variate_spread: DecayFactor = 0.2
    distil: bool = False

    def recipe(self) -> Recipe:
        base_recipe = super().recipe()
        has_class_counts = self.similarity == CLASS_COUNTS
        similarity: SimilarityMetric = ClassDistributionMetric() if has_class_counts else UpdateCosineMetric()
        temperature = self.matrix_temperature or similarity.temperature
        mixing_matrix = GroupMixingMatrix(temperature, self.matrix_rate) if self.matrix else None
        injects_logit_gradients = bool(self.anchor or self.distil)
        strategy = GroupTrainingStrategy(
            base_recipe,
            GroupControlVariateMean("excess", self.variate_spread) if self.variates else MeanDelta("excess"),
            GroupAssigner(similarity, self.cuts or similarity.cut_heights, mixing_matrix),
            global_round_interval=self.global_every,
            anchor_weight=self.anchor,
            fine_tune_step_count=self.adapt_steps,
            requires_classifier=has_class_counts or injects_logit_gradients,
        )
        return replace(
            base_recipe,
            local=strategy.configure_plan,
            attach=strategy.build_attachments,
            admit=strategy.get_rejection_reason,
            combine=strategy,
            optimise=strategy.apply_server_step,
            refine=GatedDistillation(has_class_counts) if self.distil else base_recipe.refine,
            personalise=strategy.build_personalisation,
            abilities=frozenset(["steering"] if injects_logit_gradients else []),
            disclosures=(CLASS_COUNTS,) if has_class_counts else (),
            notices=(_GROUPING_NOTICE, _DISTIL_NOTICE) if self.distil else (_GROUPING_NOTICE,),
        )
