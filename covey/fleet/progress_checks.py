"""Detects an emulated run that cannot progress. A real coordinator would wait for an operator to repair devices."""

import math

from coordinator.state.summary import RunSummary
from covey.fleet.cast import Cast
from covey.fleet.privacy_checks import check_private_buffer_can_fill
from covey.fleet.sample_count_checks import check_sufficient_samples, find_devices_with_insufficient_samples
from edge_agent.data.preparation import MIN_SAMPLES_FOR_MOMENTS
from fleet_protocol.errors import CoveyError
from fleet_protocol.reasons import Reason, decode_reason
from model_runtime.data import NoDataError

EMPTY_PHASE_ERROR = NoDataError("The device has no samples in this phase.", Reason.NO_DATA_FILES.value)
"""The reason code is the one that a real agent reports for an empty data directory."""
_MAX_CONSECUTIVE_FAILURES = 3
_DATA_DETECTION_TIMEOUT_S = 30.0
"""An agent detects and reports new data well within this time."""
_TRANSIENT_REASONS = (Reason.LOADING_DATA, Reason.AWAITING_SCALING)


def check_run_can_progress(fleet: Cast, summary: RunSummary) -> None:
    """Raise `CoveyError` if the run can never meet a stop rule, or never learn anything."""
    _check_scaling(fleet, summary)
    check_sufficient_samples(fleet.devices, fleet.settings, summary)
    undersized_names = find_devices_with_insufficient_samples(summary)
    _check_data_availability(fleet, summary, undersized_names)
    _check_present_devices(fleet, summary, undersized_names)
    check_private_buffer_can_fill(fleet, summary)


def _check_scaling(fleet: Cast, summary: RunSummary) -> None:
    data = fleet.settings.data
    max_sample_count = max(len(device.data) for device in fleet.devices)
    if data.standardise and not data.test and max_sample_count < MIN_SAMPLES_FOR_MOMENTS:
        raise CoveyError(
            f"[data] standardise needs a test set or a device with {MIN_SAMPLES_FOR_MOMENTS} samples, and the largest "
            f"has {max_sample_count}.",
            hint="Use fewer devices, or set [data] standardise = false.",
        )
    last_join_at = max(device.conditions.joins_at for device in fleet.devices)
    detection_deadline = max(_get_last_change_time(fleet), last_join_at) + _DATA_DETECTION_TIMEOUT_S
    mismatch = summary.scaling_mismatch
    if mismatch and summary.seconds > detection_deadline:
        raise CoveyError(
            f"The feature scaling does not suit {mismatch.mismatch_count} of {mismatch.device_count} devices, which "
            f"have fewer than {MIN_SAMPLES_FOR_MOMENTS} samples and so share no feature moments.",
            hint="Use fewer devices, set [data] test, or set [data] standardise = false.",
        )


def _check_data_availability(fleet: Cast, summary: RunSummary, undersized_names: set[str]) -> None:
    phased_names = {device.name for device in fleet.devices if device.has_phases}
    reasons = {device.name: decode_reason(device.unavailable) for device in summary.devices}
    waiting_names = undersized_names | {name for name in phased_names if reasons.get(name) is Reason.NO_DATA_FILES}
    for device in summary.devices:
        if device.unavailable and reasons[device.name] not in _TRANSIENT_REASONS and device.name not in waiting_names:
            raise CoveyError(
                f"{device.name} cannot train: {device.unavailable}.", hint="Test its data with `covey check`."
            )
    if len(waiting_names) != len(fleet.devices):
        return
    if phased_names and not summary.seconds and not summary.updates:
        raise CoveyError("No device has enough samples in phase 0.", hint="Add data, or lower [fleet] min_samples.")
    is_detection_overdue = summary.seconds > _get_last_change_time(fleet) + _DATA_DETECTION_TIMEOUT_S
    if is_detection_overdue and not fleet.settings.stop.seconds and not summary.paused:
        raise CoveyError(
            "No device has data in its current phase, so no stop rule will be met.", hint="Set [stop] seconds."
        )


def _check_present_devices(fleet: Cast, summary: RunSummary, undersized_names: set[str]) -> None:
    present_devices = [
        device
        for device in summary.devices
        if device.state not in ("absent", "departed") and device.name not in undersized_names
    ]
    if failing_devices := [
        device for device in present_devices if device.failures_in_a_row >= _MAX_CONSECUTIVE_FAILURES
    ]:
        example = f"On {failing_devices[0].name}: {failing_devices[0].problem}."
        if len(failing_devices) == len(present_devices):
            raise CoveyError(f"Every device's jobs keep failing. {example}")
        if summary.waiting and fleet.settings.build_recipe().buffering:
            raise CoveyError(f"Too few devices can train for a release. {example}")
    if present_devices or fleet.settings.stop.seconds:
        return
    if summary.seconds > max(device.conditions.leaves_at or math.inf for device in fleet.devices):
        raise CoveyError(
            "Every device has left, and no stop rule is met.", hint="Raise [fleet] leaves_at, or set [stop] seconds."
        )


def _get_last_change_time(fleet: Cast) -> float:
    return max((time_s for device in fleet.devices for time_s in device.conditions.changes_at), default=0.0)
