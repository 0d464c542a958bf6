"""Weight divergence (Zhao et al. 2018): the distance between one federated round and centralised training."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey.splits.skew_metrics import concatenate_samples
from edge_agent.training.procedures import Trainer, run_supervised_steps
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Array, Samples
from model_runtime.spec import Vector


@dataclass(frozen=True)
class WeightDivergence:
    """The relative distance ||federated - central|| / ||central||."""

    overall: float
    by_layer: dict[str, float | None]
    """The ratio for each trainable tensor, or `None` if centralised training leaves the tensor at zero."""


def compute_weight_divergence(
    trainer: Trainer, initial_weights: Vector, device_samples: Sequence[Samples], plan: TrainingPlan
) -> WeightDivergence | None:
    """Return the divergence after `plan`, or `None` if training overflows or leaves every weight at zero.

    One centralised step uses as many samples as one step on all devices together.
    """

    def train_weights(samples: Samples, plan: TrainingPlan) -> Array:
        trainer.weights[:] = initial_weights
        deque(run_supervised_steps(trainer, samples, plan), maxlen=0)
        return trainer.weights.astype(np.float64)

    pooled = concatenate_samples(device_samples)
    federated = np.zeros(len(initial_weights))
    with np.errstate(all="ignore"):
        central = train_weights(pooled, plan.model_copy(update={"batch_size": plan.batch_size * len(device_samples)}))
        for index, samples in enumerate(device_samples):
            device_plan = plan.model_copy(update={"seed": plan.seed + index})
            federated += len(samples) / len(pooled) * train_weights(samples, device_plan)
    if not (np.isfinite(central).all() and np.isfinite(federated).all()):
        return None
    spec = trainer.spec
    overall = _compute_relative_distance(federated[: spec.trainable_size], central[: spec.trainable_size])
    federated_tensors = spec.get_tensor_views(federated.astype(np.float32))
    central_tensors = spec.get_tensor_views(central.astype(np.float32))
    by_layer = {
        tensor.name: _compute_relative_distance(federated_tensors[tensor.name], central_tensors[tensor.name])
        for tensor in spec.trainable
    }
    return None if overall is None else WeightDivergence(overall, by_layer)


def _compute_relative_distance(federated: Array, central: Array) -> float | None:
    central_norm = np.linalg.norm(central.astype(np.float64))
    return float(np.linalg.norm(federated.astype(np.float64) - central) / central_norm) if central_norm else None
