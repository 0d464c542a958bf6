"""A job deadline that keeps a slow device from delaying a round."""

import itertools
import statistics
from dataclasses import dataclass

from coordinator.methods.recipe import RunContext
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan

_DEFAULT_DEADLINE_S = 300.0
"""The deadline that applies until the step time of at least one device has been measured."""
_MIN_DEADLINE_S = 1.0
"""Under a shorter deadline, a brief delay would interrupt the job of a device that is not slow."""
_MAX_SAMPLED_DEVICE_COUNT = 200


@dataclass(frozen=True)
class RoundDeadline:
    """Sets a deadline of `timeout_factor` times the median device's job time, unless the user has set one."""

    timeout_factor: float

    def __call__(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        if plan.deadline_s:
            return plan
        peers = itertools.islice(run.fleet.online.values(), _MAX_SAMPLED_DEVICE_COUNT)
        step_times = [peer.step_s for peer in peers if peer.step_s]
        deadline_s = (
            self.timeout_factor * plan.steps * statistics.median(step_times) if step_times else _DEFAULT_DEADLINE_S
        )
        return plan.model_copy(update={"deadline_s": round(max(_MIN_DEADLINE_S, deadline_s), 4)})
