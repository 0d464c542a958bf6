"""A project's ID and private keys, and the device bundles that are created from them.

A bundle is the file with one device's name, private key and broker credentials.
"""

import logging
from pathlib import Path
from typing import Literal

from pydantic import Field

from coordinator.broker import BrokerEndpoint, CertificateAuthority, find_free_port
from coordinator.config.broker_settings import BrokerSettings
from coordinator.provisioning.tokens import FleetTokenStore
from coordinator.storage.device_registry import DeviceRegistry, validate_device_name
from fleet_protocol import keys
from fleet_protocol.bundle import BrokerConnectionConfig, DeviceBundle
from fleet_protocol.errors import CoveyError
from fleet_protocol.masking import KeyholderBundle
from fleet_protocol.redundant_file import RedundantFile
from fleet_protocol.topics import KEYHOLDER_NAME
from fleet_protocol.wire_types import HexId, WireModel

logger = logging.getLogger("covey")


class _ProjectSecrets(WireModel):
    format: Literal[1] = 1
    project: HexId
    private_key: keys.Base64Key = Field(repr=False)
    authority: CertificateAuthority
    port: int
    """The managed broker's port. It is chosen once, because bundles contain it."""


class ProjectIdentity:
    def __init__(self, workspace_directory: Path) -> None:
        """Load the identity from `workspace_directory`, or generate it on first use."""
        self.workspace_directory = workspace_directory
        self.registry = DeviceRegistry(workspace_directory)
        self.token_store = FleetTokenStore(workspace_directory, self.registry)
        with self.registry.acquire_lock():
            self._secrets = _load_or_create_secrets(workspace_directory / "identity.json")
        self.project_id = self._secrets.project
        self.signing_key = keys.load_signing_key(self._secrets.private_key)
        self.public_key = keys.derive_public_key(self._secrets.private_key)

    def create_endpoint(self, settings: BrokerSettings, project_directory: Path = Path()) -> BrokerEndpoint:
        port = settings.port or self._secrets.port
        return BrokerEndpoint(settings, self.project_id, port, self._secrets.authority, project_directory)

    def enroll_device(
        self, device_name: str, broker: BrokerConnectionConfig, bundle_path: Path, release_key: str | None = None
    ) -> None:
        """Write a new bundle to `bundle_path` and register it, which invalidates the device's earlier bundles."""
        bundle = self.create_bundle(device_name, broker, release_key)
        bundle.write(bundle_path)
        self.register_bundle(bundle)

    def create_bundle(self, device_name: str, broker: BrokerConnectionConfig, release_key: str | None) -> DeviceBundle:
        """Return a bundle with new keys, which the coordinator accepts only after `register_bundle`."""
        bundle_class: type[DeviceBundle] = KeyholderBundle if device_name == KEYHOLDER_NAME else DeviceBundle
        return bundle_class(
            project=self.project_id,
            device=validate_device_name(device_name),
            private_key=keys.generate_private_key(),
            coordinator_key=self.public_key,
            release_key=release_key,
            broker=broker,
        )

    def register_bundle(self, bundle: DeviceBundle) -> None:
        """Enrol the keys of `bundle`, and revoke any earlier keys of its device."""
        self.registry.add_device(
            bundle.device, keys.derive_public_key(bundle.private_key), self.get_issued_certificate(bundle.broker)
        )

    def get_issued_certificate(self, broker: BrokerConnectionConfig) -> str | None:
        """Return the client certificate in `broker` if this project's authority issued it."""
        credentials = broker.tls_credentials
        return (
            credentials.certificate
            if credentials and self._secrets.authority.has_issued(credentials.certificate)
            else None
        )


def _load_or_create_secrets(path: Path) -> _ProjectSecrets:
    """Load or generate the secrets. They are stored twice, because losing them means re-enrolling every device."""
    file = RedundantFile(path, is_secret=True)
    valid_copies = file.read_valid_copies(_ProjectSecrets.model_validate_json)
    secrets = next(iter(valid_copies.values()), None)
    if secrets is None and file.exists():
        raise CoveyError(
            f"{path} and its copy are corrupt, or from a newer Covey.",
            hint="Restore one from a backup, or delete both and enrol every device again.",
        )
    if secrets and path not in valid_copies:
        logger.warning("%s is corrupt; restoring it from its copy, with nothing lost", path)
    secrets = secrets or _ProjectSecrets(
        project=keys.generate_id(),
        private_key=keys.generate_private_key(),
        authority=CertificateAuthority.generate(),
        port=find_free_port(),
    )
    file.write(secrets.model_dump_json(indent=2).encode(), skipped_paths=valid_copies)
    return secrets
