"""Projects each prompt's update away from the principal directions of the global prompt (Feng et al. 2023).

The option `free_share` is the `null_space_fraction` of `PromptProjector`.
"""

from collections.abc import Iterator

from edge_agent.training.procedures import ProcedureContext, Trainer, TrainingProcedure, run_supervised_steps
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples
from model_runtime.subspaces import PromptProjector


def run_steps(trainer: Trainer, samples: Samples, plan: TrainingPlan, context: ProcedureContext) -> Iterator[float]:
    projector = PromptProjector(context.global_weights, trainer.spec, (plan.options or {}).get("free_share", 1.0))
    for loss in run_supervised_steps(trainer, samples, plan, context):
        projector.project_in_place(trainer.weights, context.base_weights)
        yield loss


# The step cost is the default, because the projection costs less than a backbone's first layer on one sample.
PROCEDURE = TrainingProcedure(run_steps, supported_options=("free_share",))
