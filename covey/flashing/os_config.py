"""Configures a card's host name, Wi-Fi and SSH key. Each value is a separate file, so no shell parses user input."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from covey.flashing.options import BoardOsOptions
from covey.flashing.wifi import Wifi
from fleet_protocol.errors import CoveyError

HOST_NAME_PATTERN = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_MAX_KEY_FILE_LENGTH = 65_536


@dataclass(frozen=True)
class BoardOsConfig:
    hostname: str | None = None
    wifi: Wifi | None = None
    ssh_key_path: Path | None = None

    def __post_init__(self) -> None:
        if self.hostname is not None and not HOST_NAME_PATTERN.fullmatch(self.hostname):
            raise CoveyError(
                f"--hostname {self.hostname!r} is not a valid host name.",
                hint="Use up to 63 letters, digits and dashes, with no dash at either end.",
            )

    @classmethod
    def from_options(cls, options: BoardOsOptions) -> BoardOsConfig:
        ssh_key = options.get("ssh_key")
        ssh_key_path = Path(ssh_key).expanduser().absolute() if ssh_key else None
        return cls(options.get("hostname"), options.get("wifi"), ssh_key_path)

    def build_files(self, imager_country: str | None) -> dict[str, bytes]:
        """Return the files that `first-boot.sh` reads, keyed by their paths in the installer directory."""
        files = {}
        if self.hostname:
            files["hostname"] = f"{self.hostname}\n"
        if self.wifi:
            country = self.wifi.country or imager_country
            if not country:
                raise CoveyError(
                    "Raspberry Pi OS disables Wi-Fi until a country is set.",
                    hint="Add, for example, --wifi-country GB.",
                )
            files["wifi-country"] = f"{country.upper()}\n"
            files["secrets/wifi.nmconnection"] = self.wifi.render_keyfile()
        if self.ssh_key_path:
            files["authorized_keys"] = "".join(f"{key}\n" for key in _read_public_keys(self.ssh_key_path))
        return {name: text.encode() for name, text in files.items()}

    def describe_changes(self) -> list[str]:
        return [
            *([f"set the host name to {self.hostname}"] if self.hostname else []),
            *([f"join the Wi-Fi network {self.wifi.name!r}"] if self.wifi else []),
            *([f"enable SSH, and authorize {self.ssh_key_path} for the first user"] if self.ssh_key_path else []),
        ]


def _read_public_keys(path: Path) -> list[str]:
    """Return the keys in `path`. Raise `CoveyError` unless it has at least one, and all are public SSH keys."""
    hint = "Pass a public key file to --ssh-key, such as ~/.ssh/id_ed25519.pub."
    try:
        with contextlib.suppress(ValueError, UnsupportedAlgorithm), path.open(encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file.read(_MAX_KEY_FILE_LENGTH).splitlines()]
            keys = [line for line in lines if line and not line.startswith("#")]
            if [load_ssh_public_key(key.encode()) for key in keys]:
                return keys
    except OSError as error:
        raise CoveyError(f"Cannot read {path}: {error.strerror}.", hint=hint) from None
    raise CoveyError(f"{path} is not a public SSH key, and a private key must never be copied to a card.", hint=hint)
