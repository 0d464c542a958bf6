"""FedCompass: each device is assigned the number of steps that makes it finish together with a group of others."""

import math
from dataclasses import dataclass
from typing import TypedDict

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from coordinator.methods.combiners import MeanDelta
from coordinator.methods.optimisers import ServerSgd
from coordinator.methods.pacing import has_come
from coordinator.methods.preset import Preset
from coordinator.methods.recipe import ClientUpdate, Recipe, RunContext
from coordinator.methods.weighting import PolynomialStalenessWeight, ProductWeight
from coordinator.state.builtin_keys import RUN_NOTE_KEYS
from coordinator.state.fleet import Device
from fleet_protocol.plans import TrainingPlan

_TIMEOUT_FACTOR = 1.5
"""A group closes after this multiple of the expected time of its first job."""
_ROUNDING_TOLERANCE = 1e-6
_GROUPS_KEY = RUN_NOTE_KEYS.reserve("arrival_groups")


class ArrivalGroup(TypedDict):
    """Devices whose updates are expected at `due_at`, and are awaited until `closes_at`."""

    due_at: float
    closes_at: float
    fastest_step_s: float
    devices: list[str]


@dataclass(frozen=True)
class FedCompassScheduler:
    """Implements a recipe's `select`, `steps`, `local` and `ready` parts."""

    min_step_count: int
    max_step_count: int

    def select_devices(self, run: RunContext) -> list[Device]:
        groups = _get_groups(run)
        groups[:] = [group for group in groups if not _is_group_finished(group, run)]
        grouped_names = {name for group in groups for name in group["devices"]}
        devices = (device for name, device in run.fleet.idle.items() if name not in grouped_names)
        # The fastest device is first, so that it creates the group with the most steps and slower devices can join.
        return sorted(devices, key=lambda device: device.step_s or 0.0)

    def compute_step_count(self, device: Device, run: RunContext) -> int:
        if device.step_s is None:
            return self.min_step_count
        groups = _get_groups(run)
        step_counts = [_count_steps_until(group["due_at"], device, run) for group in groups]
        if valid_counts := [count for count in step_counts if self.min_step_count <= count <= self.max_step_count]:
            return max(valid_counts)
        # A new group should end when the devices of an existing group, on their next jobs, could join it.
        end_times = (group["closes_at"] + self.max_step_count * group["fastest_step_s"] for group in groups)
        step_counts = [_count_steps_until(end_time, device, run) for end_time in end_times]
        valid_counts = [count for count in step_counts if count <= self.max_step_count]
        return max(self.min_step_count, max(valid_counts, default=self.max_step_count))

    def assign_arrival_group(self, plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
        """Assign the group by `plan.steps`, so that groups still form when `[training]` fixes the length of a job."""
        if device.step_s is None:
            return plan
        job_s = (device.link_s or 0.0) + plan.steps * device.step_s
        ends_at = run.seconds + job_s
        groups = _get_groups(run)
        if candidates := [group for group in groups if group["due_at"] - device.step_s <= ends_at < group["closes_at"]]:
            group = min(candidates, key=lambda group: abs(group["due_at"] - ends_at))
            group["fastest_step_s"] = min(group["fastest_step_s"], device.step_s)
            group["devices"].append(device.name)
        else:
            closes_at = run.seconds + _TIMEOUT_FACTOR * job_s
            groups.append(
                ArrivalGroup(due_at=ends_at, closes_at=closes_at, fastest_step_s=device.step_s, devices=[device.name])
            )
        return plan

    def should_aggregate(self, run: RunContext) -> bool:
        """Aggregate a device's first update at once, as it has no group. A late update awaits the next server step."""
        groups = _get_groups(run)
        is_first_update = run.fleet.devices[run.buffer[-1].device].update_count <= 1
        return is_first_update or not groups or any(_is_group_finished(group, run) for group in groups)


def _get_groups(run: RunContext) -> list[ArrivalGroup]:
    groups: list[ArrivalGroup] = run.builtin_notes.setdefault(_GROUPS_KEY, [])
    return groups


def _is_group_finished(group: ArrivalGroup, run: RunContext) -> bool:
    return run.fleet.training.keys().isdisjoint(group["devices"]) or has_come(group["closes_at"], run)


def _count_steps_until(end_time: float, device: Device, run: RunContext) -> int:
    training_s = end_time - run.seconds - (device.link_s or 0.0)
    return math.floor(training_s / (device.step_s or math.inf) + _ROUNDING_TOLERANCE)


def compute_uniform_weight(update: ClientUpdate, run: RunContext) -> float:
    return 1 / max(1, len(run.fleet.member_sample_counts))


class FedCompass(Preset):
    """Fits each job's steps to its device's speed, so that groups of devices finish together (Li et al. 2024)."""

    min_steps: PositiveInt = 20
    max_steps: PositiveInt = 100
    server_rate: PositiveFloat = 0.9
    exponent: NonNegativeFloat = 0.5

    @model_validator(mode="after")
    def _validate_step_range(self) -> FedCompass:
        if self.min_steps > self.max_steps:
            raise ValueError(
                f"min_steps is above max_steps ({self.min_steps} > {self.max_steps}); lower it, or raise max_steps"
            )
        return self

    def recipe(self) -> Recipe:
        scheduler = FedCompassScheduler(self.min_steps, self.max_steps)
        return Recipe(
            select=scheduler.select_devices,
            steps=scheduler.compute_step_count,
            local=scheduler.assign_arrival_group,
            weigh=ProductWeight((PolynomialStalenessWeight(self.exponent), compute_uniform_weight)),
            ready=scheduler.should_aggregate,
            combine=MeanDelta(divide_by="nothing"),
            optimise=ServerSgd(self.server_rate),
        )
