"""The coordinator's record of each device, and the lifecycle that `Fleet` moves it through.

| `Fleet` method   | From                 | To                                                        |
|------------------|----------------------|-----------------------------------------------------------|
| mark_online      | any                  | IDLE, or TRAINING or BACKOFF if that is still in progress |
| open_job         | IDLE                 | TRAINING                                                  |
| close_job        | TRAINING             | IDLE                                                      |
| start_backoff    | IDLE                 | BACKOFF                                                   |
| end_backoff      | BACKOFF              | IDLE                                                      |
| mark_offline     | any                  | OFFLINE or DEPARTED; with a reason, UNAVAILABLE           |
| mark_unavailable | any                  | UNAVAILABLE                                               |
| mark_departed    | OFFLINE, UNAVAILABLE | DEPARTED; an unavailable device remains UNAVAILABLE       |
| mark_revoked     | OFFLINE, DEPARTED    | DEPARTED                                                  |

A job or a backoff persists across a disconnection. `close_job`, `start_backoff` and `end_backoff` therefore also
apply to a device that is not online, and then leave its status unchanged.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from pydantic import ConfigDict, Field

from coordinator.state.clock import RunClock
from coordinator.state.event_log import EventLog, JobClosedEvent, JobOutcome, OfflineEvent
from fleet_protocol.data_model import DataModel
from fleet_protocol.messages import DatasetStats, FeatureMoments, HardwareInfo, HeldOutScore, Job, JobPhase, UpdateAck

_MAX_STEP_S = 1e5
"""The limit on a reported step duration, which keeps sums of durations finite."""


class DeviceStatus(StrEnum):
    IDLE = "idle"
    TRAINING = "training"
    BACKOFF = "resting"
    """The device's last job failed, so it gets no other until its backoff ends."""
    UNAVAILABLE = "unavailable"
    """The agent is connected, but reports a reason why it takes no jobs."""
    OFFLINE = "absent"
    DEPARTED = "departed"
    """The device has been revoked, or offline for longer than `[membership]` allows."""


class Device(DataModel):
    """The stored record of one device. Only this module assigns the fields that make up its lifecycle."""

    # By default, infinity and NaN in `notes` would be stored as null.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    sample_count: int = Field(alias="samples")
    session_id: str = Field(default="", alias="session")
    is_online: bool = Field(default=False, alias="present")
    offline_since: tuple[float, float] | None = Field(default=None, alias="absent_since")
    """The run's seconds and rounds when the device went offline."""
    offline_interval: tuple[float, str | None] | None = Field(default=None, alias="spell")
    """For the event log: the start of the current offline interval, and its `unavailable_reason`."""
    has_departed: bool = Field(default=False, alias="departed")
    is_excluded: bool = Field(default=False, alias="excluded")
    """Whether the device has departed and has been removed from the training objective."""
    is_revoked: bool = False
    updates_since_boost: int | None = None
    """The number of accepted updates since the device's last boost began, or `None` if it was never boosted."""
    max_weight_count: int | None = Field(default=None, alias="max_weights")
    in_backoff: bool = Field(default=False, alias="resting")
    """Whether the device gets no job for a while, because its last one failed."""
    phase: JobPhase = JobPhase.IDLE
    job: Job | None = None
    """The only job whose update can still be accepted. Closing it ensures that an update counts only once."""
    job_count: int = Field(default=0, alias="jobs")
    leased_at: float = 0.0
    """The run's seconds when the last job was leased."""
    step_s: float | None = None
    link_s: float | None = None
    """Running estimates of the duration of a step, and of the time per job that is not spent on training."""
    job_s: float | None = None
    """The estimated duration of a job with as many steps as the last, from `step_s` and `link_s`."""
    recent_job_timings: tuple[tuple[int, float], ...] = Field(default=(), alias="last_jobs")
    """The step counts of the last two jobs, and their total durations on the coordinator's clock."""
    builtin_notes: dict[str, Any] = Field(default={}, alias="notes")
    custom_notes: dict[str, Any] = {}
    """The per-device state of the recipe's built-in parts and custom parts. Both are saved with each job or update."""
    last_ack: UpdateAck | None = Field(default=None, alias="last_receipt")
    update_count: int = Field(default=0, alias="updates")
    discarded_update_count: int = Field(default=0, alias="discarded_updates")
    """The part of `update_count` that was accepted before training restarted under a new scaling."""
    rejected_update_count: int = Field(default=0, alias="refused")
    consecutive_failure_count: int = Field(default=0, alias="failures_in_a_row")
    last_error: str | None = Field(default=None, alias="problem")
    """The reason why the last job produced no accepted update, or `None`."""
    loss: float | None = None
    staleness: int | None = None
    staleness_sum: int = 0
    """The total staleness of the accepted updates."""
    early_stop_reason: str | None = Field(default=None, alias="cut_short")
    """The reason why the last update had fewer steps than its job specified, or `None`."""
    hardware: HardwareInfo | None = Field(default=None, alias="board")
    unavailable_reason: str | None = Field(default=None, alias="unavailable")
    """The reason why a connected agent takes no jobs. The device counts as offline once its job is closed."""
    dataset_stats: DatasetStats | None = Field(default=None, alias="stock")
    era: int = 0
    """The number of times that the device has reported that most of its data was replaced."""
    held_out_score: HeldOutScore | None = Field(default=None, alias="score")
    feature_moments: FeatureMoments | None = Field(default=None, alias="feature_sums")
    """The device's sample count and per-feature sums. They are stored only until the scaling is final."""
    has_aggregated_moments: bool = Field(default=False, alias="has_pooled_sums")
    has_shared_sums: bool = False
    """Whether the last aggregated report of the device contained feature sums."""
    fits_scaling: bool | None = None
    """The device's last report of whether the scaling suits its data."""

    @property
    def notes(self) -> dict[str, Any]:
        """`custom_notes`, as custom parts access it. It is a property because the stored key `notes` is taken.

        That key holds `builtin_notes`.
        """
        return self.custom_notes

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self.custom_notes = notes

    @property
    def has_contributed(self) -> bool:
        return self.update_count > self.discarded_update_count

    @property
    def is_participant(self) -> bool:
        """Whether the device counts towards the quorum: it has contributed, or is idle but not selected."""
        is_unselected = self.is_online and self.job is None and not self.consecutive_failure_count
        return not self.is_revoked and (self.has_contributed or is_unselected)

    def record_timing(self, step_count: int, training_s: float, total_s: float) -> None:
        step_s = min(max(1e-6, training_s / step_count), _MAX_STEP_S)
        link_s = max(0.0, total_s - training_s)
        self.step_s = (step_s + (self.step_s or step_s)) / 2
        # One outage says little about the link, so the estimate falls immediately but rises gradually.
        self.link_s = link_s if self.link_s is None else min(link_s, 1.5 * self.link_s + self.step_s)
        self.job_s = self.link_s + step_count * self.step_s
        self.recent_job_timings = (*self.recent_job_timings[-1:], (step_count, total_s))

    @property
    def status(self) -> DeviceStatus:
        if self.is_online:
            if self.in_backoff:
                return DeviceStatus.BACKOFF
            return DeviceStatus.IDLE if self.job is None else DeviceStatus.TRAINING
        if self.unavailable_reason:
            return DeviceStatus.UNAVAILABLE
        return DeviceStatus.DEPARTED if self.has_departed else DeviceStatus.OFFLINE

    @property
    def state(self) -> str:
        """The status as reports show it, with the job's phase in place of IDLE or TRAINING."""
        status = self.status
        return self.phase.value if status in (DeviceStatus.IDLE, DeviceStatus.TRAINING) else status.value

    def copy_after_restart(self) -> Device:
        """Return the record that a restarted coordinator begins with.

        A training device is assumed to be online, so that the current round can complete after the restart. Other
        devices must report their status again.
        """
        return self.model_copy(update={"is_online": self.is_online and self.job is not None})

    def copy_after_renumbering(self) -> Device:
        """Return the record for a run whose job IDs are no longer valid: offline, with no job or acknowledgement."""
        return self.model_copy(update={"job": None, "phase": JobPhase.IDLE, "last_ack": None, "is_online": False})


class Fleet:
    """Owns the devices' lifecycle, and indexes them by status so that an update's cost does not grow with the fleet."""

    def __init__(self, devices: Iterable[Device] = (), clock: RunClock | None = None) -> None:
        self._clock = clock or RunClock()
        self.devices: dict[str, Device] = {}
        self.online: dict[str, Device] = {}
        self.idle: dict[str, Device] = {}
        """The online devices that can take a job, longest waiting first."""
        self.training: dict[str, Device] = {}
        """The online devices with an open job."""
        self.offline_with_job: dict[str, Device] = {}
        """The offline devices with an open job, whose update may still arrive."""
        self.offline: dict[str, Device] = {}
        """The offline devices that have not departed."""
        self.unavailable: dict[str, Device] = {}
        """The devices that are connected, but report a reason why they take no jobs."""
        self.participants: dict[str, Device] = {}
        self.member_sample_counts: dict[str, int] = {}
        """The sample count of each device that the model is trained for."""
        self.total_sample_count = 0
        self.event_log = EventLog(self._clock)
        self._changed_devices: dict[str, Device] = {}
        for device in devices:
            self._update_indexes(device)
            self._update_offline_interval(device)

    def list_connected_devices(self) -> list[Device]:
        return [*self.online.values(), *self.unavailable.values()]

    def list_devices_with_jobs(self) -> list[Device]:
        return [*self.training.values(), *self.offline_with_job.values()]

    def mark_online(self, device: Device, session_id: str) -> None:
        """Make `device` an active member. A new `session_id` means that its agent restarted, which ends a backoff."""
        if session_id != device.session_id:
            device.in_backoff = False
        device.session_id = session_id
        device.is_online = True
        device.offline_since = None
        device.has_departed = device.is_excluded = device.is_revoked = False
        self.file(device)

    def open_job(self, device: Device, job: Job) -> None:
        assert device.status is DeviceStatus.IDLE, f"{device.name} is {device.status.name}; expected IDLE"
        device.job = job
        device.job_count = job.id.number
        device.phase = JobPhase.TRAINING
        device.leased_at = self._clock.now_s
        self.file(device)

    def close_job(self, device: Device, outcome: JobOutcome = JobOutcome.DROPPED) -> None:
        """Close the open job of `device`, if it has one, and log its `outcome`."""
        if device.job:
            staleness = device.staleness if outcome in (JobOutcome.ACCEPTED, JobOutcome.PARTIAL) else None
            event = JobClosedEvent(device.name, device.leased_at, self._clock.now_s, outcome.value, staleness)
            self.event_log.record_event(event)
        device.job = None
        device.phase = JobPhase.IDLE
        self.file(device)

    def start_backoff(self, device: Device, reason: str) -> None:
        device.in_backoff = True
        device.consecutive_failure_count += 1
        device.last_error = reason
        self.file(device)

    def end_backoff(self, device: Device) -> None:
        device.in_backoff = False
        self.file(device)

    def mark_offline(self, device: Device, unavailable_reason: str | None) -> None:
        """Stop leasing jobs to `device`. It counts as connected only if there is an `unavailable_reason`."""
        device.is_online = False
        device.unavailable_reason = unavailable_reason
        if device.sample_count:
            self.start_offline_timer(device)
        self.file(device)

    def mark_unavailable(self, device: Device, session_id: str, reason: str) -> None:
        """Record that the agent of `device` is connected in `session_id`, and takes no jobs because of `reason`."""
        device.session_id = session_id
        device.in_backoff = False
        self.mark_offline(device, reason)

    def mark_departed(self, device: Device, *, is_excluded: bool) -> None:
        assert not device.is_online, f"{device.name} is {device.status.name}; expected OFFLINE or UNAVAILABLE"
        device.has_departed = True
        device.is_excluded = is_excluded
        self.file(device)

    def mark_revoked(self, device: Device) -> None:
        self.start_offline_timer(device)
        device.has_departed = device.is_excluded = device.is_revoked = True
        device.last_error = "it has been revoked"
        self.file(device)

    def start_offline_timer(self, device: Device) -> tuple[float, float]:
        """Return `device.offline_since`, after setting it to the run's current seconds and rounds if it is unset."""
        device.offline_since = device.offline_since or (self._clock.now_s, self._clock.elapsed_rounds)
        return device.offline_since

    def set_phase(self, device: Device, phase: JobPhase) -> None:
        """Record the progress of the open job. This changes no status, so the device is not marked as changed."""
        device.phase = phase

    def set_unavailable_reason(self, device: Device, reason: str | None) -> None:
        """Record the `reason` that a device reports while it is online. It takes effect at `mark_offline`."""
        device.unavailable_reason = reason

    def skip_job_numbers(self, device: Device, last_job_number: int) -> None:
        """Continue numbering the jobs of `device` after `last_job_number`, whose record has been lost."""
        device.job_count = last_job_number

    def reset_history(self) -> None:
        """Clear each device's training history. Call this when the clock's round count restarts from 0."""
        for device in self.devices.values():
            device.offline_since = device.offline_since and (device.offline_since[0], 0.0)
            device.discarded_update_count = device.update_count
            device.updates_since_boost = None
            device.held_out_score = None
            device.builtin_notes = {}
            device.custom_notes = {}
            self.file(device)

    def file(self, device: Device) -> None:
        """Re-index `device` and include it in the next checkpoint. Call this after every change to its record."""
        self._update_indexes(device)
        self._update_offline_interval(device)
        if device.hardware and device.hardware.temperature_c is not None:
            self.event_log.record_temperature(device.name, device.hardware.temperature_c)

    def _update_offline_interval(self, device: Device) -> None:
        now_s = self._clock.now_s
        if device.offline_interval and (device.is_online or device.offline_interval[1] != device.unavailable_reason):
            started_at, reason = device.offline_interval
            device.offline_interval = None
            if now_s > started_at:
                self.event_log.record_event(OfflineEvent(device.name, started_at, now_s, reason))
        if not (device.is_online or device.offline_interval):
            device.offline_interval = now_s, device.unavailable_reason

    def _update_indexes(self, device: Device) -> None:
        self.devices[device.name] = self._changed_devices[device.name] = device
        self.total_sample_count -= self.member_sample_counts.pop(device.name, 0)
        if device.sample_count and not device.is_excluded:
            self.member_sample_counts[device.name] = device.sample_count
            self.total_sample_count += device.sample_count
        status = device.status
        for index, is_member in (
            (self.online, device.is_online),
            (self.participants, device.is_participant),
            (self.idle, status is DeviceStatus.IDLE),
            (self.training, device.is_online and device.job is not None),
            (self.offline, not device.is_online and not device.has_departed),
            (self.offline_with_job, not device.is_online and device.job is not None),
            (self.unavailable, status is DeviceStatus.UNAVAILABLE),
        ):
            if is_member:
                index[device.name] = device
            else:
                index.pop(device.name, None)

    @property
    def has_changed(self) -> bool:
        return bool(self._changed_devices)

    @property
    def changed_devices(self) -> Iterable[Device]:
        return self._changed_devices.values()

    def drain_changed_devices(self) -> list[Device]:
        devices = list(self._changed_devices.values())
        self._changed_devices = {}
        return devices
