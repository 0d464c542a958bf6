"""Build and parse MQTT topics. The device name precedes the direction, so one ACL pattern confines each device."""

import re
from dataclasses import dataclass
from typing import Final

from fleet_protocol.errors import ProtocolError

DEVICE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

TOKEN_PREFIX = "-token-"
"""Followed by a fleet token's ID, this forms the sender name of enrolment requests."""

KEYHOLDER_NAME: Final = "-keyholder"
"""The name under which the key holder is enrolled and has its topics. It is not a valid device name."""

_SENDER_PATTERN = re.compile(f"{DEVICE_NAME_PATTERN.pattern}|{KEYHOLDER_NAME}|{TOKEN_PREFIX}[0-9a-f]{{12}}")


@dataclass(frozen=True)
class TopicScheme:
    project_id: str

    def get_uplink_topic(self, device_name: str) -> str:
        """Return the topic for messages from the device to the coordinator."""
        return f"covey/{self.project_id}/device/{device_name}/up"

    def get_downlink_topic(self, device_name: str) -> str:
        """Return the topic for messages from the coordinator to the device."""
        return f"covey/{self.project_id}/device/{device_name}/down"

    @property
    def broadcast_topic(self) -> str:
        return f"covey/{self.project_id}/all"

    @property
    def uplink_wildcard(self) -> str:
        return self.get_uplink_topic("+")

    def parse_sender(self, topic: str) -> str:
        """Return the device, key holder or token name in an uplink `topic`, or raise `ProtocolError`."""
        sender = topic.removesuffix("/up").rpartition("/")[2]
        if not _SENDER_PATTERN.fullmatch(sender) or topic != self.get_uplink_topic(sender):
            raise ProtocolError(f"{topic[:120]!r} is not a device's topic")
        return sender
