"""Implements the device's side of provisioning: it saves new certificates and addresses, and downloads upgrades."""

import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from edge_agent.provisioning.credentials import CredentialStore
from fleet_protocol.bundle import BrokerConnectionConfig
from fleet_protocol.errors import ProtocolError
from fleet_protocol.messages import JobPhase
from fleet_protocol.provisioning_messages import (
    MAX_WHEEL_BYTES,
    AgentRelease,
    DeviceConfigUpdate,
    DeviceReport,
    ProvisioningEnvelope,
    ProvisioningMessage,
    ReportRequest,
    UpgradeState,
    compute_text_digest,
)
from fleet_protocol.transfer import Chunk, DownloadTracker

if TYPE_CHECKING:
    from edge_agent.provisioning.upgrade_manager import UpgradeManager

logger = logging.getLogger("covey.agent")

_REPORT_INTERVAL_S = 3600.0
_MIN_REPORT_INTERVAL_S = 1.0
_STABLE_UPTIME_S = 60.0
_IDLE_TRIAL_S = 10.0
"""Without a job, a new release passes its trial by running for this long after the coordinator first responds."""


class ProvisioningClient:
    def __init__(
        self,
        credentials: CredentialStore,
        upgrade_manager: "UpgradeManager | None",
        session_id: str,
        send_envelope: Callable[[ProvisioningEnvelope], None],
        set_broker_access: Callable[[BrokerConnectionConfig], None],
    ) -> None:
        """If `upgrade_manager` is None, the device accepts no upgrades."""
        self.has_staged_release = False
        """Whether the agent must upload its completed steps and restart, to try a new release."""
        self._credentials = credentials
        self._upgrade_manager = upgrade_manager
        self._session_id = session_id
        self._send_envelope = send_envelope
        self._set_broker_access = set_broker_access
        self._next_report_at = self._first_response_at = math.inf
        self._last_report_at = -math.inf
        self._stable_at = time.monotonic() + _STABLE_UPTIME_S if upgrade_manager else math.inf
        self._downloading_release: AgentRelease | None = None
        self._downloads = DownloadTracker()
        self._is_on_trial = upgrade_manager is not None and upgrade_manager.is_on_trial
        self._last_job_succeeded: bool | None = None

    @property
    def next_tick_at(self) -> float:
        return min(self._next_report_at, self._downloads.stall_deadline, self._stable_at)

    def handle_connected(self, now: float) -> None:
        self._next_report_at = now
        self._downloads.handle_reconnect(now)

    def record_job_result(self, *, succeeded: bool) -> None:
        self._last_job_succeeded = succeeded

    def handle_frame(self, frame: ProvisioningEnvelope | Chunk, now: float) -> None:
        """Process `frame`. This may raise `ProtocolError`, which the caller only needs to log."""
        if isinstance(frame, Chunk):
            self._on_chunk(frame, now)
        elif isinstance(frame.message, ReportRequest):
            self._next_report_at = min(self._next_report_at, max(now, self._last_report_at + _MIN_REPORT_INTERVAL_S))
        elif isinstance(frame.message, DeviceConfigUpdate) and frame.session_id == self._session_id:
            self._first_response_at = min(self._first_response_at, now)
            self._apply_config_update(frame.message)
            if frame.message.release:
                self._handle_release_offer(frame.message.release, now)

    def handle_tick(self, now: float) -> None:
        if now >= self._next_report_at:
            self._last_report_at = now
            self._next_report_at = now + _REPORT_INTERVAL_S
            self._send_message(self._build_report())
        for request in self._downloads.build_requests(now):
            self._send_message(request)
        if self._upgrade_manager and now >= self._stable_at:
            self._stable_at = math.inf
            self._upgrade_manager.reset_crash_count()
            if self._first_response_at > now:
                self._upgrade_manager.clear_timeout_failure()

    def evaluate_upgrade_trial(self, phase: JobPhase, now: float) -> bool:
        """Mark a successful trial as passed. Return whether to end the current job early, to shorten the trial."""
        if not self._is_on_trial or self._upgrade_manager is None or now < self._first_response_at:
            return False
        has_waited = now >= self._first_response_at + _IDLE_TRIAL_S
        succeeded = self._last_job_succeeded
        if has_waited and succeeded is None and phase is JobPhase.TRAINING:
            return True
        # Between runs, no coordinator is available to acknowledge an update.
        if (succeeded and phase is not JobPhase.UPLOADING) or (has_waited and succeeded is not False):
            self._is_on_trial = False
            self._upgrade_manager.mark_trial_passed()
        return False

    def _send_message(self, message: ProvisioningMessage) -> None:
        self._send_envelope(ProvisioningEnvelope(session_id=self._session_id, message=message))

    def _build_report(self) -> DeviceReport:
        tls_credentials = self._credentials.get_effective_bundle().broker.tls_credentials
        addresses = self._credentials.overrides.addresses
        upgrade_state = None
        if upgrade_manager := self._upgrade_manager:
            ledger = upgrade_manager.ledger
            upgrade_state = UpgradeState(
                min_accepted_release=self._get_min_release_number(upgrade_manager),
                running_release=0 if upgrade_manager.is_on_trial else upgrade_manager.running_release_number,
                downloading_release=self._downloading_release.sequence_number if self._downloading_release else 0,
                candidate_release=ledger.trial_release.sequence_number if ledger.trial_release else 0,
                failed_release=ledger.failed_release_number,
                failure_reason=ledger.failure_reason,
            )
        return DeviceReport(
            certificate_digest=compute_text_digest(tls_credentials.certificate) if tls_credentials else None,
            addresses_digest=compute_text_digest(*addresses) if addresses else None,
            upgrade_state=upgrade_state,
        )

    def _get_min_release_number(self, upgrade_manager: "UpgradeManager") -> int:
        """Return the oldest acceptable release number, which is a time in ms.

        A release from before this device was enrolled would be a downgrade.
        """
        return max(upgrade_manager.ledger.newest_release_number, 1000 * self._credentials.base_bundle.broker.issued_at)

    def _apply_config_update(self, update: DeviceConfigUpdate) -> None:
        changes = update.model_dump(include={"certificate", "addresses"}, exclude_none=True)
        if not changes:
            return
        try:
            self._credentials.update_overrides(**changes)
        except OSError as error:
            logger.warning(
                "cannot save the new %s (%s); a restart would lose that", " and ".join(changes), error.strerror
            )
        self._set_broker_access(self._credentials.get_effective_bundle().broker)
        if update.certificate:
            logger.info("has a renewed certificate")

    def _handle_release_offer(self, release: AgentRelease, now: float) -> None:
        upgrade_manager = self._upgrade_manager
        if upgrade_manager is None:
            raise ProtocolError("it offers an upgrade, and this device does not allow upgrades")
        ledger = upgrade_manager.ledger
        if release.project != self._credentials.base_bundle.project or not release.is_signed_by(ledger.release_key):
            raise ProtocolError("it offers an upgrade that the project's release key has not signed")
        if (
            release.sequence_number < self._get_min_release_number(upgrade_manager)
            or release.wheel.size_bytes > MAX_WHEEL_BYTES
        ):
            raise ProtocolError("it offers an upgrade that is older than the last, or too large")
        is_known = release.sequence_number in (upgrade_manager.running_release_number, ledger.failed_release_number)
        downloading = self._downloading_release
        is_superseded = downloading and downloading.sequence_number >= release.sequence_number
        if not (is_known or ledger.trial_release or is_superseded):
            logger.info("fetching the upgrade to %s", release.version)
            self._downloading_release = release
            self._downloads.set_downloads([release.wheel], now)

    def _on_chunk(self, chunk: Chunk, now: float) -> None:
        release = self._downloading_release
        if release and self._upgrade_manager and (wheel := self._downloads.receive_chunk(chunk, now)):
            self._downloading_release = None
            self._next_report_at = now
            try:
                self._upgrade_manager.stage_release(release, bytes(wheel.data))
                self.has_staged_release = True
            except OSError as error:
                self._upgrade_manager.mark_release_failed(release, f"it cannot be saved: {error.strerror}")
