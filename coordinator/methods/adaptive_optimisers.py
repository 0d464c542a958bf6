"""Server optimisers that adapt the step size of each weight."""

from dataclasses import dataclass

import numpy as np

from coordinator.methods.recipe import RunContext
from coordinator.state.builtin_keys import ARRAY_KEYS, RUN_NOTE_KEYS
from model_runtime.spec import Vector

_FIRST_MOMENT_KEY = ARRAY_KEYS.reserve("mean")
_SECOND_MOMENT_KEY = ARRAY_KEYS.reserve("square")
_MAX_SECOND_MOMENT_KEY = ARRAY_KEYS.reserve("largest_square")
_STEP_COUNT_KEY = RUN_NOTE_KEYS.reserve("moment_steps")


@dataclass(frozen=True)
class ServerAdam:
    """Applies Adam without bias correction, as in Reddi et al. 2021."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float

    def __call__(self, direction: Vector, run: RunContext) -> Vector:
        first_moment, second_moment = self._update_moments(direction, run)
        step = self.learning_rate * first_moment / (np.sqrt(second_moment) + self.epsilon)
        return np.add(run.weights, step, dtype=np.float32)

    def _update_moments(self, direction: Vector, run: RunContext) -> tuple[Vector, Vector]:
        arrays = run.builtin_arrays
        zeros = np.zeros_like(direction)
        arrays[_FIRST_MOMENT_KEY] = self.beta1 * arrays.get(_FIRST_MOMENT_KEY, zeros) + (1 - self.beta1) * direction
        second_moment = arrays.get(_SECOND_MOMENT_KEY, zeros)
        change = self._compute_second_moment_change(second_moment, np.square(direction))
        arrays[_SECOND_MOMENT_KEY] = second_moment + (1 - self.beta2) * change
        return arrays[_FIRST_MOMENT_KEY], arrays[_SECOND_MOMENT_KEY]

    def _compute_second_moment_change(self, second_moment: Vector, squared_direction: Vector) -> Vector:
        return squared_direction - second_moment


class ServerYogi(ServerAdam):
    def _compute_second_moment_change(self, second_moment: Vector, squared_direction: Vector) -> Vector:
        change: Vector = squared_direction * np.sign(squared_direction - second_moment)
        return change


@dataclass(frozen=True)
class DelayedAmsGrad(ServerAdam):
    """Applies AMSGrad with bias correction.

    The learning rate is divided by the buffer's largest staleness if that exceeds `staleness_threshold`.
    """

    staleness_threshold: int

    def __call__(self, direction: Vector, run: RunContext) -> Vector:
        first_moment, second_moment = self._update_moments(direction, run)
        max_second_moment = np.maximum(run.builtin_arrays.get(_MAX_SECOND_MOMENT_KEY, second_moment), second_moment)
        run.builtin_arrays[_MAX_SECOND_MOMENT_KEY] = max_second_moment
        # `run.version` cannot serve as the step count, because a rollback does not reset it.
        step_count = run.builtin_notes.get(_STEP_COUNT_KEY, 0) + 1
        run.builtin_notes[_STEP_COUNT_KEY] = step_count
        staleness = max(entry.staleness for entry in run.buffer)
        staleness_divisor = staleness if staleness > self.staleness_threshold else 1
        learning_rate = self.learning_rate / staleness_divisor / (1 - self.beta1**step_count)
        deviation = np.sqrt(max_second_moment / (1 - self.beta2**step_count))
        step: Vector = learning_rate * first_moment / (deviation + self.epsilon)
        return run.weights + step
