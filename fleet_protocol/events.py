"""The events and actions that the coordinator's and the agent's state machines share."""

import logging
from dataclasses import dataclass


@dataclass(frozen=True)
class Connected:
    """The connection is established and subscribed, for the first time or after a reconnect."""


@dataclass(frozen=True)
class Disconnected:
    """The connection was lost, or a connection attempt failed. Another attempt follows."""

    reason: str
    is_unauthorized: bool = False
    """Whether the broker gave MQTT's "Not authorized" reason code."""


@dataclass(frozen=True)
class TimerExpired:
    """The deadline that the state machine requested has been reached."""


@dataclass(frozen=True)
class LogMessage:
    """An action that writes `text` to the log."""

    text: str
    level: int = logging.INFO
