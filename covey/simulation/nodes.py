"""Holds the state of a simulated device, except its data: its agent, its storage and its network link."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from covey.fleet.emulated_device import EmulatedDevice
from covey.simulation.event_queue import VirtualTimer
from edge_agent.core.events import PendingUpdate, TrainingProgress, TrainingRequest
from edge_agent.core.state_machine import AgentCore
from edge_agent.training.job_runner import StepCallback
from fleet_protocol.backoff import ReconnectBackoff
from fleet_protocol.frames import Frame, compute_packet_sizes
from fleet_protocol.mqtt_connection import compute_mqtt_packet_bytes
from fleet_protocol.topics import TopicScheme
from fleet_protocol.transfer import Blob

_TOPIC_SCHEME = TopicScheme("0" * 12)


@dataclass
class SimulatedChannel:
    """Represents one direction of one connection."""

    busy_until: float = 0.0
    is_open: bool = True


@dataclass(eq=False)
class SimulatedNode:
    device: EmulatedDevice
    rng: random.Random
    timer: VirtualTimer
    core: AgentCore | None = None
    """The agent's state machine, or None while the device is powered off."""
    session_id: str = ""
    cached_graph_digest: str | None = None
    data_config: Blob | None = None
    is_link_down: bool = False
    uplink: SimulatedChannel = field(default_factory=lambda: SimulatedChannel(is_open=False))
    downlink: SimulatedChannel = field(default_factory=lambda: SimulatedChannel(is_open=False))
    connected_at: float = 0.0
    backoff: ReconnectBackoff | None = None
    training_request: TrainingRequest | None = None
    job_started_at: float = 0.0
    """The time at which `training_request` would have started if no restart had interrupted it."""
    job_checkpoint: PendingUpdate | tuple[TrainingRequest, float] | None = None
    """The job state that survives a restart.

    An unfinished job is stored as its request and elapsed seconds, because all its steps run when it completes.
    """


class TimeLimitCallback(StepCallback):
    def __init__(self, step_s: float, time_limit_s: float) -> None:
        super().__init__(step_s)
        self._time_limit_s = time_limit_s

    def on_step_end(self, step_count: int, get_progress: Callable[[], TrainingProgress]) -> str | None:
        return "its agent was stopped" if self.get_elapsed_s(step_count) >= self._time_limit_s else None


def compute_wire_size(frame: Frame, device_name: str | None) -> int:
    """Return the bytes of the MQTT packets that carry `frame` to or from `device_name`, or to all if it is None."""
    topic = _TOPIC_SCHEME.get_downlink_topic(device_name) if device_name else _TOPIC_SCHEME.broadcast_topic
    return sum(compute_mqtt_packet_bytes(topic, size) for size in compute_packet_sizes(frame))
