"""Meta-Backward (Elgabli et al. 2021): devices train separately, then ascend from their optima towards a shared model.

The coordinator stores each device's weights, sends them as a job's initial weights, and projects them onto a shrinking
ball around their mean. After the last backward round, the cycle restarts from its result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, TypedDict

import numpy as np
from pydantic import Field, PositiveInt

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.deadline import RoundDeadline
from coordinator.methods.fine_tuning import PLAIN_SGD_OVERRIDES, FineTuner
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import FixedStepCount, UniformRoundSelection, reject_if_stale
from coordinator.methods.personal.adaptation import AdaptationPreset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext, is_round_complete
from coordinator.methods.weighting import ConstantWeight
from coordinator.state.builtin_keys import RUN_NOTE_KEYS, TABLE_KEYS
from coordinator.state.fleet import Device
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol.plans import START_WEIGHTS_KEY, TrainingPlan
from model_runtime.spec import Vector

_FORWARD_STEP_COUNT = 50
_CYCLE_KEY = RUN_NOTE_KEYS.reserve("cycle")
_DEVICE_WEIGHTS_PREFIX = TABLE_KEYS.reserve("backward/")


class _CycleState(TypedDict):
    round: int
    """Round 0 is the forward round, in which devices train separately."""
    spread: float
    """The largest distance from a device's weights to their mean after the forward round."""
    offsets: dict[str, int]
    """The index of the first trained weight of each device that has trained in this cycle."""


def _get_cycle(run: RunContext) -> _CycleState:
    cycle: _CycleState = run.builtin_notes.setdefault(_CYCLE_KEY, _CycleState(round=0, spread=0.0, offsets={}))
    return cycle


def _compute_deviation(device_name: str, mean: Vector, run: RunContext) -> Vector:
    """Return the device's weights less `mean`, with zeros for the weights that it does not train."""
    deviation = run.tables[_DEVICE_WEIGHTS_PREFIX + device_name].load_vector() - mean
    deviation[: _get_cycle(run)["offsets"][device_name]] = 0
    return deviation


def get_start_weight_attachments(device: Device, run: RunContext) -> Mapping[str, Vector]:
    if (offset := _get_cycle(run)["offsets"].get(device.name)) is None:
        return {}
    device_weights = run.tables[_DEVICE_WEIGHTS_PREFIX + device.name].load_vector()
    return {START_WEIGHTS_KEY: np.concatenate([run.weights[:offset], device_weights[offset:]])}


@dataclass(frozen=True)
class MetaBackwardPlanner:
    """Plans a forward job for a device that has not trained in this cycle, and one ascent step for any other."""

    fine_tuner: FineTuner
    deadline: RoundDeadline

    def __call__(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        if device.name not in _get_cycle(run)["offsets"]:
            return self.deadline(plan, device, run)
        changes = {"procedure": "ascend", "steps": 1, "learning_rate": self.fine_tuner.resolve_learning_rate(plan)}
        return plan.model_copy(update=PLAIN_SGD_OVERRIDES | changes)


@dataclass(frozen=True, kw_only=True)
class BallProjectionMean(MeanDelta):
    """Projects each device's weights onto a ball around the previous mean, and returns the change to the new mean."""

    relative_radii: tuple[float, ...]
    """The radius in each backward round, as a fraction of the cycle's spread."""

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None:
        cycle = _get_cycle(run)
        deviation = update.attached.get(START_WEIGHTS_KEY, run.weights) - run.weights + update.delta
        deviation[: update.offset] = 0
        if cycle["round"]:
            # A run may be resumed with fewer backward rounds than its cycle has completed.
            radius = cycle["spread"] * self.relative_radii[min(cycle["round"], len(self.relative_radii)) - 1]
            deviation *= min(1.0, radius / (float(np.linalg.norm(deviation)) or 1.0))
        run.tables[_DEVICE_WEIGHTS_PREFIX + update.device] = SpillableVector.from_vector(run.weights + deviation)
        cycle["offsets"][update.device] = update.offset

    def direction(self, run: RunContext) -> Vector:
        cycle = _get_cycle(run)
        offsets = cycle["offsets"]
        for name in offsets.keys() - run.fleet.member_sample_counts.keys():
            del offsets[name]
            del run.tables[_DEVICE_WEIGHTS_PREFIX + name]
        direction = np.zeros_like(run.weights)
        device_counts = np.zeros_like(run.weights)
        for name, offset in offsets.items():
            direction += _compute_deviation(name, run.weights, run)
            device_counts[offset:] += 1
        direction /= np.maximum(device_counts, 1)
        if not cycle["round"]:
            mean = run.weights + direction
            distances = (float(np.linalg.norm(_compute_deviation(name, mean, run))) for name in offsets)
            cycle["spread"] = max(distances, default=0.0)
        cycle["round"] += 1
        if cycle["round"] > len(self.relative_radii):
            for name in run.builtin_notes.pop(_CYCLE_KEY)["offsets"]:
                del run.tables[_DEVICE_WEIGHTS_PREFIX + name]
        return direction


class MetaBackward(AdaptationPreset):
    """Trains devices separately, then ascends to a shared initialisation, with no Hessian (Elgabli et al. 2021)."""

    backward_rounds: PositiveInt = 5
    patience: Annotated[float, Field(ge=1)] = 3.0

    def recipe(self) -> Recipe:
        round_count = self.backward_rounds
        relative_radii = tuple(remaining / (round_count + 1) for remaining in range(round_count, 0, -1))
        return Recipe(
            select=UniformRoundSelection(1.0),
            steps=FixedStepCount(_FORWARD_STEP_COUNT),
            local=MetaBackwardPlanner(self._fine_tuner, RoundDeadline(self.patience)),
            attach=get_start_weight_attachments,
            admit=reject_if_stale,
            weigh=ConstantWeight(),
            ready=is_round_complete,
            combine=BallProjectionMean(relative_radii=relative_radii),
            optimise=ServerSgd(),
            personalise=self._fine_tuner,
        )
