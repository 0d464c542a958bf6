"""Defines `Recipe`, the set of pluggable parts that make up a method, and the values that those parts receive.

A *slot* is a field of `Recipe`, and a *part* is the function or frozen object in a slot. A part never modifies an array
in place. It stores its state in the `RunContext` or the `Device`, which are saved with every acknowledged update.

A *server step* aggregates the buffered updates into the next version of the global model. The *served model* is the
model that is evaluated and exported: the latest version, unless the `serve` part averages versions. A *member* is a
device that the model is trained for, whether it is online or offline.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from coordinator.state.checkpoint import BufferEntry, RunState
from coordinator.state.fleet import Device, Fleet
from coordinator.state.spillable_vector import SpillableVector
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import EncapsulatedSeed
from fleet_protocol.plans import TrainingPlan, UploadCodec
from model_runtime.data import Array
from model_runtime.spec import ModelSpec, Vector

if TYPE_CHECKING:
    from coordinator.methods.server_model import PublicSetScore, ServerModel
    from model_runtime.steering import Capability

PERSISTENT_KEY_PREFIX = "lasting/"
"""State under a key with this prefix survives a rollback. It is meant for statistics of data that no longer exists."""


def remove_transient_keys(mapping: dict[str, Any]) -> None:
    """Delete from `mapping` every key that does not start with `PERSISTENT_KEY_PREFIX`."""
    for key in [key for key in mapping if not key.startswith(PERSISTENT_KEY_PREFIX)]:
        del mapping[key]


@dataclass(frozen=True)
class ClientUpdate:
    """An update that has passed validation. `steps`, `samples` and `loss` are unverified device reports."""

    device: str
    base_version: int
    staleness: int
    """The number of versions published since `base_version`. It is not a time, as device clocks are unreliable."""
    steps: int
    steps_asked: int
    """The step count of the job's plan. `steps` is lower if the device stopped early."""
    samples: int
    loss: float
    delta: Vector
    offset: int = 0
    """The index of the first weight that the device trained. `delta` is zero before it."""
    seconds: float = 0.0
    """The duration of the job."""
    loss_rms: float | None = None
    """The root mean square of the batch losses, of which `loss` is the mean."""
    learning_rate: float = 1.0
    momentum: float = 0.0
    attached: Mapping[str, Vector] = field(default_factory=dict)
    """`learning_rate`, `momentum` and `attached` are the values that the job was sent with."""
    statistics: Vector | None = None
    """The model's non-trainable state after the job, such as BatchNorm's running mean and variance."""
    returned: Mapping[str, Vector] = field(default_factory=dict)
    """The vectors that the plan's `returns` requested."""
    era: int = 0
    """The number of data replacements on the device before this job's data. `Device.era` is never lower."""
    encapsulated_seed: EncapsulatedSeed | None = None
    """If `delta` is masked, the mask's seed, encrypted for the key holder: the separate service that unmasks sums."""

    @property
    def effective_steps(self) -> float:
        """The sum of the gradients' coefficients in `delta`, which exceeds `steps` under momentum."""
        unapplied_momentum = self.momentum * (1 - self.momentum**self.steps) / (1 - self.momentum)
        return (self.steps - unapplied_momentum) / (1 - self.momentum)


class _RunStateField[T]:
    """An attribute of `RunContext` whose only copy is the field `field_name` of its `RunState`."""

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name

    def __get__(self, run: RunContext, owner: type) -> T:
        value: T = getattr(run.run_state, self._field_name)
        return value

    def __set__(self, run: RunContext, value: T) -> None:
        setattr(run.run_state, self._field_name, value)


@dataclass
class RunContext:
    """The run's state as parts receive it. A user's part may modify only `memory`, `notes` and `wake_at`."""

    run_state: RunState
    """The checkpointed record that stores the `_RunStateField` attributes. Parts access it only through them."""
    weights: Vector
    """The trainable weights of the latest version."""
    past_weights: Callable[[int], Vector | None]
    """Returns the trainable weights of a job's base version, or `None` if that version has been evicted."""
    fleet: Fleet
    spec: ModelSpec
    batch_size: int
    rng: random.Random
    memory: dict[str, Array]
    """The arrays of a user's parts. No built-in part reads or writes them."""
    builtin_arrays: dict[str, Array] = field(default_factory=dict)
    builtin_notes: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, SpillableVector] = field(default_factory=dict)
    """`builtin_arrays`, `builtin_notes` and `tables` hold the state of built-in parts: arrays, JSON values, and vectors
    that may spill to disk. `coordinator.state.builtin_keys` reserves their keys."""
    classes: int = 0
    """The number of trailing weights that are a classifier's biases, one for each class."""
    wake_at: float = math.inf
    """`ready` and `select` are called after each event, and when `seconds` reaches this. They may lower it."""
    score_on_public: Callable[[Vector, Vector | None], PublicSetScore] | None = None
    """Scores trainable weights on the public set, with the given normalization statistics or else the latest ones.

    It is available only if a part has `needs_public_set`.
    """
    workbench: ServerModel | None = None
    """The model and the public set, for parts that compute with them on the coordinator."""
    ineligible_names: set[str] = field(default_factory=set)
    """Under a recipe with `buffering`, the devices that must not be given a job now."""

    version = _RunStateField[int]("version")
    buffer = _RunStateField[list[BufferEntry]]("buffer")
    notes = _RunStateField[dict[str, Any]]("custom_notes")
    """The JSON-serializable state of a user's parts."""
    seconds = _RunStateField[float]("now_s")
    """The current time on the run's clock."""
    rounds = _RunStateField[float]("elapsed_rounds")
    """The number of elapsed rounds. A round is as many updates as there are devices online."""
    restarted_at = _RunStateField[float]("schedule_restart_round")
    """The value of `rounds` when the learning-rate schedule last restarted."""
    steps = _RunStateField[int]("step_count")
    """The number of training steps in all accepted updates."""
    stepped_at = _RunStateField[float]("last_step_at")
    """The value of `seconds` when the newest version was published."""

    def copy_with_state(self, **changes: Any) -> RunContext:
        """Return a context in which `changes` replace those fields of `run_state`. All mappings stay shared."""
        return replace(self, run_state=self.run_state.model_copy(update=changes))

    @property
    def state_mappings(self) -> tuple[dict[str, Any], ...]:
        """The arrays and the notes of both the user's parts and the built-in parts."""
        return self.memory, self.notes, self.builtin_arrays, self.builtin_notes


@dataclass(frozen=True)
class Tailoring:
    """A personalisation request: how one device derives its personal model from the served model."""

    start: Vector | None = None
    """The trainable weights to start from, instead of those of the served model."""
    plan: TrainingPlan | None = None
    """The plan for training on the device's own samples. The result is never uploaded."""
    attached: Mapping[str, Vector] = field(default_factory=dict)


@dataclass(frozen=True)
class CompressionConfig:
    upload: Literal["exact", "quantised", "top-k"] = "exact"
    download: Literal["exact", "patch"] = "exact"
    coarseness: float = 1.0
    """The quantisation step of uploads, relative to the root mean square of the values."""
    keep: float = 0.05
    """The fraction of a delta's elements that a `top-k` upload retains."""

    @property
    def upload_codec(self) -> UploadCodec | None:
        if self.upload == "exact":
            return None
        return UploadCodec(
            relative_step_size=self.coarseness, top_k_fraction=self.keep if self.upload == "top-k" else 1
        )


@dataclass(frozen=True)
class PrivateBufferConfig:
    """Makes the coordinator clip and sum the updates, so parts see only whole buffers. `[privacy]` requires it."""

    size: int | None = None
    """The number of updates in a buffer. `None` derives it from the size of the fleet."""


WeightFunction = Callable[[ClientUpdate, RunContext], float]


class Combiner(Protocol):
    """Merges updates one at a time, so that the coordinator need not hold every buffered delta."""

    def fold(self, update: ClientUpdate, weight: float, run: RunContext) -> None: ...

    def divisor(self, buffer: Sequence[BufferEntry]) -> float:
        """Return the sum of aggregation weights at which `buffer` would produce a full-size server step."""

    def direction(self, run: RunContext) -> Vector:
        """Return the buffer as one change to the weights, and clear the state that `fold` stored."""


def keep_plan_unchanged(plan: TrainingPlan, device: Device, run: RunContext) -> TrainingPlan:
    return plan


def get_empty_attachments(device: Device, run: RunContext) -> Mapping[str, Vector]:
    return {}


def get_constant_rate_factor(run: RunContext) -> float:
    return 1.0


def admit_all_updates(update: ClientUpdate, run: RunContext) -> str | None:
    return None


def keep_weights_unchanged(weights: Vector, run: RunContext) -> Vector:
    return weights


def is_round_complete(run: RunContext) -> bool:
    """Return whether no online device is training the latest version. An offline device does not delay a round."""
    return not any(device.job and device.job.version == run.version for device in run.fleet.training.values())


def serve_latest_weights(served: Vector, weights: Vector, run: RunContext) -> Vector:
    return weights


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The definition of a federated learning method: one part for each decision in the training loop.

    A part that cannot work with some recipes, plans or models defines `conflict(recipe)`, `plan_conflict(plan)` or
    `model_conflict(spec)`. Each returns the reason or `None`, and a reason raises `CoveyError` before the run starts.
    """

    select: Callable[[RunContext], Iterable[Device]]
    """Returns the idle devices that start a job now."""
    steps: Callable[[Device, RunContext], int]
    """Returns the number of local training steps in a device's job."""
    schedule: Callable[[RunContext], float] = get_constant_rate_factor
    """Returns the factor by which the devices' learning rate is multiplied."""
    local: Callable[[TrainingPlan, Device, RunContext], TrainingPlan] = keep_plan_unchanged
    """Returns the job's plan, given the plan from `[training]`."""
    attach: Callable[[Device, RunContext], Mapping[str, Vector]] = get_empty_attachments
    """Returns the named vectors that are sent with the job, for the device's procedure."""
    admit: Callable[[ClientUpdate, RunContext], str | None] = admit_all_updates
    """Returns the reason to reject an update, or `None`."""
    weigh: WeightFunction
    """Returns the aggregation weight of an admitted update."""
    ready: Callable[[RunContext], bool]
    """Returns whether to perform a server step now. It is called only while the buffer is not empty."""
    combine: Combiner
    optimise: Callable[[Vector, RunContext], Vector]
    """Returns the next trainable weights, given the combined direction."""
    refine: Callable[[Vector, RunContext], Vector] = keep_weights_unchanged
    """Returns the weights to publish, given the result of `optimise`."""
    serve: Callable[[Vector, Vector, RunContext], Vector] = serve_latest_weights
    """Returns the model to serve, given the previous served model and the version just published."""
    personalise: Callable[[TrainingPlan, Device, RunContext], Tailoring | None] | None = None
    """Returns how a device personalises the served model, given a plan of one supervised step.

    It is called whenever a device is to evaluate or store a model.
    """
    own_models: bool = False
    """Whether each device trains a local model, which is its personal model, and uploads no weights."""
    buffering: PrivateBufferConfig | None = None
    compression: CompressionConfig = field(default_factory=CompressionConfig)
    abilities: frozenset[Capability] = frozenset()
    """The capabilities that the parts and the procedure need from the training graph, beyond the loss gradient."""
    disclosures: tuple[str, ...] = ()
    """The kinds of data, besides deltas, that a device must agree to upload in order to participate."""
    notices: tuple[str, ...] = ()
    """The messages that are logged when a run starts."""

    def __post_init__(self) -> None:
        self._raise_on_conflict("conflict", self)

    def select_devices(self, run: RunContext) -> list[Device]:
        """Return the devices that `select` starts. A round would never end if devices could rejoin it."""
        devices = list(self.select(run))
        if not devices or self.ready is not is_round_complete:
            return devices
        reported_names = {entry.device for entry in run.buffer}
        return [device for device in devices if device.name not in reported_names]

    def check_plan(self, plan: TrainingPlan) -> None:
        self._raise_on_conflict("plan_conflict", plan)

    def check_model(self, spec: ModelSpec) -> None:
        self._raise_on_conflict("model_conflict", spec)

    @property
    def is_personal(self) -> bool:
        return self.own_models or self.personalise is not None

    @property
    def needs_public_set(self) -> bool:
        return any(getattr(getattr(self, slot.name), "needs_public_set", False) for slot in fields(self))

    @property
    def sends_public_inputs(self) -> bool:
        """Whether the method sends the public set's inputs to every device, and so does not use its labels."""
        return bool(getattr(self.combine, "sends_public_inputs", False))

    def _raise_on_conflict(self, hook_name: str, subject: object) -> None:
        for slot in fields(self):
            part = getattr(self, slot.name)
            # If the slot holds a bound method, the hook is on the method's object.
            find_conflict = getattr(getattr(part, "__self__", part), hook_name, None)
            if find_conflict and (reason := find_conflict(subject)):
                raise CoveyError(f"This method cannot work: {reason}.")
