"""Implements a container health check: `python -m edge_agent.health` exits with 0 while the agent is connected."""

import os
import sys
import time
from pathlib import Path

from fleet_protocol.errors import CoveyError

HEALTH_FILE_ENV_VAR = "COVEY_HEALTH_FILE"

_HEARTBEAT_INTERVAL_S = 5.0
_MAX_HEARTBEAT_AGE_S = 45.0
"""Three times the longest wait in the event loop of a connected agent."""


class HeartbeatFile:
    """Touches an empty file while the event loop runs and the agent is connected. A `path` of None disables this."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._next_update_at = 0.0
        self._was_connected: bool | None = None

    def update_file(self, is_connected: bool) -> None:
        now = time.monotonic()
        if self._path is None or (is_connected == self._was_connected and now < self._next_update_at):
            return
        self._was_connected = is_connected
        self._next_update_at = now + _HEARTBEAT_INTERVAL_S
        try:
            if is_connected:
                self._path.touch()
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            raise CoveyError(
                f"Cannot write {self._path}: {error.strerror}.", hint="Choose another --health-file."
            ) from None


def get_health_error(health_file: Path) -> str | None:
    try:
        # The clock may jump in either direction. The next heartbeat corrects the modification time.
        age_s = abs(time.time() - health_file.stat().st_mtime)
    except FileNotFoundError:
        return "The agent is not connected to its broker."
    return f"The agent's loop has not run for {age_s:.0f} s." if age_s > _MAX_HEARTBEAT_AGE_S else None


if __name__ == "__main__":
    health_file_name = os.environ.get(HEALTH_FILE_ENV_VAR)
    sys.exit(
        get_health_error(Path(health_file_name))
        if health_file_name
        else f"Set {HEALTH_FILE_ENV_VAR}, both for the agent and for this check."
    )
