"""The `[dashboard]` section of `covey.toml`."""

import ipaddress
from typing import Annotated

from pydantic import AfterValidator, Field

from coordinator.config_section import ConfigSection

DEFAULT_PORT = 8470


def _validate_address(address: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if address.lower() == "localhost" else address))
    except ValueError:
        raise ValueError("expected only an IP address of this machine, or 0.0.0.0 for all interfaces") from None


class DashboardSettings(ConfigSection):
    enabled: bool = True
    address: Annotated[str, AfterValidator(_validate_address)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535)] = DEFAULT_PORT
    """The value 0 selects any free port."""

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.address).is_loopback
