"""The root pydantic model of `covey.toml`, its smaller sections, and the recipe that the settings select.

A recipe is the set of parts that make up a training method, one part per slot. A preset is a named method that builds a
recipe from its options, and a custom part is user code that replaces the part in one slot.
"""

import base64
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from coordinator.config.broker_settings import BrokerSettings
from coordinator.config.dashboard_settings import DashboardSettings
from coordinator.config.data_settings import DataSettings
from coordinator.config.fleet_settings import FleetSettings
from coordinator.config.model_settings import ModelSettings
from coordinator.config.privacy_settings import ENABLING_KEYS, PRIVATE_METHOD_NAME, PrivacySettings
from coordinator.config.split_settings import SplitSettings
from coordinator.config_section import ConfigSection
from coordinator.methods.custom_parts import CUSTOMIZABLE_SLOTS, CustomPart, CustomPartReference
from coordinator.methods.learning_rate_schedules import CosineDecay, InverseTimeDecay
from coordinator.methods.pacing import FixedEpochCount, FixedStepCount
from coordinator.methods.preset import DecayFactor, PositiveFraction, Preset
from coordinator.methods.recipe import Recipe, get_constant_rate_factor
from coordinator.methods.registry import PRESETS, is_builtin_preset
from fleet_protocol.errors import CoveyError
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples

MAX_BATCH_SIZE = 1_000_000
MAX_JOB_STEPS = 10**9
MAX_JOB_EPOCHS = 100_000
_DEFAULT_SCHEDULE_ROUNDS = 100
_DEFAULT_HELD_OUT_FRACTION = 0.2
_POST_RELEASE_SLOTS = ("schedule", "optimise", "refine", "serve")
"""The recipe slots that see only released sums, and may therefore hold custom parts in a private run."""


class TrainingSettings(ConfigSection):
    learning_rate: PositiveFloat | None = None
    batch_size: Annotated[int, Field(gt=0, le=MAX_BATCH_SIZE)] = 32
    optimiser: Literal["sgd", "adam"] = "sgd"
    momentum: DecayFactor = 0.0
    weight_decay: NonNegativeFloat = 0.0
    proximal: NonNegativeFloat = 0.0
    steps: Annotated[int, Field(gt=0, le=MAX_JOB_STEPS)] | None = None
    epochs: Annotated[int, Field(gt=0, le=MAX_JOB_EPOCHS)] | None = None
    deadline_seconds: PositiveFloat | None = None
    schedule: Literal["constant", "inverse", "cosine"] | None = None
    schedule_rounds: PositiveFloat | None = None

    def create_plan(self, step_count: int, seed: int, learning_rate_factor: float = 1.0) -> TrainingPlan:
        default_learning_rate = 0.001 if self.optimiser == "adam" else 0.05
        return TrainingPlan(
            steps=step_count,
            batch_size=self.batch_size,
            learning_rate=learning_rate_factor * (self.learning_rate or default_learning_rate),
            optimiser=self.optimiser,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            proximal=self.proximal,
            seed=seed,
            deadline_s=self.deadline_seconds,
        )

    @model_validator(mode="after")
    def _validate_combination(self) -> TrainingSettings:
        if self.steps and self.epochs:
            raise ValueError("steps and epochs both set the length of a job; keep one")
        if self.momentum and self.optimiser == "adam":
            raise ValueError("momentum applies only to optimiser = 'sgd'; remove it")
        if self.schedule_rounds and self.schedule in (None, "constant"):
            raise ValueError('schedule_rounds needs schedule = "inverse" or "cosine"')
        return self


class MethodSettings(ConfigSection):
    """The `[method]` section. Its extra keys are options of the preset `name`, or references to custom parts."""

    model_config = ConfigDict(extra="allow")

    name: str = "default"
    sources: dict[str, str] = Field(default_factory=dict)
    """The source code of the custom parts, by file name. `Project.load` sets this field."""
    files: dict[str, str] = Field(default_factory=dict)
    """The base64 content of the preset's input files, by file name. `Project.load` sets this field."""

    def create_preset(self) -> Preset:
        slots = {reference.slot for reference in self.list_part_references()}
        options = {key: value for key, value in (self.model_extra or {}).items() if key not in slots}
        files = {name: base64.b64decode(text) for name, text in self.files.items()}
        return PRESETS[self.name].model_validate(options).attach_files(files)

    def list_part_references(self) -> list[CustomPartReference]:
        extra_keys = self.model_extra or {}
        preset_options = PRESETS[self.name].model_fields
        return [
            CustomPartReference.from_setting(slot, extra_keys[slot])
            for slot in CUSTOMIZABLE_SLOTS
            if slot in extra_keys and slot not in preset_options
        ]

    @property
    def has_user_parts(self) -> bool:
        """Whether the method has a custom part, or is a preset that the user registered."""
        return bool(self.list_part_references()) or not is_builtin_preset(self.name)

    def load_custom_parts(self) -> dict[str, CustomPart]:
        """Return the custom parts by recipe slot."""
        return {
            reference.slot: reference.load_part(self.sources[reference.file_name])
            for reference in self.list_part_references()
        }


class CompressionSettings(ConfigSection):
    """The `[compression]` section. A setting that is `None` takes the method's value."""

    upload: Literal["exact", "quantised", "top-k"] | None = None
    download: Literal["exact", "patch"] | None = None
    coarseness: Annotated[float, Field(gt=0, le=3)] | None = None
    """The multiplier of the quantization step."""
    keep: PositiveFraction | None = None
    """The fraction of an update's values that a `top-k` upload sends."""


class MembershipSettings(ConfigSection):
    departs_after_seconds: NonNegativeFloat = 60.0
    departs_after_rounds: NonNegativeFloat = 30.0
    on_departure: Literal["exclude", "keep", "rule"] = "exclude"
    """Whether a departed device leaves the training objective. `rule` excludes it only if enough training remains."""
    restart: bool = True
    """Whether a change of the training objective restarts the learning-rate schedule."""
    boost: bool = True
    """Whether the first updates of a device that joins late or rejoins get a higher weight."""


class StopSettings(ConfigSection):
    accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    versions: PositiveInt | None = None
    seconds: PositiveFloat | None = None
    steps: PositiveInt | None = None


class EvaluationSettings(ConfigSection):
    every_seconds: NonNegativeFloat | None = None


class Settings(ConfigSection):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    training: TrainingSettings = TrainingSettings()
    method: MethodSettings = MethodSettings()
    compression: CompressionSettings = CompressionSettings()
    membership: MembershipSettings = MembershipSettings()
    stop: StopSettings = StopSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    broker: BrokerSettings = BrokerSettings()
    dashboard: DashboardSettings = DashboardSettings()
    fleet: FleetSettings = FleetSettings()
    split: SplitSettings = SplitSettings()
    privacy: PrivacySettings = PrivacySettings()
    _public_set: Samples | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_to_private_method(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        privacy = table.get("privacy")
        method = table.get("method", {})
        if isinstance(privacy, dict) and isinstance(method, dict) and any(map(privacy.get, ENABLING_KEYS)):
            return table | {"method": {"name": PRIVATE_METHOD_NAME} | method}
        return table

    @property
    def public_set(self) -> Samples | None:
        """The public set, if the method needs one. It is copied with the settings, so worker processes have it."""
        return self._public_set

    @property
    def held_out_fraction(self) -> float:
        """The fraction of each device's samples that is held out for evaluation.

        The default is 0 under a privacy budget. It is also 0 if there is a test set, unless devices must choose between
        a personal model and the global model.
        """
        if self.data.held_out is not None:
            return self.data.held_out
        if self.privacy.epsilon or (self.data.test and not self.build_recipe().is_personal):
            return 0.0
        return _DEFAULT_HELD_OUT_FRACTION

    def with_public_set(self, samples: Samples) -> Settings:
        settings = self.model_copy()
        settings._public_set = samples
        return settings

    def build_recipe(self) -> Recipe:
        """Return the preset's recipe, overridden by `[training]`, `[compression]` and the custom parts."""
        recipe = self.method.create_preset().recipe()
        training = self.training
        compression = replace(recipe.compression, **self.compression.model_dump(exclude_none=True))
        changes: dict[str, Any] = {"compression": compression}
        if training.steps:
            changes["steps"] = FixedStepCount(training.steps)
        elif training.epochs:
            changes["steps"] = FixedEpochCount(training.epochs)
        if training.schedule:
            rounds = training.schedule_rounds or _DEFAULT_SCHEDULE_ROUNDS
            schedules = {
                "constant": get_constant_rate_factor,
                "inverse": InverseTimeDecay(rounds),
                "cosine": CosineDecay(rounds),
            }
            changes["schedule"] = schedules[training.schedule]
        changes.update(self.method.load_custom_parts())
        recipe = replace(recipe, **changes)
        _validate_privacy_compatibility(self, recipe)
        recipe.check_plan(training.create_plan(1, self.seed).model_copy(update={"upload": compression.upload_codec}))
        return recipe


def _validate_privacy_compatibility(settings: Settings, recipe: Recipe) -> None:
    """Raise `CoveyError` if a setting or a part of `recipe` would break the guarantee of `[privacy]`."""
    method = settings.method
    if recipe.buffering is None:
        if settings.privacy.is_enabled:
            raise CoveyError(
                f"The method {method.name} reads individual, unclipped updates, which [privacy] forbids.",
                hint=f'Remove [method] name, or set it to "{PRIVATE_METHOD_NAME}".',
            )
        return
    for reference in method.list_part_references():
        if reference.slot not in _POST_RELEASE_SLOTS:
            raise CoveyError(
                f"A custom part in method.{reference.slot} could single a device out, which the method {method.name} "
                "forbids.",
                hint=f"Remove it; you may replace {', '.join(_POST_RELEASE_SLOTS)}.",
            )
    if recipe.compression.upload != "exact":
        raise CoveyError(
            "A compressed update cannot be masked, and its error feedback would exceed the clip norm.",
            hint="Remove [compression] upload; downloads may be compressed.",
        )
    if settings.privacy.epsilon and settings.data.held_out:
        raise CoveyError(
            "Metrics on devices' held-out samples carry no noise, and they select the served model, so [privacy] "
            "epsilon would not hold.",
            hint="Remove [data] held_out, and evaluate on [data] test.",
        )
    if settings.privacy.epsilon and settings.data.standardise:
        raise CoveyError(
            "[data] standardise puts devices' feature sums in the model without noise, so [privacy] epsilon would not "
            "hold.",
            hint="Set standardise = false, and scale x in the model by public constants.",
        )
