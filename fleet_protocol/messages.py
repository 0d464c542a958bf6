"""The training messages. Each may be duplicated, delayed or lost; see docs/reference/protocol.md for the recovery."""

from enum import Enum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from fleet_protocol.keys import Base64Key, Signature
from fleet_protocol.plans import PersonalModelSpec, TrainingPlan
from fleet_protocol.wire_types import BlobRef, Count, Digest, HexId, LabelText, ReasonText, WireModel

MAX_CLASS_COUNT = 256
MAX_MESSAGES_PER_ENVELOPE = 16
MAX_BYTE_RANGE_COUNT = 64
TEMPERATURE_RANGE_C = (-100, 200)
_TEMPERATURE_TOLERANCE_C = 5

BUSY_HEARTBEAT_INTERVAL_S = 10.0
IDLE_HEARTBEAT_INTERVAL_S = 30.0


class WeightPatch(WireModel):
    """A compact encoding of a job's weights, relative to the weights with `base_digest` if that is set."""

    base_digest: Digest | None = Field(default=None, alias="base")
    payload: BlobRef


class JobPhase(str, Enum):
    IDLE = "idle"
    FETCHING = "fetching"
    TRAINING = "training"
    UPLOADING = "uploading"


class JobId(WireModel):
    """Identifies a job. `number` counts one device's jobs in one run, starting at 1."""

    run_id: HexId = Field(alias="run")
    number: Count


class HardwareInfo(WireModel):
    """A device's hardware and software. This information is only displayed, and affects no decision."""

    model: LabelText
    """The board's model name."""
    version: LabelText
    """The agent's Covey version."""
    backend: LabelText
    """The training backend in use, such as onnxruntime-cpu or torch-cuda."""
    temperature_c: Annotated[int, Field(ge=TEMPERATURE_RANGE_C[0], le=TEMPERATURE_RANGE_C[1])] | None = None
    throttled: bool = False
    undervoltage: bool = False

    def is_approximately_equal(self, other: "HardwareInfo | None") -> bool:
        """Return whether `other` differs only by a temperature change below `_TEMPERATURE_TOLERANCE_C`."""
        if other is None or self.temperature_c is None or other.temperature_c is None:
            return self == other
        is_close = abs(self.temperature_c - other.temperature_c) < _TEMPERATURE_TOLERANCE_C
        return is_close and self.is_equal_ignoring_temperature(other)

    def is_equal_ignoring_temperature(self, other: "HardwareInfo") -> bool:
        return self.model_copy(update={"temperature_c": other.temperature_c}) == other


class DatasetStats(WireModel):
    """Statistics of a device's dataset, other than its training sample count."""

    held_out: Count = 0
    """The number of held-out samples."""
    skipped: dict[LabelText, Count] = Field(default_factory=dict, max_length=12)
    """The number of items that the reader skipped or repaired, by category."""
    era: Count = 0
    """The number of times that most of the dataset has been replaced."""


class PersonalScore(WireModel):
    loss: float | None = None
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    is_served: bool
    """Whether the device serves the personal model, because it scored no worse than the global model."""


class HeldOutScore(WireModel):
    """The score of one model version on one device's held-out samples."""

    version: Count
    samples: Annotated[Count, Field(gt=0)]
    """The number of held-out samples."""
    loss: float | None = None
    """The mean loss, or `None` if it was not finite."""
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    classes: Annotated[tuple[tuple[Count, Count], ...], Field(max_length=MAX_CLASS_COUNT)] | None = None
    """The (correct count, sample count) of each class, if the device opted in."""
    labelled_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of labels that were scored, if some are ignored, such as void pixels."""
    personal: PersonalScore | None = None
    """The score of the device's personal model on the same samples."""


class ChunkRequest(WireModel):
    """Sent by either side to request byte ranges of a blob that the peer referenced."""

    kind: Literal["want"] = "want"
    digest: Digest
    byte_ranges: Annotated[tuple[tuple[Count, Count], ...], Field(max_length=MAX_BYTE_RANGE_COUNT)] = Field(
        alias="spans"
    )


class EncapsulatedSeed(WireModel):
    """A mask seed that only the key holder can derive. The device signs it with a key that it generated locally."""

    device_name: LabelText = Field(alias="device")
    job_id: JobId = Field(alias="job")
    version: Count
    element_count: Annotated[int, Field(gt=0, le=2**29)] = Field(alias="size")
    epoch: Count
    """The `UnmaskPolicy.epoch` for which the seed was created."""
    keyholder_public_key: Base64Key = Field(alias="keyholder")
    ephemeral_public_key: Base64Key = Field(alias="ephemeral")
    signer_public_key: Base64Key = Field(alias="signer")
    signature: Signature = ""


class StatusMessage(WireModel):
    """A device's heartbeat. `job_id` is its current job or, when it is idle, its last acknowledged job."""

    kind: Literal["status"] = "status"
    sample_count: Count = Field(alias="samples")
    """The number of training samples. A device with none is unavailable."""
    data_config_id: HexId | None = Field(default=None, alias="brief")
    """The digest prefix of the `DataConfig` with which the device read its samples."""
    fits_scaling: bool | None = None
    """Whether the samples are in a trainable range under that configuration's scaling, or `None` if unreported."""
    dataset_stats: DatasetStats | None = Field(default=None, alias="stock")
    """Sent after a change, a reconnect or a `StatusRequest`. Non-default values also accompany `hardware_info`.

    `None` means that the previous value still applies.
    """
    max_weight_count: Count | None = Field(default=None, alias="max_weights")
    """The largest number of weights that the device can train and upload."""
    phase: JobPhase
    job_id: JobId | None = Field(default=None, alias="job")
    hardware_info: HardwareInfo | None = Field(default=None, alias="board")
    """Sent after a significant change, a reconnect or a `StatusRequest`, and about once a minute.

    `None` means that the previous value still applies.
    """
    unavailable_reason: LabelText | None = Field(default=None, alias="unavailable")
    """Why this idle device currently accepts no job."""


class UpdateMessage(WireModel):
    """Sent by a device to report a completed job."""

    kind: Literal["update"] = "update"
    job_id: JobId = Field(alias="job")
    base_version: Count
    base_digest: Digest
    is_base_evicted: bool | None = Field(default=None, alias="base_dropped")
    """Whether the agent has restarted since training, and no longer has the base weights."""
    step_count: Count = Field(alias="steps")
    duration_s: Annotated[float, Field(ge=0)] = Field(default=0.0, alias="seconds")
    early_stop_reason: ReasonText | None = Field(default=None, alias="cut_short")
    """Why `step_count` is below the number of steps in the plan."""
    sample_count: Annotated[Count, Field(gt=0)] = Field(alias="samples")
    data_config_id: HexId | None = Field(default=None, alias="brief")
    fits_scaling: bool | None = None
    dataset_stats: DatasetStats | None = Field(default=None, alias="stock")
    era: Count | None = None
    """The `DatasetStats.era` of the training data, or `None` if it is 0."""
    max_weight_count: Count | None = Field(default=None, alias="max_weights")
    loss: float
    loss_rms: Annotated[float, Field(ge=0)] | None = None
    """The root mean square of the batch losses, whose mean is `loss`."""
    payload: BlobRef
    encapsulated_seed: EncapsulatedSeed | None = Field(default=None, alias="seal")
    is_payload_pushed: bool = Field(default=False, alias="payload_follows")
    """Whether the first `WINDOW_BYTES` of the payload are sent without a `ChunkRequest`."""
    hardware_info: HardwareInfo | None = Field(default=None, alias="board")
    unavailable_reason: LabelText | None = Field(default=None, alias="unavailable")
    """Why the device accepts no job after this one."""


class JobDeclined(WireModel):
    """Sent by a device that cannot run a job."""

    kind: Literal["decline"] = "decline"
    job_id: JobId = Field(alias="job")
    reason: ReasonText


class FeatureMoments(WireModel):
    """Sent with each status while the `DataConfig` requests it. `sample_count` is 0 if the device shares nothing."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["feature-sums"] = "feature-sums"
    sample_count: Count = Field(default=0, alias="count")
    values: bytes = b""
    """The mean of each feature, followed by the standard deviation of each, as float32."""
    required_sample_count: Count | None = Field(default=None, alias="required_count")
    """The sample count at which the device will share its moments, if it currently has too few."""


class EvaluationResult(WireModel):
    """Sent by a device once it has processed a `ModelSnapshot`."""

    kind: Literal["examined"] = "examined"
    weights_digest: Digest = Field(alias="weights")
    is_served: bool = Field(alias="served")
    score: HeldOutScore | None = None


class Offline(WireModel):
    """Sent by a device, or by the broker as its last will, when the agent's session disconnects."""

    kind: Literal["goodbye"] = "goodbye"


class Job(WireModel):
    """Sent by the coordinator to request training on a model version. A device has at most one open job."""

    kind: Literal["job"] = "job"
    id: JobId
    version: Count
    graph: BlobRef
    weights: BlobRef
    patch: WeightPatch | None = None
    are_weights_pushed: bool = Field(default=False, alias="weights_follow")
    """Whether the first `WINDOW_BYTES` of the patch, or else of the weights, are sent without a `ChunkRequest`."""
    rollback_epoch: Count = Field(default=0, alias="lineage")
    """Incremented at each rollback. When it changes, a device discards the state that it keeps between jobs."""
    plan: TrainingPlan


class DataConfigNotice(WireModel):
    """Sent by the coordinator to announce the `DataConfig`. Without one, a device reads preprocessed arrays."""

    kind: Literal["briefing"] = "briefing"
    data_config_ref: BlobRef | None = Field(default=None, alias="brief")


class ModelSnapshot(WireModel):
    """Sent by the coordinator to request a held-out evaluation.

    If `is_served`, the device also stores the snapshot as its served model, which it uses for predictions.
    """

    kind: Literal["edition"] = "edition"
    run_id: HexId = Field(alias="run")
    version: Count
    data_config_id: HexId | None = Field(default=None, alias="brief")
    graph: BlobRef
    backbone: BlobRef | None = None
    """The training graph, if `graph` omits frozen layers that the training graph contains."""
    weights: BlobRef
    is_served: bool = Field(default=False, alias="served")
    is_final: bool = Field(default=False, alias="final")
    selection_metric: float | None = Field(default=None, alias="merit")
    """A served model's accuracy, or else its negated loss."""
    personal_model_spec: PersonalModelSpec | None = Field(default=None, alias="personal")

    @property
    def graphs(self) -> list[BlobRef]:
        return [self.graph, self.backbone] if self.backbone else [self.graph]


class UpdateAck(WireModel):
    """Sent by the coordinator once an update's outcome is durable, so that the device may delete the update."""

    kind: Literal["receipt"] = "receipt"
    job_id: JobId = Field(alias="job")
    rejection_reason: ReasonText | None = Field(default=None, alias="refusal")


class NoJob(WireModel):
    """Sent by the coordinator when it has no job for a device. All jobs up to `last_closed_job_id` are closed."""

    kind: Literal["standby"] = "standby"
    last_closed_job_id: JobId = Field(alias="closed")


class RunFinished(WireModel):
    """Sent by the coordinator when a run has ended."""

    kind: Literal["finished"] = "finished"
    run_id: HexId = Field(alias="run")


class StatusRequest(WireModel):
    """Broadcast by the coordinator after it connects, to request a `StatusMessage` from every device."""

    kind: Literal["roll-call"] = "roll-call"


class KeyholderRequest(WireModel):
    """Sent by the coordinator to request the key holder's `UnmaskPolicy` and, optionally, a mask sum."""

    kind: Literal["call"] = "call"
    unmask_request_ref: BlobRef | None = Field(default=None, alias="request")


class KeyholderResponse(WireModel):
    """The `UnmaskPolicy` and, for the request with `request_digest`, the mask sum or the rejection reason."""

    kind: Literal["reply"] = "reply"
    policy_ref: BlobRef = Field(alias="terms")
    request_digest: Digest | None = Field(default=None, alias="request")
    mask_sum_ref: BlobRef | None = Field(default=None, alias="masks")
    rejection_reason: ReasonText | None = Field(default=None, alias="refusal")


DeviceMessage = StatusMessage | UpdateMessage | JobDeclined | FeatureMoments | EvaluationResult | Offline | ChunkRequest
CoordinatorMessage = (
    Job | DataConfigNotice | ModelSnapshot | UpdateAck | NoJob | RunFinished | StatusRequest | ChunkRequest
)
Message = DeviceMessage | CoordinatorMessage | KeyholderRequest | KeyholderResponse


class Envelope(WireModel):
    """The messages under one signature. An `UpdateAck` and the next `Job` share one, which halves the signing cost."""

    session_id: HexId | None = Field(default=None, alias="session")
    """The session of the agent that sends or receives the envelope, or `None` in a broadcast."""
    messages: Annotated[
        tuple[Annotated[Message, Field(discriminator="kind")], ...], Field(max_length=MAX_MESSAGES_PER_ENVELOPE)
    ]
