"""Defines the events that `AgentCore` handles and the actions that it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleet_protocol.events import Connected, Disconnected, LogMessage, TimerExpired
from fleet_protocol.frames import Frame
from fleet_protocol.messages import (
    DatasetStats,
    EncapsulatedSeed,
    EvaluationResult,
    FeatureMoments,
    HardwareInfo,
    Job,
    JobId,
    ModelSnapshot,
)
from fleet_protocol.transfer import Blob, BytesLike
from model_runtime.spec import Vector


@dataclass(frozen=True)
class TrainingProgress:
    """The state of a job after `step_count` steps."""

    step_count: int
    elapsed_s: float
    total_loss: float
    weights: Vector
    loss_norm: float = 0.0
    """The Euclidean norm of the per-step losses."""


@dataclass(frozen=True)
class TrainingRequest:
    """Start `job` on the graph that was saved last, and cancel any other job."""

    job: Job
    weights: BytesLike
    error_feedback: Vector | None = None
    """The compression residual of earlier updates, which is added to this job's update."""
    progress: TrainingProgress | None = None
    attachments: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def completed_step_count(self) -> int:
        return self.progress.step_count if self.progress else 0


@dataclass(frozen=True)
class TrainingCompleted:
    job_id: JobId
    step_count: int
    duration_s: float
    loss: float
    payload: Blob
    early_stop_reason: str | None = None
    error_feedback: Vector | None = None
    loss_rms: float | None = None
    era: int | None = None
    """The `DatasetStats.era` of the training data, if it is known."""
    encapsulated_seed: EncapsulatedSeed | None = None


@dataclass(frozen=True)
class TrainingFailed:
    job_id: JobId
    reason: str
    detail: str = ""
    """Text for the device's log only, because it may quote the data."""


TrainingResult = TrainingCompleted | TrainingFailed


@dataclass(frozen=True)
class PendingUpdate:
    """An update that the coordinator has not acknowledged yet."""

    job: Job
    result: TrainingCompleted


JobCheckpoint = TrainingRequest | PendingUpdate
"""A job's state as it is saved across a restart. A saved `TrainingRequest` always has `progress`."""


@dataclass(frozen=True)
class EvaluateModel:
    """Score or save `snapshot`. The worker must reply with an `EvaluationResult`, even after an error."""

    snapshot: ModelSnapshot
    weights: Blob
    downloaded_graphs: list[Blob]
    """The graphs of `snapshot` that were not cached, which the worker must save."""
    should_score: bool
    should_save: bool
    personalisation_blobs: Mapping[str, Blob] = field(default_factory=dict)
    """The payloads that the personal model needs in addition to the training graph, by digest."""


@dataclass(frozen=True)
class HardwarePolled:
    """The result of polling the hardware sensors. A simulated device never polls, so it reports no hardware."""

    hardware_info: HardwareInfo | None = None
    unavailable_reason: str | None = None
    """Why the device may not train now."""


@dataclass(frozen=True)
class DatasetLoaded:
    """The result of loading the dataset. `data_config_tag` is the short digest of its data configuration."""

    sample_count: int
    data_config_tag: str | None = None
    dataset_stats: DatasetStats | None = None
    unavailable_reason: str | None = None
    """Why there are no training samples yet."""
    feature_moments: FeatureMoments | None = None
    is_consent_missing: bool = False
    fits_scaling: bool | None = None

    @property
    def has_held_out_samples(self) -> bool:
        return bool(self.dataset_stats and self.dataset_stats.held_out)

    @property
    def era(self) -> int:
        return self.dataset_stats.era if self.dataset_stats else 0


@dataclass(frozen=True)
class CheckpointRestored:
    """A job checkpoint that an earlier agent process saved has been loaded."""

    checkpoint: JobCheckpoint


@dataclass(frozen=True)
class ShutdownRequested:
    """The agent is about to stop, and must upload its completed steps first."""


@dataclass(frozen=True)
class SaveGraph:
    graph: Blob


@dataclass(frozen=True)
class LoadDataset:
    """Reload the data with `data_config`, or with the default if that is None, and reply with `DatasetLoaded`."""

    data_config: Blob | None


@dataclass(frozen=True)
class DiscardJob:
    """Stop any training on the current job, and delete its checkpoint."""


@dataclass(frozen=True)
class FinishJobEarly:
    reason: str = "its agent was stopped"


@dataclass(frozen=True)
class EndRun:
    """The run has finished. An agent without `--stay` exits."""


WorkerResult = TrainingCompleted | TrainingFailed | DatasetLoaded | EvaluationResult
AgentEvent = (
    Connected
    | Disconnected
    | TimerExpired
    | Frame
    | WorkerResult
    | CheckpointRestored
    | ShutdownRequested
    | HardwarePolled
)
AgentAction = (
    Frame
    | SaveGraph
    | TrainingRequest
    | FinishJobEarly
    | PendingUpdate
    | DiscardJob
    | LoadDataset
    | EvaluateModel
    | EndRun
    | LogMessage
)
"""A `Frame` event comes from the coordinator with a verified signature, and a `Frame` action is sent to it.

A `PendingUpdate` action requests that the update be saved to disk.
"""
