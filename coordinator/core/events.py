"""The events that `CoordinatorCore` handles, and the actions that it returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from coordinator.state.checkpoint import AggregatedMetrics, EvaluationRecord, RobustMetrics, RunState
from fleet_protocol.events import Connected, Disconnected, LogMessage, TimerExpired
from fleet_protocol.frames import Frame
from model_runtime.data import Samples
from model_runtime.spec import Vector

if TYPE_CHECKING:
    from coordinator.export import ExportedModel


@dataclass(frozen=True)
class DeviceFrameReceived:
    """A frame from `device_name` whose signature has been verified."""

    device_name: str
    frame: Frame


@dataclass(frozen=True)
class SetPaused:
    """While the run is paused, no job is leased and its clock is stopped. Updates for open jobs still count."""

    is_paused: bool


@dataclass(frozen=True)
class RollBackModel:
    """Publish the earlier `weights`, whose scores are in `evaluation`, as a new version."""

    weights: Vector
    evaluation: EvaluationRecord


@dataclass(frozen=True)
class DeviceRevoked:
    device_name: str


@dataclass(frozen=True)
class EnrolmentCounts:
    """The size of the enrolled fleet, and how many more devices its valid tokens can enrol."""

    device_count: int
    token_use_count: int = 0


@dataclass(frozen=True)
class CoordinatorShutdownRequested:
    """The coordinator will exit before the run ends. Stop leasing jobs, and deploy the served model."""


@dataclass(frozen=True)
class SendToDevice:
    device_name: str | None
    """`None` broadcasts the frame to every device."""
    frame: Frame


@dataclass(frozen=True)
class SaveCheckpoint:
    """Store a checkpoint before the next event."""


@dataclass(frozen=True)
class EvaluateVersion:
    version: int
    weights: Vector


@dataclass(frozen=True)
class VersionEvaluated:
    version: int
    accuracy: float | None
    loss: float
    recalls: tuple[float | None, ...] = ()
    held_out_metrics: AggregatedMetrics | None = None
    """Set if the devices evaluated the version on their held-out samples."""
    is_partial: bool = False
    """Whether too few of the fleet's held-out samples were evaluated for this score to meet a stop rule."""
    robust_metrics: RobustMetrics | None = None

    @classmethod
    def from_test_set(
        cls, request: EvaluateVersion, model: ExportedModel, test_set: Samples | None, state: RunState
    ) -> VersionEvaluated:
        assert test_set is not None
        score = model.evaluate(request.weights, test_set.apply_scaling(state.scaling))
        return cls(request.version, score.accuracy, score.loss, score.recalls)


CoordinatorEvent = (
    Connected
    | Disconnected
    | TimerExpired
    | DeviceFrameReceived
    | VersionEvaluated
    | SetPaused
    | RollBackModel
    | DeviceRevoked
    | EnrolmentCounts
    | CoordinatorShutdownRequested
)
CoordinatorAction = SendToDevice | EvaluateVersion | LogMessage | SaveCheckpoint
