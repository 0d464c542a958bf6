"""Validates Wi-Fi credentials, and renders them for NetworkManager."""

import re
import uuid
import zoneinfo
from dataclasses import dataclass, field
from pathlib import Path

from fleet_protocol.errors import CoveyError


@dataclass(frozen=True)
class Wifi:
    """A Wi-Fi network for a board to join. `name` is the SSID."""

    name: str
    password: str = field(repr=False)
    """The passphrase or hexadecimal key, which is empty for an open network."""
    country: str | None = None
    """A two-letter ISO 3166 code. The default is the country that Raspberry Pi Imager set."""

    def __post_init__(self) -> None:
        if not self.name.isprintable() or not 1 <= len(self.name.encode()) <= 32:
            raise CoveyError(f"The Wi-Fi network name is {self.name!r}; expected 1 to 32 bytes of printable text.")
        is_hex_key = re.fullmatch("[0-9A-Fa-f]{64}", self.password)
        is_passphrase = self.password.isprintable() and 8 <= len(self.password.encode()) <= 63
        if self.password and not is_hex_key and not is_passphrase:
            raise CoveyError("The Wi-Fi password must be 8 to 63 bytes of printable text, or 64 hexadecimal digits.")
        if self.country is not None and not _is_country_code(self.country.upper()):
            raise CoveyError(f"--wifi-country is {self.country!r}; expected an ISO 3166 code, such as GB or US.")

    def render_keyfile(self) -> str:
        """Return a NetworkManager keyfile. The SSID is written as a list of bytes, which needs no escaping."""
        ssid = "".join(f"{byte};" for byte in self.name.encode())
        password = self.password.replace("\\", r"\\").replace(" ", r"\s")
        security = f"[wifi-security]\nkey-mgmt=wpa-psk\npsk={password}\n\n" if password else ""
        return (
            f"[connection]\nid=covey-wifi\nuuid={uuid.uuid4()}\ntype=wifi\nautoconnect-retries=0\n\n"
            f"[wifi]\nssid={ssid}\nhidden=true\n\n{security}[ipv4]\nmethod=auto\n\n[ipv6]\nmethod=auto\n"
        )


def _is_country_code(code: str) -> bool:
    """Check `code` against the table that Raspberry Pi OS uses. An unlisted code, such as UK, leaves Wi-Fi disabled."""
    if not re.fullmatch("[A-Z]{2}", code):
        return False
    tables = [table for directory in zoneinfo.TZPATH if (table := Path(directory, "iso3166.tab")).is_file()]
    return not tables or f"\n{code}\t".encode() in tables[0].read_bytes()
