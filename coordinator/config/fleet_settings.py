"""The `[fleet]` section of `covey.toml`, which describes the devices of simulations, processes and containers."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from coordinator.config_section import ConfigSection

MAX_DEVICE_COUNT = 100_000
_DEFAULT_DEVICE_COUNT = 8

ProfileName = Literal["pi-zero-2w", "pi-4", "pi-5", "jetson-orin-nano"]
FaultMode = Literal[
    "many-samples",
    "few-steps",
    "high-loss",
    "few-seconds",
    "many-seconds",
    "wrong-base",
    "stale-base",
    "scaled",
    "sign-flip",
    "label-flip",
    "worst",
]
DataChangeKind = Literal["classes", "permute", "rotation", "noise", "labels", "files"]


def _validate_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] > interval[1]:
        raise ValueError(f"the interval is {list(interval)}, but the smaller number comes first")
    return interval


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, int | float | str) else value


def _validate_increasing(change_points: tuple[float, ...]) -> tuple[float, ...]:
    if list(change_points) != sorted(set(change_points)):
        raise ValueError(f"the list is {list(change_points)}, but each change must come after the one before")
    return change_points


DurationSeconds = Annotated[float, Field(ge=0.1)]
DeviceCount = Annotated[int, Field(ge=1, le=MAX_DEVICE_COUNT)]
SlowdownFactors = Annotated[
    tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_wrap_scalar), Field(min_length=1)
]


class DeviceConditions(ConfigSection):
    """The emulated conditions of all devices or of one group. Times are seconds since the first job."""

    profile: ProfileName | None = None
    slowdown: SlowdownFactors | None = None
    """Multipliers of the step duration, which are assigned to the devices round-robin."""
    rate_mbit: Annotated[float, Field(ge=0.001)] | None = None
    latency_ms: Annotated[float, Field(ge=0, le=5000)] = 0.0
    offline: tuple[Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_validate_interval)], ...] = ()
    offline_share: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """The fraction of the time that a device spends in random outages."""
    offline_seconds: Annotated[tuple[DurationSeconds, DurationSeconds], AfterValidator(_validate_interval)] = (
        5.0,
        60.0,
    )
    crashes_at: tuple[NonNegativeFloat, ...] = ()
    crash_every_seconds: DurationSeconds | None = None
    restart_seconds: DurationSeconds = 2.0
    joins_at: NonNegativeFloat = 0.0
    leaves_at: NonNegativeFloat | None = None
    changes_at: Annotated[
        tuple[PositiveFloat, ...], BeforeValidator(_wrap_scalar), AfterValidator(_validate_increasing)
    ] = ()
    changes_at_steps: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(_wrap_scalar), AfterValidator(_validate_increasing)
    ] = ()
    change: DataChangeKind = "classes"
    misbehaves: Annotated[tuple[FaultMode, ...], BeforeValidator(_wrap_scalar)] = ()
    misbehaving_share: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The fraction of each group's devices that have the fault modes in `misbehaves`."""
    exaggeration: Annotated[float, Field(ge=1, le=1e12)] = 100.0
    """The factor by which those fault modes distort a value."""
    max_weights: PositiveInt | None = None
    min_samples: PositiveInt | None = None
    """The value of each agent's `--min-samples`. `None` leaves the agent's default."""
    cpus: Annotated[float, Field(ge=0.01)] = 1.0
    memory_mb: Annotated[int, Field(ge=128)] = 512

    @property
    def has_traffic_shaping(self) -> bool:
        return bool(self.rate_mbit or self.latency_ms or self.offline or self.offline_share)

    @property
    def data_change_count(self) -> int:
        return len(self.changes_at or self.changes_at_steps)

    def get_explicit_fields(self) -> dict[str, Any]:
        """Return the conditions that were set explicitly, by name."""
        return {name: getattr(self, name) for name in self.model_fields_set if name in DeviceConditions.model_fields}


# These values are estimated from each board's cores, clock rate, memory and radio. None was measured on a board.
HARDWARE_PROFILES: dict[ProfileName, DeviceConditions] = {
    "pi-zero-2w": DeviceConditions(slowdown=(10,), rate_mbit=20, latency_ms=10, cpus=0.25, memory_mb=512),
    "pi-4": DeviceConditions(slowdown=(3,), rate_mbit=60, latency_ms=5, cpus=0.5, memory_mb=2048),
    "pi-5": DeviceConditions(slowdown=(1,), rate_mbit=100, latency_ms=5, cpus=1, memory_mb=4096),
    "jetson-orin-nano": DeviceConditions(slowdown=(1.3,), rate_mbit=100, latency_ms=5, cpus=1, memory_mb=8192),
}


class DeviceGroupSettings(DeviceConditions):
    count: DeviceCount = 1
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,39}$")] | None = None


class FleetSettings(DeviceConditions):
    wait_for: PositiveInt | None = None
    """The number of devices that must connect before the first job. This wait has no timeout."""
    quorum: DeviceCount | None = None
    """The number of devices that must participate before the run can end or spend a privacy budget."""
    quorum_timeout_seconds: PositiveFloat = 600.0
    devices: DeviceCount | None = None
    step_seconds: Annotated[float, Field(ge=1e-5)] | None = None
    group: tuple[DeviceGroupSettings, ...] = ()

    @property
    def has_quorum(self) -> bool:
        """Whether a quorum applies. `wait_for` replaces the default quorum, a majority of the enrolled devices."""
        return bool(self.quorum or not self.wait_for)

    @property
    def device_count(self) -> int:
        return sum(group.count for group in self.group) or self.devices or _DEFAULT_DEVICE_COUNT

    @property
    def phase_count(self) -> int:
        """The number of data phases, which is one more than the largest number of data changes of any group."""
        return 1 + max(conditions.data_change_count for conditions in self._list_group_conditions())

    def resolve_conditions(self, group: DeviceGroupSettings) -> DeviceConditions:
        """Return the conditions of `group`. Its settings override the fleet's, which override the hardware profile."""
        profile = group.profile or self.profile
        profile_fields = HARDWARE_PROFILES[profile].get_explicit_fields() if profile else {}
        fields = profile_fields | self.get_explicit_fields() | group.get_explicit_fields()
        return DeviceConditions().model_copy(update=fields)

    def _list_group_conditions(self) -> list[DeviceConditions]:
        return [self.resolve_conditions(group) for group in self.group or [DeviceGroupSettings()]]

    @model_validator(mode="after")
    def _validate_combination(self) -> FleetSettings:
        if self.group and self.devices not in (None, self.device_count):
            raise ValueError(f"devices is {self.devices} but the groups hold {self.device_count}; remove devices")
        if self.device_count > MAX_DEVICE_COUNT:
            raise ValueError(f"the groups hold more than {MAX_DEVICE_COUNT} devices; use fewer")
        group_conditions = self._list_group_conditions()
        for conditions in group_conditions:
            if conditions.leaves_at is not None and conditions.leaves_at <= conditions.joins_at:
                raise ValueError(f"leaves_at must come after joins_at, which is {conditions.joins_at:g}")
        if any(conditions.changes_at and conditions.changes_at_steps for conditions in group_conditions):
            raise ValueError("data changes by time or by steps, not both; set changes_at or changes_at_steps to []")
        if self.change != "files" and any(conditions.change == "files" for conditions in group_conditions):
            raise ValueError('change = "files" defines the layout of --data-dir, so it belongs in [fleet], not a group')
        if self.change == "files" and any(conditions.change != "files" for conditions in group_conditions):
            raise ValueError('with change = "files", no group can set another change; remove it from the group')
        if all(conditions.joins_at for conditions in group_conditions):
            raise ValueError("time counts from the first job, so some device must have joins_at = 0")
        return self
