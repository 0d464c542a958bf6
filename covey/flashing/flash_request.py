"""Defines the validated input and the result of `covey flash`."""

import re
from dataclasses import dataclass
from pathlib import Path

from coordinator.project import Project, read_settings
from covey import enrolment
from covey.flashing.board_enrolment import BoardEnroller
from covey.flashing.options import FlashOptions
from covey.flashing.os_config import BoardOsConfig
from covey.flashing.service_config import AgentServiceConfig
from fleet_protocol.errors import CoveyError


@dataclass(frozen=True)
class FlashResult:
    """The outcome for one target. The field names are the keys of `covey flash --json`."""

    target: str
    device: str | None
    """The device name, or the name prefix if `is_fleet`. None if a running board has not yet redeemed its token."""
    is_fleet: bool
    method: str
    """The installation mechanism: `firstrun.sh`, `cloud-init` or `ssh`."""
    changes: list[str]
    image: Path | None = None


class FlashRequest:
    """Validates `options`, and converts them to the objects that all targets share. This has no side effects."""

    def __init__(self, project_directory: Path, options: FlashOptions) -> None:
        self._project_directory = project_directory
        self._overrides = options.get("overrides")
        self.dry_run = options.get("dry_run", False)
        self.python_version = options.get("python")
        if self.python_version is not None and not re.fullmatch(r"3\.[0-9]{1,2}", self.python_version):
            raise CoveyError(f"--python is {self.python_version!r}; expected a version such as 3.11.")
        self.os_config = BoardOsConfig.from_options(options)
        project = Project(project_directory.resolve(), read_settings(project_directory, self._overrides))
        self.service_config = AgentServiceConfig.from_options(options, project)
        self.enroller = BoardEnroller(project_directory, options)
        self.project_changes: list[str] = []
        if address := enrolment.ensure_broker_address(project_directory, dry_run=True, overrides=self._overrides):
            self.project_changes.append(f"set [broker] address to {address} in covey.toml, for the boards to reach")

    def set_broker_network_address(self) -> None:
        """Apply `project_changes`. Call this after all checks and downloads, so errors leave `covey.toml` intact."""
        enrolment.ensure_broker_address(self._project_directory, overrides=self._overrides)
