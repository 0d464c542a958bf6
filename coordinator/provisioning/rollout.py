"""The staged rollout of an agent upgrade.

The canary devices upgrade first, and the others once those have succeeded. A failure halts the rollout.
"""

from typing import Literal

from pydantic import Field, PositiveInt

from fleet_protocol.data_model import DataModel
from fleet_protocol.provisioning_messages import AgentRelease, UpgradeState

DeviceUpgradeStatus = Literal["waiting", "offered", "fetching", "trying", "upgraded", "failed", "newer", "not allowed"]
"""The progress of one device's upgrade.

`trying` means that the device runs the release as a candidate, `newer` that it requires a later release, and `not
allowed` that it accepts no upgrades.
"""

_MAX_CONCURRENT_UPGRADES = 16
_REPORT_TIMEOUT_S = 120.0


class DeviceUpgrade(DataModel):
    standing: DeviceUpgradeStatus
    """The device's upgrade status."""
    reason: str | None = None


class Rollout(DataModel):
    format: Literal[1] = 1
    release: AgentRelease
    canary_count: PositiveInt = Field(alias="first")
    devices: dict[str, DeviceUpgrade] = {}
    is_halted: bool = False
    """Whether the upgrade has failed on any device. A later report from that device does not reset it."""
    _last_report_at: dict[str, float] = {}

    def list_devices_with_status(self, *statuses: DeviceUpgradeStatus) -> list[str]:
        return [name for name, device in self.devices.items() if device.standing in statuses]

    @property
    def pending_device_names(self) -> list[str]:
        """The devices whose upgrade status must still be polled."""
        in_progress = self.list_devices_with_status("offered", "fetching", "trying")
        return in_progress if self.is_halted else in_progress + self.list_devices_with_status("waiting")

    def record_report(self, device_name: str, upgrade_state: UpgradeState | None, now: float) -> bool:
        """Update the device's status from `upgrade_state`, and return whether to offer it the release."""
        self._last_report_at[device_name] = now
        status = self._compute_status(device_name, upgrade_state, now)
        self.is_halted |= status == "failed"
        reason = upgrade_state.failure_reason if upgrade_state and status == "failed" else None
        self.devices[device_name] = DeviceUpgrade(standing=status, reason=reason)
        return status == "offered"

    def _compute_status(self, device_name: str, upgrade_state: UpgradeState | None, now: float) -> DeviceUpgradeStatus:
        sequence_number = self.release.sequence_number
        if upgrade_state is None:
            return "not allowed"
        if upgrade_state.running_release == sequence_number:
            return "upgraded"
        if max(upgrade_state.min_accepted_release, upgrade_state.running_release) > sequence_number:
            return "newer"
        if upgrade_state.failed_release == sequence_number:
            return "failed"
        if upgrade_state.candidate_release == sequence_number:
            return "trying"
        if upgrade_state.downloading_release == sequence_number:
            return "fetching"
        return "offered" if self._has_free_slot(device_name, now) else "waiting"

    def _has_free_slot(self, device_name: str, now: float) -> bool:
        if self.is_halted:
            return False
        # A device that times out while downloading frees its slot. One that is running the candidate release keeps its
        # slot, because the release may have crashed it.
        downloading_names = [
            other_name
            for other_name in self.list_devices_with_status("offered", "fetching")
            if now - self._last_report_at.setdefault(other_name, now) < _REPORT_TIMEOUT_S
        ]
        active_names = {*downloading_names, *self.list_devices_with_status("trying")} - {device_name}
        remaining_canary_count = self.canary_count - len(self.list_devices_with_status("upgraded"))
        slot_count = remaining_canary_count if remaining_canary_count > 0 else _MAX_CONCURRENT_UPGRADES
        return len(active_names) < slot_count
