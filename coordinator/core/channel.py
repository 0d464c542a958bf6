"""The aggregation channel, which carries devices' updates to the aggregator.

`CoordinatorCore` selects one channel on construction. `PlainChannel` forwards each update as it arrives, and
`coordinator.core.privacy.secure_channel.SecureChannel` forwards only sums of updates.
"""

import math
from typing import Protocol

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.core.aggregation.validation import UpdateValidator
from coordinator.core.events import CoordinatorAction
from coordinator.methods.recipe import ClientUpdate
from coordinator.state.fleet import Device
from fleet_protocol.frames import Frame
from fleet_protocol.plans import TrainingPlan
from model_runtime.spec import Vector


class AggregationChannel(Protocol):
    validator: UpdateValidator
    wake_at: float
    """The time by which `poll` must be called again."""
    is_budget_exhausted: bool
    has_unsaved_changes: bool
    """`CoordinatorCore` clears this flag when it creates a checkpoint."""

    def protect_plan(self, plan: TrainingPlan, device: Device) -> TrainingPlan:
        """Return `plan` with the privacy parameters that `device` must apply to its update."""

    def add_update(self, update: ClientUpdate, statistics: Vector) -> str | None:
        """Accept `update` and return `None`, or return the reason for rejecting it."""

    def handle_keyholder_frame(self, frame: Frame, now: float) -> None: ...

    def poll(self, now: float, *, is_stopping: bool, is_timeout_check_due: bool) -> list[CoordinatorAction]:
        """Forward any updates that are ready to the aggregator. `CoordinatorCore` calls this after every event."""


class PlainChannel:
    def __init__(self, aggregator: Aggregator, validator: UpdateValidator) -> None:
        self.validator = validator
        self.wake_at = math.inf
        self.is_budget_exhausted = False
        self.has_unsaved_changes = False
        self._aggregator = aggregator

    def protect_plan(self, plan: TrainingPlan, device: Device) -> TrainingPlan:
        return plan

    def add_update(self, update: ClientUpdate, statistics: Vector) -> str | None:
        rejection_reason = self._aggregator.add_update(update, statistics)
        if not rejection_reason:
            self._aggregator.run.fleet.devices[update.device].loss = update.loss
        return rejection_reason

    def handle_keyholder_frame(self, frame: Frame, now: float) -> None:
        """Ignore `frame`, since no update is masked."""

    def poll(self, now: float, *, is_stopping: bool, is_timeout_check_due: bool) -> list[CoordinatorAction]:
        return []
