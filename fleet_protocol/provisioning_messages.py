"""The messages for enrolment, certificate renewal, broker addresses and upgrades. They are independent of any run."""

import hashlib
from typing import Annotated, Literal

from cryptography.exceptions import InvalidSignature
from pydantic import Field, StringConstraints

from fleet_protocol import keys
from fleet_protocol.bundle import MAX_ADDRESS_COUNT, BrokerUrl, DeviceName
from fleet_protocol.messages import ChunkRequest
from fleet_protocol.wire_types import BlobRef, Count, Digest, HexId, ReasonText, WireModel

MAX_WHEEL_BYTES = 32 * 2**20

Pem = Annotated[str, StringConstraints(max_length=4096)]


class AgentRelease(WireModel):
    """An agent wheel, signed with the project's release key."""

    project: HexId
    sequence_number: Count = Field(alias="number")
    """Increases with each release, which prevents the replay of an older one."""
    version: ReasonText
    wheel: BlobRef
    signature: keys.Signature = ""

    def sign_with_key(self, private_key: str) -> "AgentRelease":
        signature = keys.load_signing_key(private_key).sign(self._build_signed_payload())
        return self.model_copy(update={"signature": signature.hex()})

    def is_signed_by(self, public_key: str) -> bool:
        try:
            keys.load_verification_key(public_key).verify(bytes.fromhex(self.signature), self._build_signed_payload())
        except InvalidSignature:
            return False
        return True

    def _build_signed_payload(self) -> bytes:
        fields = (self.project, self.sequence_number, self.wheel.digest, self.wheel.size_bytes, self.version)
        return " ".join(map(str, ("covey release", *fields))).encode()


class UpgradeState(WireModel):
    """The upgrade state of a device that accepts upgrades, as release sequence numbers."""

    min_accepted_release: Count = Field(default=0, alias="oldest")
    """The device rejects releases with a lower sequence number."""
    running_release: Count = Field(default=0, alias="running")
    downloading_release: Count = Field(default=0, alias="fetching")
    candidate_release: Count = Field(default=0, alias="trying")
    failed_release: Count = Field(default=0, alias="failed")
    failure_reason: ReasonText | None = Field(default=None, alias="failure")


class DeviceReport(WireModel):
    """Sent by a device to report its current certificate, broker addresses and upgrade state."""

    kind: Literal["hello"] = "hello"
    certificate_digest: Digest | None = Field(default=None, alias="certificate")
    addresses_digest: Digest | None = Field(default=None, alias="addresses")
    """The digest of the addresses that the coordinator last sent to the device."""
    upgrade_state: UpgradeState | None = Field(default=None, alias="upgrades")


class EnrollRequest(WireModel):
    """Sent under a fleet token to request enrolment with these public keys."""

    kind: Literal["enrol"] = "enrol"
    public_key: keys.Base64Key
    tls_public_key: Pem = Field(alias="tls_key")


class ReportRequest(WireModel):
    """Sent by the coordinator to request a `DeviceReport`."""

    kind: Literal["survey"] = "survey"


class DeviceConfigUpdate(WireModel):
    """The coordinator's reply to a `DeviceReport`. The device applies each field that is set."""

    kind: Literal["noted"] = "noted"
    certificate: Pem | None = None
    addresses: Annotated[tuple[BrokerUrl, ...], Field(min_length=1, max_length=MAX_ADDRESS_COUNT)] | None = None
    release: AgentRelease | None = None


class EnrollAccepted(WireModel):
    kind: Literal["welcome"] = "welcome"
    device_name: DeviceName = Field(alias="device")
    certificate: Pem | None = None


class EnrollRejected(WireModel):
    kind: Literal["turned-away"] = "turned-away"
    reason: ReasonText


ProvisioningMessage = (
    DeviceReport | EnrollRequest | ChunkRequest | ReportRequest | DeviceConfigUpdate | EnrollAccepted | EnrollRejected
)


class ProvisioningEnvelope(WireModel):
    session_id: HexId | None = Field(default=None, alias="session")
    """See `Envelope.session_id`."""
    message: Annotated[ProvisioningMessage, Field(discriminator="kind")]


def compute_text_digest(*texts: str) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()
