"""Implements the coordinator's health check, which passes while a run in the working directory is being served."""

import sys
from pathlib import Path

from fleet_protocol.filesystem import is_directory_locked


def find_active_run(project_directory: Path) -> Path | None:
    """Return the directory of the run that a coordinator is serving, if any.

    A coordinator locks that directory from when it has connected to the broker and exported the model until it stops.
    """
    # `Workspace` also defines this path, but importing it would add a second to each check.
    return next(filter(is_directory_locked, project_directory.glob(".covey/runs/[0-9]*")), None)


if __name__ == "__main__":
    sys.exit(None if find_active_run(Path.cwd()) else "No run is being served.")
