"""The instructions for a training job and for building a personal model."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from fleet_protocol.keys import Base64Key
from fleet_protocol.wire_types import BlobRef, Count, LabelText, ReasonText, WireModel

MAX_ATTACHMENT_COUNT = 8
MAX_OPTION_COUNT = 16

GRADIENT_CORRECTION_KEY = "correction"
"""The name of an attached vector that the device adds to every gradient."""
START_WEIGHTS_KEY = "start"
"""The name of the attachment with a job's start weights.

These trainable weights replace those of the model version: training starts from them, and the delta is relative to
them.
"""


class UploadCodec(WireModel):
    model_config = ConfigDict(extra="forbid")

    relative_step_size: Annotated[float, Field(gt=0)] = Field(alias="coarseness")
    """A tensor's quantization step, as a multiple of the root mean square of the values that are sent."""
    top_k_fraction: Annotated[float, Field(gt=0, le=1)] = Field(default=1.0, alias="keep")
    """The fraction of each tensor's values that is sent, in order of decreasing magnitude."""


class PrivacyParameters(WireModel):
    """The privacy protection of a job.

    The device sends one clipped vector for the whole model, including its statistics, and does not send its loss.
    """

    model_config = ConfigDict(extra="forbid")

    clip_norm: Annotated[float, Field(ge=1e-9, le=1e9)] = Field(alias="clip")
    """The maximum L2 norm of the vector."""
    statistics_clip: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """The root mean square of the largest change to the statistics that the vector can represent."""
    noise_multiplier: Annotated[float, Field(ge=1e-6, le=1e9)] | None = Field(default=None, alias="noise")
    """The standard deviation of the noise that the device adds to each value, as a multiple of `clip_norm`."""
    keyholder_public_key: Base64Key | None = Field(default=None, alias="keyholder")
    epoch: Count = 0
    """With `keyholder_public_key`, the device masks the vector and encapsulates the seed for this epoch."""

    @property
    def max_magnitude(self) -> float:
        """The bound at which a masked value is clipped. Only noise beyond six standard deviations reaches it."""
        return self.clip_norm * (1 + 6 * (self.noise_multiplier or 0))


class TrainingPlan(WireModel):
    """The procedure and the hyperparameters of one job."""

    # A device must reject an unknown instruction instead of ignoring it.
    model_config = ConfigDict(extra="forbid")

    procedure: str = "supervised"
    steps: Annotated[int, Field(gt=0)]
    batch_size: Annotated[int, Field(gt=0)]
    learning_rate: float
    optimiser: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal: float = 0.0
    """The coefficient mu of the proximal term mu / 2 * ||weights - base_weights||**2."""
    seed: Count = 0
    deadline_s: Annotated[float, Field(gt=0)] | None = None
    """After training for this long, the device stops and sends the update for its completed steps."""
    first_tensor: Count = 0
    """The trainable tensors before this index are neither trained nor sent."""
    upload: UploadCodec | None = None
    """The compression of the update, or `None` for uncompressed float32."""
    attached: Annotated[dict[ReasonText, BlobRef], Field(max_length=MAX_ATTACHMENT_COUNT)] | None = None
    """Additional input vectors for the procedure, by name, encoded like weights."""
    options: Annotated[dict[LabelText, float], Field(max_length=MAX_OPTION_COUNT)] | None = None
    """Settings that are specific to the procedure."""
    returns: Annotated[dict[LabelText, Count], Field(max_length=MAX_ATTACHMENT_COUNT)] | None = None
    """The names and lengths of additional vectors that are uploaded with the update."""
    architecture: Count | None = None
    """The index of a local model's architecture.

    If set, the device trains that local model, initialised from the job's weights, and uploads none of its weights.
    """
    protection: PrivacyParameters | None = None


class PersonalModelSpec(WireModel):
    """How a device builds its personal model, which it serves unless the snapshot's weights score better."""

    model_config = ConfigDict(extra="forbid")

    local_model_graphs: Annotated[tuple[BlobRef, ...], Field(max_length=2)] = Field(default=(), alias="own")
    """If set, the personal model is the device's local model, and these graphs evaluate it."""
    start_weights: BlobRef | None = Field(default=None, alias="start")
    """If set, these trainable weights replace the snapshot's."""
    plan: TrainingPlan | None = None
    training_graph: BlobRef | None = Field(default=None, alias="graph")
    """If set, the personal model is first fine-tuned on this graph according to `plan`."""

    @property
    def payloads(self) -> list[BlobRef]:
        attached = (self.plan.attached if self.plan else None) or {}
        return [*self.local_model_graphs, *filter(None, (self.start_weights, self.training_graph)), *attached.values()]
