"""Stores the public key and the certificates of each enrolled device, and all revocations, but no private key."""

from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from fleet_protocol import keys
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.filesystem import acquire_directory_lock, fsync_directory, write_atomically
from fleet_protocol.topics import DEVICE_NAME_PATTERN, KEYHOLDER_NAME, TOKEN_PREFIX


class Revocation(NamedTuple):
    name: str
    certificate_path: Path
    """A PEM file of the certificates that had been issued to `name`, which may be empty."""

    def read_serial_numbers(self) -> list[int]:
        return [certificate.serial_number for certificate in read_certificates(self.certificate_path)]


class DeviceRegistry:
    def __init__(self, workspace_directory: Path) -> None:
        self._device_directory = workspace_directory / "devices"
        self._revocation_directory = workspace_directory / "revoked"
        for directory in (self._device_directory, self._revocation_directory):
            directory.mkdir(parents=True, exist_ok=True)

    def acquire_lock(self, timeout_s: float = 10) -> AbstractContextManager[None]:
        """Lock the registry. Every change needs the lock, because commands and a running coordinator both write."""
        error_message = f"Another command keeps {self._device_directory} locked. Stop it, and try again."
        return acquire_directory_lock(self._device_directory, error_message, timeout_s)

    def __contains__(self, device_name: str) -> bool:
        return self._get_key_path(device_name).exists()

    def list_names(self) -> list[str]:
        return sorted(key_path.stem for key_path in self._device_directory.glob("*.pub"))

    def add_device(self, device_name: str, public_key: str, certificate: str | None) -> None:
        """Register `device_name`, and revoke any earlier key and certificates of that name."""
        if device_name in self:
            self.remove_device(device_name)
        if certificate:
            self.add_certificate(device_name, certificate)
        write_atomically(self._get_key_path(device_name), public_key.encode())

    def remove_device(self, device_name: str) -> None:
        self.record_revocation(device_name, self._read_certificate_file(device_name))
        self._get_key_path(device_name).unlink()
        self._get_certificate_path(device_name).unlink(missing_ok=True)
        fsync_directory(self._device_directory)

    def record_revocation(self, name: str, certificates: bytes) -> None:
        write_atomically(self._revocation_directory / f"{name}@{keys.generate_id()}.pem", certificates)

    def list_revocations(self) -> set[Revocation]:
        return {Revocation(file.name.partition("@")[0], file) for file in self._revocation_directory.glob("*@*.pem")}

    def get_revoked_names(self, revocations: set[Revocation]) -> set[str]:
        """Return the names in `revocations` that have not been enrolled again."""
        return {name for name, _ in revocations if name.startswith(TOKEN_PREFIX) or name not in self}

    def add_certificate(self, device_name: str, certificate: str) -> None:
        """Append `certificate`. Earlier certificates are retained, so that revoking the device revokes them too."""
        certificates = self._read_certificate_file(device_name) + certificate.encode()
        write_atomically(self._get_certificate_path(device_name), certificates)

    def get_latest_certificate(self, device_name: str) -> x509.Certificate | None:
        return next(reversed(read_certificates(self._get_certificate_path(device_name))), None)

    def get_public_key(self, device_name: str) -> Ed25519PublicKey:
        """Return the device's key. Each call checks its file, so a running coordinator sees a change at once."""
        key_path = self._get_key_path(device_name)
        try:
            file_stat = key_path.stat()
            return _load_public_key(key_path, file_stat.st_ino, file_stat.st_mtime_ns)
        except FileNotFoundError:
            raise ProtocolError("it is not enrolled") from None
        except ValueError:
            raise ProtocolError(f"{key_path} is corrupt; enrol it again with --replace") from None

    def has_public_key(self, device_name: str, public_key: str) -> bool:
        return device_name in self and self._get_key_path(device_name).read_bytes() == public_key.encode()

    def _get_key_path(self, device_name: str) -> Path:
        return _build_key_path(self._device_directory, device_name)

    def _get_certificate_path(self, device_name: str) -> Path:
        return self._get_key_path(device_name).with_suffix(".pem")

    def _read_certificate_file(self, device_name: str) -> bytes:
        path = self._get_certificate_path(device_name)
        return path.read_bytes() if path.exists() else b""


def validate_device_name(device_name: str) -> str:
    if device_name != KEYHOLDER_NAME and not DEVICE_NAME_PATTERN.fullmatch(device_name):
        raise CoveyError(
            f"{device_name!r} cannot name a device.",
            hint="Use up to 63 letters, digits, dots, dashes and underscores, beginning with a letter or digit.",
        )
    return device_name


def read_certificates(path: Path) -> list[x509.Certificate]:
    """Return the certificates in the PEM file `path`, or an empty list if it is missing or invalid."""
    with suppress(FileNotFoundError, ValueError):
        return x509.load_pem_x509_certificates(path.read_bytes())
    return []


@lru_cache(maxsize=16_384)
def _build_key_path(device_directory: Path, device_name: str) -> Path:
    """Return the path of a device's key. Every message needs it, and building it takes longer than a `stat` call."""
    return device_directory / f"{validate_device_name(device_name)}.pub"


@lru_cache(maxsize=16_384)
def _load_public_key(key_path: Path, _inode: int, _modified_ns: int) -> Ed25519PublicKey:
    """Parse the key at `key_path`. The other parameters invalidate the cache when the file changes."""
    return keys.load_verification_key(key_path.read_text())
