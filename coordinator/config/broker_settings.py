"""The `[broker]` section of `covey.toml`."""

import ipaddress
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, IPvAnyAddress, model_validator

from coordinator.config_section import ConfigSection
from fleet_protocol.bundle import MAX_ADDRESS_COUNT, BrokerUrl, validate_broker_url


def _validate_host(host: str) -> str:
    """Return the normalized form of `host`, a host name or an IP address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", host):
            raise ValueError("expected only a host name or an IP address, such as 192.168.1.10") from None
        return host.lower()
    if address.is_unspecified:
        raise ValueError(f"{host} is not an address that a device can connect to; use this machine's address")
    return str(address)


def _validate_fallback(fallback: str) -> str:
    return validate_broker_url(fallback) if "://" in fallback else _validate_host(fallback)


class BrokerLoginSettings(ConfigSection):
    """The credentials of one account. Secrets are in files, because settings are shared and stored with each run."""

    username: Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")] | None = None
    password_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    @model_validator(mode="after")
    def _validate_combination(self) -> BrokerLoginSettings:
        if self.password_file and not self.username:
            raise ValueError("password_file needs a username")
        if bool(self.certificate_file) != bool(self.key_file):
            raise ValueError("certificate_file and key_file must be set together; they may name the same file")
        return self


class BrokerSettings(ConfigSection):
    url: BrokerUrl | None = None
    address: Annotated[str, AfterValidator(_validate_host)] | None = None
    fallbacks: Annotated[
        tuple[Annotated[str, Field(max_length=300), AfterValidator(_validate_fallback)], ...],
        Field(max_length=MAX_ADDRESS_COUNT - 1),
    ] = ()
    bind: IPvAnyAddress | None = None
    program: Literal["auto", "mosquitto", "amqtt", "external"] = "auto"
    port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    certificate_days: Annotated[float, Field(gt=0, le=3650)] = 1825
    ca_file: str | None = None
    login: BrokerLoginSettings | None = None
    device_login: BrokerLoginSettings | None = None

    @model_validator(mode="after")
    def _validate_combination(self) -> BrokerSettings:
        if self.url and self.address:
            raise ValueError("url selects your own broker and address a managed broker; keep one")
        if self.address and self.program == "amqtt":
            raise ValueError("amqtt is safe only on loopback; remove program to use Mosquitto")
        if not self.address and (self.bind or self.program == "external"):
            raise ValueError("bind and an external program need the address that devices will use")
        if not self.url and (self.ca_file or self.login or self.device_login):
            raise ValueError("ca_file, login and device_login apply only to your own broker; set url")
        if self.device_login and not self.login:
            raise ValueError("device_login requires an account for the coordinator too; add [broker.login]")
        if not self.address and any("://" not in fallback for fallback in self.fallbacks):
            raise ValueError(
                "without address, each of fallbacks must be a full URL, such as mqtts://broker.example:8883"
            )
        return self
