"""The summary of a run, which `run` and `emulate` return and `status` prints. Its field names are public JSON."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from coordinator.state.builtin_keys import ANOMALY_REASON_KEY, GROUP_ID_KEY
from coordinator.state.checkpoint import (
    AggregatedMetrics,
    QuorumState,
    RobustMetrics,
    RunState,
    ScalingMismatch,
    StopReason,
)
from coordinator.state.fleet import Device
from coordinator.state.privacy_budget import PrivacyState
from coordinator.state.unusable_labels import describe_unusable_labels
from fleet_protocol.data_model import DataModel
from fleet_protocol.messages import DatasetStats, HardwareInfo, HeldOutScore


class RunLabel(NamedTuple):
    number: int
    kind: str
    method: str
    class_names: tuple[str, ...] = ()


class DeviceSummary(DataModel):
    name: str
    state: str
    samples: int
    updates: int
    refused: int
    """The number of rejected updates."""
    loss: float | None
    """The mean training loss of the device's last accepted job."""
    staleness: int | None
    cut_short: str | None
    """The reason why the last update had fewer steps than its job specified."""
    problem: str | None
    """The result of `describe_device_error`."""
    failures_in_a_row: int
    unavailable: str | None = None
    """The reason why the device currently takes no jobs."""
    board: HardwareInfo | None = None
    """The hardware as last reported. A simulated device has none."""
    stock: DatasetStats | None = None
    """The statistics of the device's dataset, as last reported."""
    score: HeldOutScore | None = None
    """The last score on the device's held-out samples."""
    group: int | None = None
    """The index of the device's group, under a method that groups similar devices."""


class RunSummary(DataModel):
    run: int
    kind: str
    method: str
    running: bool
    paused: bool
    stopped_by: StopReason | Literal["interrupted", "failed"] | None
    failure: str | None = None
    """The error that ended the run, if it failed."""
    accuracy: float | None
    loss: float | None
    """The served model's scores on the test set, or else those of the devices' models on held-out samples."""
    robust: RobustMetrics | None = None
    """The same scores with each device's sample count and loss clipped, if any was above its limit."""
    held_out: AggregatedMetrics | None = None
    own_models: bool = False
    """Whether each device trains a local model.

    If so, the global model is untrained, and only `held_out.personal` is meaningful.
    """
    forgetting: float | None = None
    epsilon: float | None = None
    """The largest epsilon that any device has spent, if the run has a budget."""
    budget: float | None = None
    """The privacy budget, as an epsilon."""
    delta: float | None = None
    masked: bool = False
    waiting: str | None = None
    """What the run waits for: `[fleet] wait_for`, its quorum, a suitable scaling, or a private release."""
    quorum: QuorumState | None = None
    """Set while fewer devices participate than the quorum requires, and if the run ended without a quorum."""
    scaling_mismatch: ScalingMismatch | None = None
    """Set while the feature scaling does not suit most devices."""
    classes: tuple[str, ...] = ()
    """The class names, if there are any."""
    served_version: int
    versions: int
    updates: int
    steps: int = 0
    refused: int
    seconds: float
    bytes_up: int
    bytes_down: int
    devices: list[DeviceSummary]


SummaryCallback = Callable[[RunSummary], None]


def summarise_run(
    label: RunLabel, state: RunState, devices: Iterable[Device], *, is_running: bool, failure: str | None = None
) -> RunSummary:
    is_running = is_running and not state.stop_reason
    privacy = state.privacy or PrivacyState()
    served = state.served_evaluation
    failure = None if is_running or state.stop_reason else failure
    is_awaiting_devices = state.missing_device_count and state.elapsed_s is None
    device_wait = (
        f"[fleet] wait_for needs {state.missing_device_count} more to connect" if is_awaiting_devices else None
    )
    scaling_wait = state.scaling_mismatch.describe_wait() if state.scaling_mismatch else None
    waiting = "; ".join(filter(None, (privacy.wait_reason or device_wait, scaling_wait, describe_quorum_wait(state))))
    return RunSummary(
        run=label.number,
        kind=label.kind,
        method=label.method,
        running=is_running,
        paused=state.is_paused,
        stopped_by=state.stop_reason or (None if is_running else "failed" if failure else "interrupted"),
        failure=failure,
        accuracy=served.accuracy if served else None,
        loss=served.loss if served else None,
        robust=served.robust if served else None,
        held_out=state.held_out_metrics,
        own_models=state.uses_local_models,
        forgetting=served.forgetting if served else None,
        epsilon=privacy.max_spent_epsilon,
        budget=privacy.epsilon_budget,
        delta=privacy.delta,
        masked=privacy.is_masked,
        waiting=(waiting or None) if is_running else None,
        quorum=state.quorum.model_copy() if state.quorum.missing_count else None,
        scaling_mismatch=state.scaling_mismatch,
        classes=label.class_names,
        served_version=served.version if served else 0,
        versions=state.version,
        updates=state.update_count,
        steps=state.step_count,
        refused=state.rejected_update_count,
        seconds=round(state.now_s, 3),
        bytes_up=state.bytes_up,
        bytes_down=state.bytes_down,
        devices=[_summarise_device(device, is_running) for device in sorted(devices, key=lambda device: device.name)],
    )


def describe_quorum_wait(state: RunState) -> str | None:
    quorum = state.quorum
    if not quorum.is_waiting:
        return None
    blocked_action = "spend its privacy budget" if state.is_budget_awaiting_quorum else "end"
    details = f"[fleet] quorum is {quorum.required_count}"
    if quorum.enrolled_count:
        details += f", {quorum.enrolled_count} enrolled"
    if quorum.token_use_count:
        details += f", {quorum.token_use_count} more may join by token"
    devices = "1 more device" if quorum.missing_count == 1 else f"{quorum.missing_count} more devices"
    timeout = f"it continues without them if none joins within {quorum.timeout_s - quorum.waited_s:.0f} s"
    return f"the run needs {devices} to take part before it can {blocked_action} ({details}); {timeout}"


def describe_device_error(device: Device) -> str | None:
    """Return the last error of `device`, or else its anomaly reason, followed by any unusable labels."""
    descriptions = device.last_error or get_anomaly_reason(device), describe_unusable_labels(device.dataset_stats)
    return "; ".join(filter(None, descriptions)) or None


def get_anomaly_reason(device: Device) -> str | None:
    reason = device.builtin_notes.get(ANOMALY_REASON_KEY)
    return reason if isinstance(reason, str) else None


def get_group_index(device: Device) -> int | None:
    """Return the index of the device's group, or `None` if no integer is stored.

    In a run stored by an older Covey, a custom part may have written any value under this key.
    """
    group = device.builtin_notes.get(GROUP_ID_KEY)
    return group if isinstance(group, int) else None


def _summarise_device(device: Device, is_running: bool) -> DeviceSummary:
    return DeviceSummary(
        name=device.name,
        state=device.state if is_running else "stopped",
        samples=device.sample_count,
        updates=device.update_count,
        refused=device.rejected_update_count,
        loss=device.loss,
        staleness=device.staleness,
        cut_short=device.early_stop_reason,
        problem=describe_device_error(device),
        failures_in_a_row=device.consecutive_failure_count,
        unavailable=device.unavailable_reason if is_running else None,
        board=device.hardware,
        stock=device.dataset_stats,
        score=device.held_out_score,
        group=get_group_index(device),
    )
