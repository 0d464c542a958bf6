"""Stores the credentials that a device acquires after its bundle is created: keys, a certificate and addresses.

They are saved in the state directory, so the bundle itself is never modified.
"""

import contextlib
from pathlib import Path
from typing import Literal

from pydantic import Field

from fleet_protocol import keys
from fleet_protocol.bundle import BrokerUrl, DeviceBundle, DeviceName, FleetBundle, read_bundle, validate_broker_url
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically
from fleet_protocol.redundant_file import RedundantFile
from fleet_protocol.wire_types import WireModel

_DEVICE_KEY_FILE = "own-key.v1"


class CredentialOverrides(WireModel):
    format: Literal[1] = 1
    bundle_public_key: keys.Base64Key = Field(alias="bundle")
    """The public key of the bundle to which these overrides apply. With any other bundle they are ignored."""
    private_key: keys.Base64Key | None = Field(default=None, repr=False)
    tls_key: str | None = Field(default=None, repr=False)
    device: DeviceName | None = None
    """A board that enrols with a token first saves `private_key` and `tls_key`, and `device` once it is accepted."""
    certificate: str | None = None
    addresses: tuple[BrokerUrl, ...] = ()


class CredentialStore:
    def __init__(
        self, base_bundle: DeviceBundle | FleetBundle, state_directory: Path, broker_url: str | None = None
    ) -> None:
        """If `broker_url` is given, it replaces every other address."""
        self.base_bundle = base_bundle
        try:
            self._broker_url = broker_url and validate_broker_url(broker_url)
        except ValueError as error:
            raise CoveyError(
                f"--broker cannot be {broker_url!r}: {error}.", hint="Correct --broker, or omit it."
            ) from None
        # There are two copies, because a board that lost its own keys would need a new token.
        self._file = RedundantFile(state_directory / "credentials.v1", "credentials-copy.v1", is_secret=True)
        empty_overrides = CredentialOverrides(bundle_public_key=keys.derive_public_key(base_bundle.private_key))
        matching_copies = (
            copy for copy in self._read_copies() if copy.bundle_public_key == empty_overrides.bundle_public_key
        )
        self.overrides = next(matching_copies, empty_overrides)
        self.is_saved = self.overrides is not empty_overrides

    def update_overrides(self, **changes: object) -> None:
        """Apply and save `changes`. They stay in effect for this process even if saving raises `OSError`."""
        self.overrides = self.overrides.model_copy(update=changes)
        self._file.write(self.overrides.model_dump_json().encode())
        self.is_saved = True

    def repair_files(self) -> None:
        if self.is_saved and self._read_copies().count(self.overrides) < len(self._file.paths):
            with contextlib.suppress(OSError):
                self.update_overrides()

    def get_effective_bundle(self) -> DeviceBundle | FleetBundle:
        bundle = self.base_bundle
        overrides = self.overrides
        broker = bundle.broker
        urls = [self._broker_url] if self._broker_url else [*overrides.addresses, broker.url, *broker.fallback_urls]
        broker = broker.model_copy(update={"url": urls[0], "fallback_urls": tuple(urls[1:])})
        if broker.tls_credentials and overrides.certificate:
            tls_changes = {
                "certificate": overrides.certificate,
                "private_key": overrides.tls_key or broker.tls_credentials.private_key,
            }
            broker = broker.model_copy(
                update={"tls_credentials": broker.tls_credentials.model_copy(update=tls_changes)}
            )
        if isinstance(bundle, FleetBundle) and overrides.device:
            return DeviceBundle(
                **dict(bundle) | {"broker": broker, "device": overrides.device, "private_key": overrides.private_key}
            )
        return bundle.model_copy(update={"broker": broker})

    def _read_copies(self) -> list[CredentialOverrides]:
        return list(self._file.read_valid_copies(CredentialOverrides.model_validate_json, OSError).values())


def load_effective_bundle(
    bundle_path: Path, state_directory: Path, broker_url: str | None = None
) -> DeviceBundle | FleetBundle:
    return CredentialStore(read_bundle(bundle_path), state_directory, broker_url).get_effective_bundle()


def load_or_create_device_key(state_directory: Path) -> str | None:
    """Return the key that signs mask seeds. The bundle's key is unsuitable, because the coordinator generated it."""
    if load_device_key(state_directory) is None:
        with contextlib.suppress(OSError):
            write_atomically(state_directory / _DEVICE_KEY_FILE, keys.generate_private_key().encode(), is_secret=True)
    return load_device_key(state_directory)


def load_device_key(state_directory: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        key = (state_directory / _DEVICE_KEY_FILE).read_text("ascii")
        keys.load_signing_key(key)
        return key
    return None
