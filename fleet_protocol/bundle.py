"""Defines the bundle, which is the file with a device's credentials and the broker's addresses."""

import ipaddress
import ssl
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, ValidationError

from fleet_protocol import tls
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.keys import Base64Key
from fleet_protocol.topics import DEVICE_NAME_PATTERN, KEYHOLDER_NAME
from fleet_protocol.wire_types import HexId, WireModel

MAX_ADDRESS_COUNT = 8

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_MAX_BUNDLE_BYTES = 2**20
_ENROLL_HINT = "Create one on the coordinator with `covey enroll DIR NAME -o FILE`, and copy it here."


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def validate_broker_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username is not None:
        raise ValueError("a broker's address must not contain a user name or password; put those in [broker.login]")
    has_path = parts.path not in ("", "/") and not parts.scheme.startswith("ws")
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or parts.port == 0 or has_path or not url.isprintable():
        raise ValueError("expected a broker address such as mqtts://broker.example:8883 or wss://broker.example/mqtt")
    if parts.scheme in ("mqtt", "ws") and not is_loopback(parts.hostname):
        raise ValueError(
            f"plain {parts.scheme}:// would expose every update to the network; use {parts.scheme}s:// for "
            f"{parts.hostname}"
        )
    return url


BrokerUrl = Annotated[str, StringConstraints(max_length=400), AfterValidator(validate_broker_url)]
DeviceName = Annotated[str, StringConstraints(pattern=f"^{DEVICE_NAME_PATTERN.pattern}$")]


class TlsCredentials(WireModel):
    """A client's PEM credentials for mutual TLS. `ca_certificate` belongs to the project's certificate authority."""

    ca_certificate: str = Field(alias="authority")
    certificate: str
    private_key: str = Field(repr=False, alias="key")


class TlsTrustStore(WireModel):
    """The certificate authorities that may certify the host name of an external broker."""

    ca_certificates: str = Field(default="", alias="authorities")
    use_system_certificates: bool = Field(default=True, alias="system")


class BrokerConnectionConfig(WireModel):
    url: BrokerUrl
    fallback_urls: tuple[BrokerUrl, ...] = Field(default=(), alias="fallbacks")
    """Alternative URLs of the same broker, which are tried in order."""
    tls_credentials: TlsCredentials | None = Field(default=None, alias="certificates")
    trust_store: TlsTrustStore | None = Field(default=None, alias="trust")
    """If `None`, the project's authority is trusted when `tls_credentials` is set, and the system's otherwise."""
    username: str | None = None
    password: str | None = Field(default=None, repr=False)
    issued_at: int = Field(default=0, alias="known_time")
    """The Unix time at which this configuration was created. A clock that reads earlier is known to be wrong."""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        parts = urlsplit(self.url)
        return parts.port or _DEFAULT_PORTS[parts.scheme]

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url).scheme in ("mqtts", "wss")

    @property
    def websocket_path(self) -> str | None:
        parts = urlsplit(self.url)
        if not parts.scheme.startswith("ws"):
            return None
        return (parts.path or "/mqtt") + (f"?{parts.query}" if parts.query else "")

    def split_by_url(self) -> list["BrokerConnectionConfig"]:
        urls = dict.fromkeys((self.url, *self.fallback_urls))
        return [self.model_copy(update={"url": url, "fallback_urls": ()}) for url in urls]

    def create_tls_context(self) -> tls.TlsClientContext:
        context = tls.TlsClientContext(ssl.PROTOCOL_TLS_CLIENT)
        credentials = self.tls_credentials
        context.min_trusted_time = self.issued_at
        trust_store = self.trust_store or (
            TlsTrustStore(ca_certificates=credentials.ca_certificate, use_system_certificates=False)
            if credentials
            else TlsTrustStore()
        )
        # The project's authority certifies no server but its broker, so the host name needs no check.
        context.check_hostname = self.trust_store is not None or credentials is None
        try:
            if trust_store.use_system_certificates:
                context.load_default_certs()
            if trust_store.ca_certificates:
                context.load_verify_locations(cadata=trust_store.ca_certificates)
            if credentials:
                context.load_client_certificate(credentials.certificate, credentials.private_key)
        except (ssl.SSLError, ValueError, TypeError) as error:
            raise CoveyError(
                f"The certificates for {self.url} are corrupt ({error}).", hint="Enrol the device again."
            ) from None
        return context


class _BaseBundle(WireModel):
    format: Literal[1] = 1
    project: HexId
    private_key: Base64Key = Field(repr=False)
    coordinator_key: Base64Key
    release_key: Base64Key | None = None
    """The public key whose signed agent upgrades the device accepts. If `None`, it accepts no upgrades."""
    broker: BrokerConnectionConfig

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2, exclude_none=True).encode() + b"\n", is_secret=True)


class DeviceBundle(_BaseBundle):
    device: DeviceName

    @classmethod
    def read(cls, path: Path) -> "DeviceBundle":
        bundle = read_bundle(path)
        if isinstance(bundle, FleetBundle):
            raise CoveyError(f"{path} is a fleet bundle; expected a device bundle.", hint=_ENROLL_HINT)
        return bundle


class FleetBundle(_BaseBundle):
    """A bundle that many devices share. Its key is valid only for enrolment requests."""

    token: HexId


class _BundleDiscriminator(WireModel):
    token: object = None


def parse_bundle(text: str) -> DeviceBundle | FleetBundle:
    is_fleet_bundle = _BundleDiscriminator.model_validate_json(text).token is not None
    return (FleetBundle if is_fleet_bundle else DeviceBundle).model_validate_json(text)


def read_bundle(path: Path) -> DeviceBundle | FleetBundle:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return parse_bundle(file.read(_MAX_BUNDLE_BYTES))
    except OSError as error:
        raise CoveyError(f"Cannot read the bundle {path}: {error.strerror}.", hint=_ENROLL_HINT) from None
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["loc"] == ("format",) and isinstance(first_error["input"], int):
            raise CoveyError(f"{path} was made by a newer Covey.", hint="Upgrade the agent.") from None
        if first_error["loc"] == ("device",) and first_error["input"] == KEYHOLDER_NAME:
            raise CoveyError(
                f"{path} is the key holder's bundle, for `covey keyholder run`.", hint=_ENROLL_HINT
            ) from None
        location = "".join(f"{part}: " for part in first_error["loc"])
        raise CoveyError(f"{path} is not a valid bundle ({location}{first_error['msg']}).", hint=_ENROLL_HINT) from None
