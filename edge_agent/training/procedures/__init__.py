"""Defines and loads training procedures. A procedure yields each step's loss, so that its caller can stop it.

Every procedure except `supervised` is the `PROCEDURE` of the module with its name, and is imported on first use. These
module names are therefore wire values.
"""

import importlib.util
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from edge_agent.training.optimisers import create_optimiser_step
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import GRADIENT_CORRECTION_KEY, START_WEIGHTS_KEY, TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.graph_trainer import GraphTrainer
from model_runtime.spec import ModelSpec, Vector


class Trainer(Protocol):
    """A model that computes the gradient of its loss at its current `weights`."""

    spec: ModelSpec
    weights: Vector
    gradient: Vector

    def compute_gradient(self, x: Array, y: Array, rng: np.random.Generator) -> float: ...


@dataclass(frozen=True)
class ProcedureContext:
    """The state of a job. The trainer holds the weights after `completed_step_count` steps from `base_weights`."""

    base_weights: Vector
    global_weights: Vector
    """The weights of the job's model version.

    They equal `base_weights`, unless the job has start weights or trains a local model.
    """
    completed_step_count: int = 0
    attachments: Mapping[str, Vector] = field(default_factory=dict)
    client_state: dict[str, Vector] = field(default_factory=dict)
    """Flat vectors that persist between jobs until a rollback or a new run. Replace a vector; never modify it."""
    returned_vectors: dict[str, Vector] = field(default_factory=dict)
    """The procedure must add each vector that `plan.returns` names."""
    era: int = 0
    """The number of times that the device's data has been mostly replaced."""
    min_samples: int = 1
    """Anything that leaves the device must be computed from at least this many samples."""


GradientFunction = Callable[[Trainer, Samples, Array, np.random.Generator], float]
"""Sets the trainer's gradient for the samples at the given indices, and returns their loss."""
StepGenerator = Callable[[Trainer, Samples, TrainingPlan, ProcedureContext], Iterator[float]]


@dataclass(frozen=True)
class TrainingProcedure:
    run_steps: StepGenerator
    finish_job: Callable[[Trainer, Samples, TrainingPlan, ProcedureContext], None] = lambda *_: None
    """Runs after the last step, even after an early stop. `completed_step_count` then includes every step."""
    supported_attachments: tuple[str, ...] = ()
    supported_options: tuple[str, ...] = ()
    """A job with any other attachment or option is declined, since ignoring it would change the method."""
    estimate_step_cost: Callable[[TrainingPlan], float] = lambda _: 1.0
    """Returns the cost of a step relative to a supervised step. It sets the speed of emulated devices."""
    is_resumable: bool = True
    """A checkpoint holds only the weights, so a procedure with more state must restart its job."""


def generate_shuffled_batches(
    sample_count: int, batch_size: int, rng: np.random.Generator, min_batch_size: int = 1
) -> Iterator[Array]:
    """Yield batches of indices indefinitely. An epoch's last batch repeats rows if needed to reach `min_batch_size`.

    The loss is a batch mean, so the gradient of a batch of one or two samples would be identifiable in the update.
    """
    last_start = max(0, sample_count - min(min_batch_size, batch_size))
    while True:
        permutation = rng.permutation(sample_count)
        for start in range(0, sample_count, batch_size):
            yield permutation[min(start, last_start) : start + batch_size]


def count_min_steps(plan: TrainingPlan, min_samples: int) -> int:
    """Return the number of steps of `plan` that it takes to use `min_samples` samples."""
    return -(-min_samples // plan.batch_size)


def compute_batch_gradient(trainer: Trainer, samples: Samples, indices: Array, rng: np.random.Generator) -> float:
    if isinstance(trainer, GraphTrainer):  # With a cached backbone, it need not read the rows.
        return trainer.compute_gradient_for_rows(samples, indices, rng)
    return trainer.compute_gradient(*samples.get_batch(indices, trainer.spec.data), rng)


def run_supervised_steps(
    trainer: Trainer,
    samples: Samples,
    plan: TrainingPlan,
    context: ProcedureContext | None = None,
    compute_gradient: GradientFunction = compute_batch_gradient,
) -> Iterator[float]:
    """Yield each step's loss. For another loss, pass a `compute_gradient` that sets `trainer.gradient` for a batch."""
    context = context or ProcedureContext(trainer.weights, trainer.weights)
    batch_rng, noise_rng = map(np.random.default_rng, np.random.SeedSequence(plan.seed).spawn(2))
    trained_slice = trainer.spec.get_trained_slice(plan.first_tensor)
    step = create_optimiser_step(plan, trainer.weights[trained_slice], context.base_weights[trained_slice])
    gradient = trainer.gradient[trained_slice]
    batches = generate_shuffled_batches(len(samples), plan.batch_size, batch_rng, context.min_samples)
    for indices in itertools.islice(batches, context.completed_step_count, plan.steps):
        loss = compute_gradient(trainer, samples, indices, noise_rng)
        if GRADIENT_CORRECTION_KEY in context.attachments:
            gradient += context.attachments[GRADIENT_CORRECTION_KEY][trained_slice]
        step(gradient)
        yield loss


LOADED_PROCEDURES = {
    "supervised": TrainingProcedure(run_supervised_steps, supported_attachments=(GRADIENT_CORRECTION_KEY,))
}
"""The procedures that have been imported, by name."""


def load_procedure(plan: TrainingPlan) -> TrainingProcedure:
    """Return the procedure of `plan`. Raise `CoveyError` unless this agent supports everything in `plan`."""
    name = plan.procedure
    module_name = f"{__name__}.{name.replace('-', '_')}"
    if name not in LOADED_PROCEDURES and re.fullmatch("[a-z][a-z-]*", name) and importlib.util.find_spec(module_name):
        LOADED_PROCEDURES[name] = importlib.import_module(module_name).PROCEDURE
    if (procedure := LOADED_PROCEDURES.get(name)) is None:
        raise CoveyError(f"this agent lacks the procedure {name!r}; upgrade it")
    unsupported_names = set(plan.attached or ()) - {START_WEIGHTS_KEY, *procedure.supported_attachments}
    unsupported_names |= set(plan.options or ()) - set(procedure.supported_options)
    if unsupported_names:
        raise CoveyError(f"this agent's procedure {name!r} does not support {', '.join(sorted(unsupported_names))}")
    return procedure


def estimate_step_cost(plan: TrainingPlan) -> float:
    try:
        return load_procedure(plan).estimate_step_cost(plan)
    except CoveyError:
        return 1.0  # The job will be declined.
