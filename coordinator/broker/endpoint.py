"""The addresses of a project's broker, and the credentials with which clients connect to it."""

import hmac
import ipaddress
import random
import re
import socket
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import ifaddr
from cryptography import x509

from coordinator.broker.certificate_authority import SERVER_CERTIFICATE_DAYS, CertificateAuthority
from coordinator.config.broker_settings import BrokerLoginSettings, BrokerSettings
from fleet_protocol.bundle import BrokerConnectionConfig, TlsCredentials, TlsTrustStore, is_loopback
from fleet_protocol.errors import CoveyError

LOOPBACK_ADDRESS = "127.0.0.1"
COORDINATOR_CLIENT_NAME = "-coordinator"
"""The coordinator's client name. It cannot collide with a device name, which never starts with a dash."""
LOOPBACK_USER = "covey"

# These ports are below the kernel's ephemeral range, so no outgoing connection can occupy the broker's port.
_CANDIDATE_PORTS = range(20_000, 32_000)
_ROUTE_TABLE_PATH = Path("/proc/net/route")
_VIRTUAL_INTERFACE_PREFIXES = ("docker", "br-", "veth", "virbr", "podman", "cni", "tun", "wg")


@dataclass(frozen=True)
class BrokerEndpoint:
    """The URLs of a project's broker, and the source of each client's connection configuration."""

    settings: BrokerSettings
    project_id: str
    port: int
    authority: CertificateAuthority
    project_directory: Path
    """The base directory of relative paths in `settings`."""

    @property
    def is_managed(self) -> bool:
        """Whether Covey starts and supervises the broker process."""
        return not self.settings.url and self.settings.program != "external"

    @property
    def url(self) -> str:
        """The primary URL that devices connect to."""
        return self.settings.url or self._build_url(self.settings.address or LOOPBACK_ADDRESS)

    @cached_property
    def bind_address(self) -> str:
        """The address to listen on: `settings.address` if it is a local IP address, and otherwise the wildcard.

        A host name, a NAT or a fallback address requires listening on all interfaces.
        """
        address = self.settings.address
        if self.settings.bind:
            return str(self.settings.bind)
        if address is None or address == "localhost":
            return LOOPBACK_ADDRESS
        if self.settings.fallbacks and not is_loopback(address):
            return "::" if ":" in address else "0.0.0.0"
        try:
            return address if can_listen(str(ipaddress.ip_address(address)), 0) else "0.0.0.0"
        except ValueError:
            return "0.0.0.0"

    @property
    def local_host(self) -> str:
        """The host at which this machine reaches a managed broker."""
        return {"0.0.0.0": LOOPBACK_ADDRESS, "::": "::1"}.get(self.bind_address, self.bind_address)

    @property
    def addresses(self) -> tuple[str, ...]:
        """All URLs that devices may connect to, in order of preference."""
        fallback_urls = (
            fallback if "://" in fallback else self._build_url(fallback) for fallback in self.settings.fallbacks
        )
        return tuple(dict.fromkeys((self.url, *fallback_urls)))

    @property
    def tls_addresses(self) -> tuple[str, ...]:
        """The `addresses` that use TLS. The others are loopback URLs, which a remote device cannot use."""
        return tuple(url for url in self.addresses if BrokerConnectionConfig(url=url).uses_tls)

    @property
    def hosts(self) -> set[str]:
        return {BrokerConnectionConfig(url=url).host for url in self.addresses}

    @property
    def coordinator_name(self) -> str:
        """The coordinator's user name in the broker's access control list."""
        login = self.settings.login
        if login and login.certificate_file:
            certificate_pem = self._read_pem_blocks(login.certificate_file, "CERTIFICATE")
            subject = x509.load_pem_x509_certificate(certificate_pem.encode()).subject
            common_names = subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
            return str(common_names[0].value) if common_names else ""
        return (login and login.username) or COORDINATOR_CLIENT_NAME

    @property
    def uses_client_certificates(self) -> bool:
        return BrokerConnectionConfig(url=self.url).uses_tls and not self.settings.login

    @property
    def loopback_password(self) -> str | None:
        """The password that denies other local users access to a managed loopback broker, which has no TLS."""
        if self.settings.url or self.settings.address:
            return None
        return hmac.digest(self.authority.key.encode(), b"covey loopback broker", "sha256").hex()

    def create_device_access(self, device_name: str, validity_days: float | None = None) -> BrokerConnectionConfig:
        if self.settings.login and not self.settings.device_login:
            raise CoveyError(
                "[broker.login] is set without [broker.device_login], so devices cannot log in to your broker.",
                hint="Add [broker.device_login], for an account that cannot read other devices' updates; `covey "
                "broker-config` lists the permissions that it needs.",
            )
        return self._build_connection_config(
            device_name, self.settings.device_login, validity_days or self.settings.certificate_days
        )

    def create_coordinator_access(self) -> BrokerConnectionConfig:
        config = self._build_connection_config(COORDINATOR_CLIENT_NAME, self.settings.login, SERVER_CERTIFICATE_DAYS)
        if self.is_managed:
            return config.model_copy(update={"url": self._build_url(self.local_host), "fallback_urls": ()})
        return config

    def _build_connection_config(
        self, client_name: str, login: BrokerLoginSettings | None, validity_days: float
    ) -> BrokerConnectionConfig:
        credentials = (
            self.authority.issue_credentials(client_name, validity_days=validity_days)
            if self.uses_client_certificates
            else None
        )
        trust_store = None
        if self.settings.ca_file:
            trust_store = TlsTrustStore(
                ca_certificates=self._read_pem_blocks(self.settings.ca_file, "CERTIFICATE"),
                use_system_certificates=False,
            )
        elif self.settings.url:
            trust_store = TlsTrustStore(ca_certificates=self.authority.certificate)
        if login and login.certificate_file and login.key_file:
            credentials = TlsCredentials(
                ca_certificate=self.authority.certificate,
                certificate=self._read_pem_blocks(login.certificate_file, "CERTIFICATE"),
                private_key=self._read_pem_blocks(login.key_file, "[A-Z ]*PRIVATE KEY"),
            )
        config = BrokerConnectionConfig(
            url=self.url,
            fallback_urls=self.addresses[1:],
            tls_credentials=credentials,
            trust_store=trust_store,
            username=login.username if login else None,
            password=self._read_text_file(login.password_file).rstrip("\n") if login and login.password_file else None,
            issued_at=int(time.time()),
        )
        if self.loopback_password:
            return config.model_copy(update={"username": LOOPBACK_USER, "password": self.loopback_password})
        if self.settings.ca_file or login:
            _validate_tls_files(config)
        return config

    def _read_pem_blocks(self, file_name: str, label_pattern: str) -> str:
        blocks = re.findall(
            f"-----BEGIN {label_pattern}-----.+?-----END {label_pattern}-----",
            self._read_text_file(file_name),
            re.DOTALL,
        )
        if not blocks:
            raise CoveyError(
                f"{file_name}, which [broker] names, is not a PEM file of the expected type.", hint="Check the setting."
            )
        return "\n".join(blocks) + "\n"

    def _read_text_file(self, file_name: str) -> str:
        path = self.project_directory / Path(file_name).expanduser()
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8 text")
            raise CoveyError(
                f"Cannot read {path}, which [broker] names: {reason}.", hint="Check the setting."
            ) from None

    def _build_url(self, host: str) -> str:
        scheme = "mqtts" if self.settings.address else "mqtt"
        url_host = f"[{host}]" if ":" in host else host
        return f"{scheme}://{url_host}:{self.port}"


def _validate_tls_files(config: BrokerConnectionConfig) -> None:
    try:
        config.create_tls_context()
    except CoveyError:
        raise CoveyError(
            "A certificate or key that [broker] names cannot be used.",
            hint="Check that each key belongs to its certificate, and has no passphrase.",
        ) from None


def detect_network_address() -> str | None:
    """Return the IPv4 address of the default route's interface, else the only IPv4 address, else `None`."""
    addresses_by_interface = {
        adapter.name: ip.ip
        for adapter in ifaddr.get_adapters()
        for ip in reversed(adapter.ips)
        if isinstance(ip.ip, str)
        and not is_loopback(ip.ip)
        and not adapter.name.startswith(_VIRTUAL_INTERFACE_PREFIXES)
    }
    routes = (
        [line.split() for line in _ROUTE_TABLE_PATH.read_text().splitlines()[1:]] if _ROUTE_TABLE_PATH.exists() else []
    )
    # The columns of a route are the interface (0), the metric (6) and the mask (7).
    default_routes = [
        (int(route[6]), route[0]) for route in routes if route[7] == "00000000" and route[0] in addresses_by_interface
    ]
    if default_routes:
        _, interface = min(default_routes)
        return addresses_by_interface[interface]
    return next(iter(addresses_by_interface.values())) if len(addresses_by_interface) == 1 else None


def find_free_port() -> int:
    return next(
        port for port in random.SystemRandom().sample(_CANDIDATE_PORTS, 1000) if can_listen(LOOPBACK_ADDRESS, port)
    )


def can_listen(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True
