"""The proximal term, the server optimisers, and the moving average that produces the served model."""

import math
from dataclasses import dataclass

import numpy as np

from coordinator.methods.combiners import compute_linear_combination
from coordinator.methods.recipe import RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, REJOIN_ROUND_KEY, RUN_NOTE_KEYS
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan
from model_runtime.spec import Vector

_RESTART_COSINE = -0.5
"""A cosine between the velocity and the direction below this value means that the last step overshot."""
_REJOIN_BOOST_ROUNDS = 30
_VELOCITY_KEY = ARRAY_KEYS.reserve("velocity")
_STEPS_SINCE_RESTART_KEY = RUN_NOTE_KEYS.reserve("streak")


@dataclass(frozen=True)
class ProximalTerm:
    """Adds `coefficient / 2 * ||w - base||^2` to each device's loss, unless `[training] proximal` is set."""

    coefficient: float

    def __call__(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        return plan if plan.proximal else plan.model_copy(update={"proximal": self.coefficient})


@dataclass(frozen=True)
class ServerSgd:
    learning_rate: float = 1.0

    def __call__(self, direction: Vector, run: RunContext) -> Vector:
        return run.weights + self.learning_rate * direction


@dataclass(frozen=True)
class ServerMomentum:
    momentum: float = 0.9
    learning_rate: float = 1.0

    def __call__(self, direction: Vector, run: RunContext) -> Vector:
        velocity = self.momentum * run.builtin_arrays.get(_VELOCITY_KEY, np.float32(0)) + direction
        run.builtin_arrays[_VELOCITY_KEY] = velocity
        return np.add(run.weights, self.learning_rate * velocity, dtype=np.float32)


@dataclass(frozen=True)
class RestartingNesterov:
    """Applies Nesterov momentum that warms up from zero, and restarts when the direction opposes the velocity.

    If one job almost converges, as in a small regression, a server step longer than the mean delta overshoots.
    """

    momentum: float
    learning_rate: float

    def __call__(self, direction: Vector, run: RunContext) -> Vector:
        velocity = run.builtin_arrays.get(_VELOCITY_KEY, direction)
        steps_since_restart = run.builtin_notes.get(_STEPS_SINCE_RESTART_KEY, -1) + 1
        if velocity @ direction < _RESTART_COSINE * np.linalg.norm(velocity) * np.linalg.norm(direction):
            steps_since_restart = 0
        warmup_factor = steps_since_restart / (steps_since_restart + 1)
        momentum = min(self.momentum, warmup_factor)
        learning_rate = min(self.learning_rate, 1 + (self.learning_rate - 1) * warmup_factor)
        velocity = compute_linear_combination(momentum, velocity, 1.0, direction)
        run.builtin_arrays[_VELOCITY_KEY] = velocity
        run.builtin_notes[_STEPS_SINCE_RESTART_KEY] = steps_since_restart
        step = compute_linear_combination(momentum, velocity, 1.0, direction)
        return compute_linear_combination(learning_rate, step, 1.0, run.weights, out=step)


@dataclass(frozen=True)
class ExponentialMovingAverage:
    """Serves an exponential moving average of the versions. Devices still train from the latest version."""

    decay: float = 0.9
    rejoin_weight_boost: float = 0.0
    """The relative extra weight of each version after a device rejoins from a long absence. The model relearns that
    device's data within a few versions and, unlike a new device's data, without overshoot, so averaging only adds lag.
    """

    def __call__(self, served: Vector, weights: Vector, run: RunContext) -> Vector:
        rounds_since_rejoin = run.rounds - run.builtin_notes.get(REJOIN_ROUND_KEY, -math.inf)
        boost_fraction = 1 - min(1.0, rounds_since_rejoin / _REJOIN_BOOST_ROUNDS) ** 2
        decay = self.decay - (1 - self.decay) * self.rejoin_weight_boost * boost_fraction
        # The decay starts at 0, so that the untrained version 0 has no weight and early versions soon lose theirs.
        decay = min(max(0.0, decay), (run.version - 1) / (run.version + 1))
        return compute_linear_combination(decay, served, 1 - decay, weights)
