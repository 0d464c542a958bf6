"""Handle provisioning messages: enrol devices, renew certificates, and distribute broker addresses and upgrades."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from coordinator.broker import BrokerEndpoint
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.provisioning.rollout import Rollout
from coordinator.provisioning.rollout_store import RolloutStore
from coordinator.provisioning.tokens import FleetToken
from coordinator.storage.device_registry import Revocation
from fleet_protocol import keys
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.log_deduplicator import LogDeduplicator
from fleet_protocol.messages import ChunkRequest
from fleet_protocol.provisioning_messages import (
    AgentRelease,
    DeviceConfigUpdate,
    DeviceReport,
    EnrollAccepted,
    EnrollRejected,
    EnrollRequest,
    ProvisioningEnvelope,
    ProvisioningMessage,
    ReportRequest,
    compute_text_digest,
)
from fleet_protocol.topics import TOKEN_PREFIX
from fleet_protocol.transfer import Blob, Chunk

logger = logging.getLogger("covey")

_REPORT_REQUEST_INTERVAL_S = 3.0
_REPORT_REQUEST_BATCH_SIZE = 64
_LOCK_TIMEOUT_S = 0.1
"""The timeout for the registry lock, so that a CLI command cannot stall the run. The operation is retried later."""


class OutgoingMessage(NamedTuple):
    device_name: str | None
    """The recipient, or `None` for a broadcast."""
    frame: ProvisioningEnvelope | Chunk


class ProvisioningService:
    def __init__(
        self,
        identity: ProjectIdentity,
        endpoint: BrokerEndpoint,
        apply_revocations: Callable[[set[Revocation]], None],
        applied_revocations: set[Revocation],
    ) -> None:
        """`apply_revocations` is called with the new revocations whenever the broker's access rules must change.

        `applied_revocations` are those that the broker already enforces.
        """
        self._identity = identity
        self._registry = identity.registry
        self._endpoint = endpoint
        self._apply_revocations = apply_revocations
        self._revocations = applied_revocations
        self._revoked_names: set[str] | None = None if applied_revocations else set()
        self._addresses = endpoint.tls_addresses
        self._rollout_store = RolloutStore(identity.workspace_directory)
        self._rollout: Rollout | None = None
        self._wheel: Blob | None = None
        self._next_request_at = 0.0
        self._request_offset = 0
        self._has_unsaved_progress = False
        self._outgoing_messages: list[OutgoingMessage] = []
        self._warnings = LogDeduplicator(capacity=1024, evict_oldest=True)

    def get_public_key(self, sender: str) -> Ed25519PublicKey:
        return (
            keys.load_verification_key(self._get_token(sender).public_key)
            if is_token_sender(sender)
            else self._registry.get_public_key(sender)
        )

    def request_reports(self) -> None:
        self._queue_message(None, ReportRequest())

    def drain_outgoing_messages(self) -> list[OutgoingMessage]:
        messages = self._outgoing_messages
        self._outgoing_messages = []
        return messages

    def handle_envelope(self, sender: str, envelope: ProvisioningEnvelope, now: float) -> None:
        is_token = is_token_sender(sender)
        match envelope.message:
            case EnrollRequest() as request if is_token:
                with contextlib.suppress(CoveyError):
                    self._queue_message(sender, self._handle_enroll_request(sender, request), envelope.session_id)
            case DeviceReport() as report if not is_token:
                self._queue_message(sender, self._handle_report(sender, report, now), envelope.session_id)
            case ChunkRequest(digest=digest, byte_ranges=byte_ranges) if not is_token:
                if self._wheel and digest == self._wheel.ref.digest:
                    self._outgoing_messages += [
                        OutgoingMessage(sender, chunk) for chunk in self._wheel.get_chunks(byte_ranges)
                    ]

    def poll_changes(self, now: float) -> set[str]:
        """Apply the revocations and rollouts that commands have written, and return the newly revoked device names."""
        revocations = self._registry.list_revocations()
        newly_revoked_names = set()
        if revocations != self._revocations or self._registry.get_revoked_names(revocations) != self._revoked_names:
            # Acquiring the lock waits for a CLI command that is still changing the registry.
            with contextlib.suppress(CoveyError), self._registry.acquire_lock(_LOCK_TIMEOUT_S):
                new_revocations = revocations - self._revocations
                self._revocations = revocations
                self._revoked_names = self._registry.get_revoked_names(revocations)
                newly_revoked_names = {
                    name for name, _ in new_revocations if name in self._revoked_names and not is_token_sender(name)
                }
                self._apply_revocations(new_revocations)
        self._poll_rollout(now)
        return newly_revoked_names

    def _queue_message(
        self, recipient: str | None, message: ProvisioningMessage, session_id: str | None = None
    ) -> None:
        self._outgoing_messages.append(
            OutgoingMessage(recipient, ProvisioningEnvelope(session_id=session_id, message=message))
        )

    def _get_token(self, sender: str) -> FleetToken:
        if token := self._identity.token_store.find_token(sender.removeprefix(TOKEN_PREFIX)):
            return token
        raise ProtocolError("this project has no such token")

    def _handle_enroll_request(self, sender: str, request: EnrollRequest) -> EnrollAccepted | EnrollRejected:
        try:
            with self._registry.acquire_lock(_LOCK_TIMEOUT_S):
                token = self._get_token(sender)
                enrolment = self._identity.token_store.redeem_token(token, request, self._endpoint)
        except ProtocolError as error:
            self._warnings.log_once(logger, f"rejected an enrolment request: {error}")
            return EnrollRejected(reason=str(error))
        logger.info(
            "enrolled %s; its token has %d uses left",
            enrolment.device_name,
            token.max_use_count - len(token.enrolments),
        )
        return enrolment

    def _handle_report(self, device_name: str, report: DeviceReport, now: float) -> DeviceConfigUpdate:
        certificate = self._get_or_renew_certificate(device_name)
        if certificate and report.certificate_digest == compute_text_digest(certificate):
            certificate = None
        addresses = self._addresses
        has_current_addresses = not addresses or report.addresses_digest == compute_text_digest(*addresses)
        if not has_current_addresses and len(addresses) > 1:
            logger.info("sending %s the broker's addresses", device_name)
        return DeviceConfigUpdate(
            certificate=certificate,
            addresses=None if has_current_addresses else addresses,
            release=self._select_release(device_name, report, now),
        )

    def _get_or_renew_certificate(self, device_name: str) -> str | None:
        """Return the device's latest certificate, renewing it once half of its validity has elapsed.

        The coordinator's clock decides, because a device's clock is unreliable.
        """
        validity_days = self._endpoint.settings.certificate_days
        latest_certificate = self._registry.get_latest_certificate(device_name)
        if (
            latest_certificate
            and latest_certificate.not_valid_after_utc.timestamp() - time.time() < validity_days * 86_400 / 2
        ):
            with contextlib.suppress(CoveyError), self._registry.acquire_lock(_LOCK_TIMEOUT_S):
                if latest_certificate != self._registry.get_latest_certificate(device_name):
                    return None
                renewed_pem = self._endpoint.authority.sign_certificate(
                    device_name, latest_certificate.public_key(), (), validity_days
                )
                self._registry.add_certificate(device_name, renewed_pem)
                logger.info("renewed the certificate of %s", device_name)
                return renewed_pem
        elif latest_certificate is None and self._endpoint.uses_client_certificates:
            self._warnings.log_once(
                logger, f"no certificate of {device_name} is on record, so it cannot be renewed; give it a new name"
            )
        return latest_certificate.public_bytes(Encoding.PEM).decode() if latest_certificate else None

    def _select_release(self, device_name: str, report: DeviceReport, now: float) -> AgentRelease | None:
        if self._rollout is None or self._wheel is None:
            return None
        previous_upgrade = self._rollout.devices.get(device_name)
        is_offered = self._rollout.record_report(device_name, report.upgrade_state, now)
        if (current_upgrade := self._rollout.devices[device_name]) != previous_upgrade:
            self._has_unsaved_progress = True
            if current_upgrade.standing == "upgraded":
                logger.info("%s runs the agent %s", device_name, self._rollout.release.version)
            elif current_upgrade.standing == "failed":
                logger.warning(
                    "the upgrade failed on %s, and the rollout is halted: %s", device_name, current_upgrade.reason
                )
        return self._rollout.release if is_offered else None

    def _poll_rollout(self, now: float) -> None:
        plan = self._rollout_store.read_plan()
        if (plan and plan.release) != (self._rollout and self._rollout.release):
            self._rollout = self._rollout_store.read_rollout()
            self._wheel = self._rollout_store.read_wheel(self._rollout) if self._rollout else None
            if self._rollout and self._wheel is None:
                logger.warning("the upgrade's wheel is corrupt; run `covey upgrade` again")
            self.request_reports()
        if (rollout := self._rollout) is None:
            return
        if now >= self._next_request_at:
            self._next_request_at = now + _REPORT_REQUEST_INTERVAL_S
            if removed_names := [name for name in rollout.devices if name not in self._registry]:
                rollout.devices = {
                    name: device for name, device in rollout.devices.items() if name not in removed_names
                }
                self._has_unsaved_progress = True
            names = rollout.pending_device_names
            self._request_offset = (self._request_offset + _REPORT_REQUEST_BATCH_SIZE) % max(1, len(names))
            batch = (names[self._request_offset :] + names[: self._request_offset])[:_REPORT_REQUEST_BATCH_SIZE]
            for name in batch:
                self._queue_message(name, ReportRequest())
        if self._has_unsaved_progress:
            self._has_unsaved_progress = False
            self._rollout_store.save_progress(rollout)


def is_token_sender(sender: str) -> bool:
    return sender.startswith(TOKEN_PREFIX)
