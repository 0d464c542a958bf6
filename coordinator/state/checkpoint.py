"""The complete state of a run. `CoordinatorCore` is built from a checkpoint, and can create one after any event."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ConfigDict, Field

from coordinator.state.clock import RunClock
from coordinator.state.event_log import LogEntry
from coordinator.state.fleet import Device
from coordinator.state.forgetting import ForgettingTracker
from coordinator.state.privacy_budget import PrivacyState
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol import tensors
from fleet_protocol.data_model import DataModel
from fleet_protocol.transfer import Blob
from model_runtime.data import Array
from model_runtime.scaling import FeatureScaling
from model_runtime.spec import Vector

StopReason = Literal["accuracy", "versions", "seconds", "steps", "budget"]

WEIGHTS_KEY = "weights"
"""The latest version's weights, before quantization."""
CANDIDATE_KEY = "candidate"
"""The weights to serve once they have been evaluated."""
SERVED_KEY = "served"
"""The weights of the served model, which is the last evaluated version that had not collapsed."""
BUILTIN_ARRAY_PREFIX = "memory/"
CUSTOM_ARRAY_PREFIX = "custom-memory/"
TABLES_PREFIX = "tables/"
ATTACHMENT_PREFIX = "attached/"
"""The prefix of `DEVICE/NAME`, where NAME is a vector that was sent with the device's open job."""


@dataclass(frozen=True)
class BufferEntry:
    """An update that has been added to the buffer, and awaits the next server step."""

    device: str
    staleness: int
    weight: float
    offset: int = 0
    """The index of the first weight that the device trained."""
    samples: int = 1


class RobustMetrics(DataModel):
    """An aggregated score in which each device's sample count and loss are clipped. It is used only for decisions."""

    accuracy: float | None
    loss: float | None
    samples: int
    recalls: tuple[float | None, ...] = ()


class EvaluationRecord(DataModel):
    """A version's scores, and the run's counters at the time when the version was published."""

    version: int
    seconds: float
    updates: int
    steps: int
    bytes_up: int
    bytes_down: int
    accuracy: float | None = None
    loss: float | None = None
    """`accuracy` and `loss` are measured on the test set, or else for the served models on held-out samples."""
    recalls: tuple[float | None, ...] = ()
    worst_tenth: float | None = None
    samples: int | None = None
    """If devices evaluated the version: the mean accuracy of the worst tenth, and the total sample count."""
    held_out_accuracy: float | None = None
    held_out_loss: float | None = None
    personal_accuracy: float | None = None
    personal_loss: float | None = None
    personal_worst_tenth: float | None = None
    """The scores of the global model and of the personal models on the held-out samples."""
    forgetting: float | None = None
    robust: RobustMetrics | None = None
    """Set if `accuracy` and `loss` are aggregated from devices, and a reported value was above its limit."""

    def with_held_out_metrics(self, metrics: AggregatedMetrics, *, uses_local_models: bool) -> EvaluationRecord:
        changes: dict[str, float | None] = {"samples": metrics.samples}
        if not uses_local_models:
            changes.update(
                held_out_accuracy=metrics.accuracy, held_out_loss=metrics.loss, worst_tenth=metrics.worst_tenth
            )
        if personal := metrics.personal:
            changes.update(
                personal_accuracy=personal.accuracy,
                personal_loss=personal.loss,
                personal_worst_tenth=personal.worst_tenth,
            )
        return self.model_copy(update=changes)

    @property
    def selection_metric(self) -> float:
        return compute_selection_metric(self)

    def to_robust(self) -> EvaluationRecord:
        """Return this record with the robust values in place of the weighted ones."""
        return self.model_copy(update=dict(self.robust)) if self.robust else self

    def has_reached_accuracy(self, target_accuracy: float) -> bool:
        """Return whether both the weighted and the robust accuracy are at least `target_accuracy`."""
        return min(self.accuracy or 0.0, (self.robust or self).accuracy or 0.0) >= target_accuracy

    def to_row(self) -> dict[str, float | None]:
        """Return the value of each of `EVALUATION_COLUMNS`."""
        robust = {f"robust_{name}": value for name, value in self.robust or ()}
        values = dict(self) | robust
        return {name: values.get(name) for name in EVALUATION_COLUMNS}


EVALUATION_COLUMNS = (
    *(name for name in EvaluationRecord.model_fields if name not in ("recalls", "robust")),
    "robust_accuracy",
    "robust_loss",
)


def compute_selection_metric(metrics: EvaluationRecord | AggregatedMetrics | AggregatedPersonalMetrics) -> float:
    """Return the robust accuracy, or else the negated robust loss. Higher is better."""
    robust = metrics.robust or metrics
    if robust.accuracy is not None:
        return robust.accuracy
    return -math.inf if robust.loss is None else -robust.loss


class AggregatedPersonalMetrics(DataModel):
    """The personal models' scores on held-out samples. A device without one contributes the global model's."""

    accuracy: float | None
    loss: float | None
    worst_tenth: float | None
    serving: int
    """The number of devices that serve their personal model, because it is no worse than the global one."""
    worst_tenth_loss: float | None = None
    robust: RobustMetrics | None = None


class AggregatedMetrics(DataModel):
    """The scores of one version on the held-out samples of the devices that evaluated it."""

    version: int
    devices: int
    samples: int
    accuracy: float | None
    loss: float | None
    worst_tenth: float | None
    """The mean accuracy of the worst tenth of the devices."""
    worst_tenth_loss: float | None
    recalls: tuple[float | None, ...] = ()
    """The recall of each class, over the devices that share their class scores."""
    personal: AggregatedPersonalMetrics | None = None
    robust: RobustMetrics | None = None
    """Set if a reported sample count or loss was above its limit."""


class QuorumState(DataModel):
    enrolled_count: int = 0
    token_use_count: int = 0
    """How many more devices the valid fleet tokens can enrol."""
    required_count: int = 0
    participant_count: int = 0
    waited_s: float = 0.0
    """The time since a device last joined or was enrolled, excluding pauses and disconnections."""
    timeout_s: float = 0.0

    @property
    def missing_count(self) -> int:
        """The number of devices that the quorum lacks. A quorum of 1 lacks none, since the first job needs a device."""
        return max(0, self.required_count - self.participant_count) if self.required_count > 1 else 0

    @property
    def has_timed_out(self) -> bool:
        return self.waited_s >= self.timeout_s

    @property
    def is_waiting(self) -> bool:
        return self.missing_count > 0 and not self.has_timed_out


class ScalingMismatch(DataModel):
    """A majority of devices share no feature sums and report that the scaling does not suit their data."""

    mismatch_count: int
    device_count: int

    def describe_wait(self) -> str:
        return (
            f"the run cannot end or deploy a model, because the feature scaling does not suit {self.mismatch_count} of "
            f"{self.device_count} devices, which share no feature sums; restart their agents with --share feature-sums "
            "(each needs 50 samples), or set [data] test, or set [data] standardise = false"
        )


class StopOrigin(DataModel):
    """The counters from which `[stop]` versions, steps and seconds are measured."""

    version: int = 0
    step_count: int = Field(default=0, alias="steps")
    elapsed_s: float = Field(default=0.0, alias="seconds")


class RunState(RunClock):
    # By default, infinity and NaN in `notes` would be stored as null.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    run_id: str = Field(alias="token")
    version: int = 0
    rollback_epoch: int = Field(default=0, alias="lineage")
    """Incremented at each rollback or restart of training, so that devices discard the state of earlier jobs."""
    quantization_steps: list[float] | None = Field(default=None, alias="grid")
    buffer: list[BufferEntry] = []
    builtin_notes: dict[str, Any] = Field(default={}, alias="notes")
    """The JSON-serializable state of the recipe's built-in parts."""
    custom_notes: dict[str, Any] = {}
    """The state of the recipe's custom parts, which they access as `run.notes`."""
    has_custom_namespace: bool = False
    """Whether custom parts and built-in parts store their state separately. Older runs used one namespace."""
    last_step_at: float = Field(default=0.0, alias="stepped_at")
    schedule_restart_round: float = Field(default=0.0, alias="restarted_at")
    update_count: int = Field(default=0, alias="updates")
    step_count: int = Field(default=0, alias="steps")
    """The total number of local steps in the accepted updates."""
    rejected_update_count: int = Field(default=0, alias="refused")
    bytes_up: int = 0
    bytes_down: int = 0
    last_evaluation: EvaluationRecord | None = Field(default=None, alias="scored")
    served_evaluation: EvaluationRecord | None = Field(default=None, alias="served")
    best_evaluation: EvaluationRecord | None = Field(default=None, alias="best")
    """The records of the last evaluated version, the last one that had not collapsed, and the best one."""
    initial_loss: float | None = Field(default=None, alias="first_loss")
    held_out_metrics: AggregatedMetrics | None = Field(default=None, alias="held_out")
    uses_local_models: bool = Field(default=False, alias="own_models")
    """Whether each device trains a local model. The global model is then untrained, and its scores are meaningless."""
    forgetting_tracker: ForgettingTracker = Field(default=ForgettingTracker(), alias="retention")
    data_change_count: int = Field(default=0, alias="eras")
    stable_after_update_count: int | None = Field(default=None, alias="settles_at")
    """The sum of each device's `era`, and the update count at which the model is assumed to fit the changed data."""
    scaling: FeatureScaling | None = None
    """The mean and standard deviation by which each input feature is standardised."""
    is_scaling_provisional: bool = False
    scaling_device_count: int = 0
    """How many devices had answered the request for feature sums when `scaling` was computed."""
    is_scaling_from_devices: bool = False
    """False if `scaling` comes from the test set or from `[model] weights`."""
    scaling_mismatch: ScalingMismatch | None = None
    """While it is set, no stop rule is met and no model is sent to devices to serve."""
    initial_version: int = 0
    """The last version that had the initial weights. Earlier versions were trained under another scaling."""
    quorum: QuorumState = QuorumState()
    stop_origin: StopOrigin = StopOrigin()
    privacy: PrivacyState | None = None
    is_paused: bool = Field(default=False, alias="paused")
    missing_device_count: int = Field(default=0, alias="missing")
    """How many more devices the first job waits for."""
    stop_reason: StopReason | None = Field(default=None, alias="stopped_by")

    @property
    def is_budget_awaiting_quorum(self) -> bool:
        """Whether the run has a privacy budget and waits for its quorum, during which no job is leased."""
        return self.quorum.is_waiting and bool(self.privacy and self.privacy.epsilon_budget)

    def advance_version(self) -> None:
        """Count a newly published version, which empties the buffer."""
        self.version += 1
        self.buffer = []
        self.last_step_at = self.now_s

    def create_evaluation_record(self) -> EvaluationRecord:
        """Return a record of the current version and counters, without scores."""
        return EvaluationRecord(
            version=self.version,
            seconds=self.now_s,
            updates=self.update_count,
            steps=self.step_count,
            bytes_up=self.bytes_up,
            bytes_down=self.bytes_down,
        )

    def restore_evaluation(self, record: EvaluationRecord) -> EvaluationRecord:
        """Give the current version the scores of `record`, whose weights it has, and return its new record.

        That record becomes the last, served and best evaluation, so later versions are compared with it.
        """
        counters = self.create_evaluation_record().model_dump(exclude_unset=True)
        unknown_metrics = dict.fromkeys(("forgetting", "personal_accuracy", "personal_loss", "personal_worst_tenth"))
        restored_record = record.model_copy(update=counters | unknown_metrics)
        self.last_evaluation = self.served_evaluation = self.best_evaluation = restored_record
        self.held_out_metrics = None
        self.forgetting_tracker = ForgettingTracker()
        return restored_record


@dataclass(frozen=True)
class Checkpoint:
    state: RunState
    versions: dict[int, Blob]
    """The latest version, and the base versions of open jobs."""
    arrays: dict[str, Array]
    devices: list[Device] = field(default_factory=list)
    """In a checkpoint from `CoordinatorCore`, only the devices that changed since the previous checkpoint."""
    evaluations: list[EvaluationRecord] = field(default_factory=list)
    """In a checkpoint from `CoordinatorCore`, only the records that are new since the previous checkpoint."""
    log_entries: list[LogEntry] = field(default_factory=list)
    per_device_vectors: dict[str, SpillableVector] = field(default_factory=dict)
    """Each key starts with `TABLES_PREFIX` or `ATTACHMENT_PREFIX`."""

    @classmethod
    def from_initial_weights(cls, run_id: str, weights: Vector) -> Checkpoint:
        return cls(
            RunState(run_id=run_id, has_custom_namespace=True),
            {0: tensors.encode_weights(weights)},
            {WEIGHTS_KEY: weights, CANDIDATE_KEY: weights, SERVED_KEY: weights},
        )
