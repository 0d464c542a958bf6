"""Methods whose devices exchange only their outputs on a public set, and so need not share an architecture."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from coordinator.methods.mixed.consensus import ConsensusDistillation
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import CappedBufferSizeTrigger, FixedConcurrency, FixedStepCount
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import Recipe, RunContext
from coordinator.methods.weighting import ConstantWeight
from coordinator.state.fleet import Device
from fleet_protocol.disclosures import PUBLIC_OUTPUTS
from fleet_protocol.plans import TrainingPlan

_JOB_STEP_COUNT = 100
"""A job is long enough to amortise the pass over the public set at its end."""
_ADAM_OVERRIDES = {"optimiser": "adam", "learning_rate": 0.001, "momentum": 0.0}
_COORDINATOR_OPTION_NAMES = {"concurrency", "public_samples", "distil_steps"}
"""All other options are sent to the device's procedure."""


class _PublicSetPreset(Preset):
    concurrency: PositiveInt = 100
    public_samples: Annotated[int, Field(ge=8)] = 2000
    distil_steps: NonNegativeInt = 50
    warm_up_steps: NonNegativeInt = 200
    public_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    strength: PositiveFloat = 1.0

    def _build_recipe(self, procedure: str, *, should_average_probabilities: bool) -> Recipe:
        options = self.model_dump(exclude=_COORDINATOR_OPTION_NAMES)
        consensus = ConsensusDistillation(
            procedure, options, should_average_probabilities, self.public_samples, self.distil_steps
        )
        return Recipe(
            select=FixedConcurrency(self.concurrency),
            steps=FixedStepCount(_JOB_STEP_COUNT),
            local=consensus.configure_plan,
            attach=consensus.build_attachments,
            weigh=ConstantWeight(),
            ready=CappedBufferSizeTrigger(self.concurrency),
            combine=consensus,
            optimise=ServerSgd(),
            own_models=True,
            abilities=frozenset({"steering"}),
            disclosures=(PUBLIC_OUTPUTS,),
        )


class MutualKl(_PublicSetPreset):
    """Trains local models of any architecture to match peers' predictions on a public set (Fang and Ye 2022)."""

    temperature: PositiveFloat = 1.0

    def recipe(self) -> Recipe:
        return self._build_recipe("mutual-kl", should_average_probabilities=True)


class Fccl(_PublicSetPreset):
    """Trains local models of any architecture to correlate their logits on a public set (Huang et al. 2022)."""

    public_batch: Annotated[int, Field(ge=8)] = 64
    off_diagonal: NonNegativeFloat = 0.0051
    last_teacher: NonNegativeFloat = 1.0
    own_teacher: NonNegativeFloat = 1.0

    def recipe(self) -> Recipe:
        base_recipe = self._build_recipe("fccl", should_average_probabilities=False)

        def configure_plan(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
            # The correlation's gradient grows as the logits' variance shrinks, so some models diverge under SGD.
            adam_plan = plan if plan.optimiser == "adam" else plan.model_copy(update=_ADAM_OVERRIDES)
            return base_recipe.local(adam_plan, device, run)

        notice = 'fccl trains with Adam, at a rate of 0.001 unless [training] has optimiser = "adam" and another rate'
        return replace(base_recipe, local=configure_plan, notices=(notice,))
