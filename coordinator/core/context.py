"""The objects that the components of `CoordinatorCore` share."""

from dataclasses import dataclass

from coordinator.config.settings import Settings
from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.core.sessions import SessionTable
from coordinator.core.static_payloads import StaticPayloads
from coordinator.core.topology import ModelTopology
from coordinator.state.checkpoint import RunState
from coordinator.state.fleet import Fleet


@dataclass(frozen=True)
class CoreContext:
    settings: Settings
    state: RunState
    fleet: Fleet
    sessions: SessionTable
    aggregator: Aggregator
    payloads: StaticPayloads
    topology: ModelTopology
