"""Fleet tokens, each of which lets a limited number of devices enrol themselves until it expires."""

import contextlib
import time
from pathlib import Path
from typing import Literal

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field, ValidationError

from coordinator.broker import BrokerEndpoint
from coordinator.storage.device_registry import DeviceRegistry
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import ProtocolError
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.provisioning_messages import EnrollAccepted, EnrollRequest, compute_text_digest
from fleet_protocol.topics import TOKEN_PREFIX


class FleetToken(DataModel):
    format: Literal[1] = 1
    id: str
    name_prefix: str = Field(alias="prefix")
    public_key: str
    certificate: str | None
    max_use_count: int = Field(alias="uses")
    expires_at: float = Field(alias="expires")
    is_revoked: bool = Field(default=False, alias="revoked")
    enrolments: dict[str, EnrollAccepted] = Field(default={}, alias="enrolled")
    """Keyed by the digest of each device's public keys, so that a repeated request does not consume another use."""

    def has_enrolled(self, device_name: str) -> bool:
        return any(enrolment.device_name == device_name for enrolment in self.enrolments.values())

    @property
    def rejection_reason(self) -> str | None:
        if self.is_revoked:
            return "the token has been revoked"
        if time.time() > self.expires_at:
            return "the token has expired"
        if len(self.enrolments) >= self.max_use_count:
            return f"the token has reached its limit of {self.max_use_count} uses"
        return None


class FleetTokenStore:
    """Store one JSON file per token. The caller must hold the registry lock for every change."""

    def __init__(self, workspace_directory: Path, registry: DeviceRegistry) -> None:
        self._directory = workspace_directory / "tokens"
        self._registry = registry

    def list_tokens(self) -> list[FleetToken]:
        return [token for path in sorted(self._directory.glob("*.json")) if (token := self.find_token(path.stem))]

    def find_token(self, token_id: str) -> FleetToken | None:
        with contextlib.suppress(FileNotFoundError, ValidationError):
            return FleetToken.model_validate_json((self._directory / f"{token_id}.json").read_bytes())
        return None

    def save_token(self, token: FleetToken) -> None:
        self._directory.mkdir(exist_ok=True)
        write_atomically(self._directory / f"{token.id}.json", token.model_dump_json().encode())

    def revoke_token(self, token: FleetToken) -> None:
        self.save_token(token.model_copy(update={"is_revoked": True}))
        self._registry.record_revocation(TOKEN_PREFIX + token.id, (token.certificate or "").encode())

    def redeem_token(self, token: FleetToken, request: EnrollRequest, endpoint: BrokerEndpoint) -> EnrollAccepted:
        """Enrol the device that sent `request`, or raise `ProtocolError` with the reason for rejecting it."""
        key_digest = compute_text_digest(request.public_key, request.tls_public_key)
        enrolment = token.enrolments.get(key_digest)
        if enrolment and self._registry.has_public_key(enrolment.device_name, request.public_key):
            return enrolment
        revoked_names = {revocation.name for revocation in self._registry.list_revocations()}
        # Among thousands of devices, two digests may share a six-digit prefix, so there are ten candidate names.
        candidate_names = (
            [enrolment.device_name]
            if enrolment
            else [f"{token.name_prefix}-{key_digest[offset : offset + 6]}" for offset in range(0, 60, 6)]
        )
        name = next(
            (name for name in candidate_names if name not in self._registry and name not in revoked_names), None
        )
        if name is None:
            raise ProtocolError(f"the name {candidate_names[0]} is taken, or has been revoked")
        if enrolment is None:
            if token.rejection_reason:
                raise ProtocolError(token.rejection_reason)
            enrolment = token.enrolments[key_digest] = EnrollAccepted(
                device_name=name, certificate=_issue_certificate(name, request, endpoint)
            )
            # The use is saved before the device is added, so that a crash cannot grant an uncounted use.
            self.save_token(token)
        self._registry.add_device(name, request.public_key, enrolment.certificate)
        return enrolment


def _issue_certificate(name: str, request: EnrollRequest, endpoint: BrokerEndpoint) -> str | None:
    if not endpoint.uses_client_certificates:
        return None
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(request.tls_public_key.encode())
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1):
            return endpoint.authority.sign_certificate(name, key, (), endpoint.settings.certificate_days)
    raise ProtocolError("tls_public_key is not a P-256 public key")
