"""Tracks whether each device is online, offline or unavailable, and records its hardware and dataset reports."""

import logging
import math

from coordinator.core.context import CoreContext
from coordinator.core.data_config_sync import DataConfigSync
from coordinator.core.dispatch.membership import MembershipTracker
from coordinator.core.evaluation.model_distributor import ModelDistributor
from coordinator.state.fleet import Device
from coordinator.state.unusable_labels import describe_unusable_labels
from fleet_protocol.messages import (
    BUSY_HEARTBEAT_INTERVAL_S,
    IDLE_HEARTBEAT_INTERVAL_S,
    DatasetStats,
    HardwareInfo,
    Message,
    StatusMessage,
    UpdateMessage,
)
from fleet_protocol.reasons import Reason, decode_reason

_HEARTBEAT_TIMEOUT_FACTOR = 3.5
_TEMPERATURE_SAVE_INTERVAL_S = 120.0


class LivenessTracker:
    def __init__(
        self,
        context: CoreContext,
        membership: MembershipTracker,
        data_config_sync: DataConfigSync,
        distributor: ModelDistributor,
    ) -> None:
        self._state = context.state
        self._fleet = context.fleet
        self._sessions = context.sessions
        self._membership = membership
        self._data_config_sync = data_config_sync
        self._distributor = distributor
        self._temperature_saved_at: dict[str, float] = {}

    def has_heartbeat_timed_out(self, device: Device, now: float) -> bool:
        heartbeat_s = BUSY_HEARTBEAT_INTERVAL_S if device.job else IDLE_HEARTBEAT_INTERVAL_S
        return now - self._sessions.get_session(device).last_seen_at > _HEARTBEAT_TIMEOUT_FACTOR * heartbeat_s

    def expire_offline_devices(self) -> None:
        for device in self._membership.expire_offline_devices():
            consequence = "the model is no longer trained for it" if device.is_excluded else "it keeps its weight"
            self._sessions.log_message(f"{device.name} has departed; {consequence}")

    def record_data_status(self, device: Device, session_id: str, report: StatusMessage | UpdateMessage) -> str | None:
        """Record the dataset that `report` describes. Return the reason why `device` can take no job, if any."""
        self._record_era(device, report)
        dataset_stats = report.dataset_stats or device.dataset_stats or DatasetStats()
        self._data_config_sync.estimator.record_sample_count(device, report.sample_count + dataset_stats.held_out)
        if session_id != device.session_id:
            self._data_config_sync.estimator.record_restart(device)
        if report.data_config_id != self._data_config_sync.get_data_config_tag(device):
            self._data_config_sync.send_data_config(device, session_id)
            return Reason.LOADING_DATA.value
        if report.sample_count:
            self._data_config_sync.record_fit(device, report.fits_scaling)
        if report.dataset_stats and report.dataset_stats != (device.dataset_stats or DatasetStats()):
            warning = describe_unusable_labels(report.dataset_stats)
            if warning and not describe_unusable_labels(device.dataset_stats):
                self._sessions.log_message(f"{device.name}: {warning}", logging.WARNING)
            device.dataset_stats = report.dataset_stats
            self._fleet.file(device)
        return report.unavailable_reason or (None if report.sample_count else "it has no data")

    def mark_online(self, device: Device, session_id: str, message: Message, now: float) -> bool:
        """Mark `device` as online. Return whether it was offline or has started a new session."""
        session = self._sessions.get_session(device)
        session.last_seen_at = now
        if device.is_online and device.session_id == session_id:
            return False
        if device.session_id != session_id:
            session.cached_version = None
        if session.upload:
            session.upload[1].handle_reconnect(now)
        is_new = not device.sample_count
        if is_new and isinstance(message, StatusMessage | UpdateMessage):
            device.sample_count = message.sample_count
        description = f"joined with {device.sample_count} samples" if is_new else "is back"
        if self._membership.record_arrival(device, is_new=is_new):
            description += ", and gets a fast restart"
        self._sessions.log_message(f"{device.name} {description}")
        self._fleet.mark_online(device, session_id)
        return True

    def handle_unavailable_status(
        self, device: Device, session_id: str, status: StatusMessage, reason: str, now: float
    ) -> None:
        """Record `status` and keep `device` unavailable. Marking it online first would cause a write per heartbeat."""
        session = self._sessions.get_session(device)
        session.last_seen_at = now
        if device.is_online or (device.session_id, device.unavailable_reason) != (session_id, reason):
            session.cached_version = None
            is_loading = decode_reason(reason) is Reason.LOADING_DATA
            if not is_loading:
                device.sample_count = status.sample_count
            self._sessions.close_job(device)
            self._fleet.mark_unavailable(device, session_id, reason)
            is_awaiting_scaling = self._data_config_sync.needs_feature_moments(device) and not status.sample_count
            if not (is_loading or is_awaiting_scaling):
                self._log_status_change(device, f"takes no jobs: {reason}")
        self.record_hardware_info(device, status.hardware_info, now)
        self._sessions.mark_reply_pending(device)

    def replace_data_config(self, device: Device) -> None:
        """Make `device` unavailable until it reports that it has loaded its data under its current data config."""
        self._distributor.remove_device(device.name)
        self._fleet.mark_offline(device, Reason.LOADING_DATA.value)
        self._data_config_sync.send_data_config(device, device.session_id)

    def record_hardware_info(self, device: Device, hardware: HardwareInfo | None, now: float) -> None:
        """Store `hardware`. Each change causes a write to disk, so changes of temperature alone are rate-limited."""
        if hardware is None or hardware.is_approximately_equal(device.hardware):
            return
        if device.hardware and hardware.is_equal_ignoring_temperature(device.hardware):
            if now < self._temperature_saved_at.get(device.name, -math.inf) + _TEMPERATURE_SAVE_INTERVAL_S:
                return
            self._temperature_saved_at[device.name] = now
        device.hardware = hardware
        self._fleet.file(device)

    def mark_disconnected(self, device: Device, description: str) -> None:
        self._distributor.remove_device(device.name)
        self._fleet.mark_offline(device, unavailable_reason=None)
        self._log_status_change(device, description)

    def mark_unavailable(self, device: Device, reason: str) -> None:
        """Apply the `reason` that an online device sent with its update, now that its job is closed."""
        self._fleet.mark_offline(device, reason)
        self._log_status_change(device, f"takes no jobs: {reason}")

    def _log_status_change(self, device: Device, description: str) -> None:
        if not self._state.stop_reason:
            self._sessions.log_message(f"{device.name} {description}")

    def _record_era(self, device: Device, report: StatusMessage | UpdateMessage) -> None:
        """Update `device.era`, the number of times that most of the device's data has been replaced.

        Dataset statistics are sent rarely and may be lost, so an update also carries the era.
        """
        era = report.dataset_stats.era if report.dataset_stats else device.era
        if isinstance(report, UpdateMessage):
            era = max(era, report.era or 0)
        if era != device.era:
            if era > device.era and device.update_count:
                self._sessions.log_message(f"{device.name}'s data has been mostly replaced; its era {era} begins")
            device.era = era
            self._fleet.file(device)
