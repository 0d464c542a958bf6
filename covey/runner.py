"""Coordinates a real fleet, or runs the demo."""

import logging
import tempfile
from pathlib import Path

from coordinator.project import Project, SettingOverrides
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.server.launcher import CoordinatorLauncher
from coordinator.state.summary import RunSummary, SummaryCallback
from coordinator.storage.run_store import parse_run_number
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace

logger = logging.getLogger("covey")

_DEMO_OVERRIDES = {"fleet.slowdown": [1, 2, 3], "stop.seconds": 15}


def run(
    folder: str | Path,
    *,
    overrides: SettingOverrides | None = None,
    fresh: bool = False,
    watch: SummaryCallback | None = None,
) -> RunSummary:
    """Coordinate the enrolled devices until a stop rule is met, resuming an unfinished run unless `fresh`."""
    project = Project.load(folder, overrides).with_inferred_layout()
    workspace = Workspace(project.directory)
    with workspace.acquire_lock(), ProcessGroup() as process_group:
        resumable_run = None if fresh else workspace.find_resumable_run(project)
        identity = ProjectIdentity(workspace.directory)
        launcher = CoordinatorLauncher(project, workspace, identity, process_group)
        if resumable_run:
            logger.info("resuming run %d", parse_run_number(resumable_run))
            workspace.repair_export(project, resumable_run, process_group)
        run_directory = resumable_run or workspace.create_run(project, "fleet", process_group)
        if not (identity.registry.list_names() or identity.token_store.list_tokens()):
            logger.warning("no device is enrolled yet: use `covey flash` or `covey enroll` for each")
        wait_count = project.settings.fleet.wait_for or 1
        if not resumable_run and wait_count > 1:
            logger.info("the first job waits for %d devices to connect, as [fleet] wait_for specifies", wait_count)
        return launcher.serve_run(run_directory, watch, with_provisioning=True)


def demo(*, overrides: SettingOverrides | None = None, watch: SummaryCallback | None = None) -> RunSummary:
    """Train on handwritten digits across eight agents of different speeds, offline, in a temporary directory."""
    from covey.emulation import emulate
    from covey.project_init import init

    with tempfile.TemporaryDirectory(prefix="covey-demo-") as project_directory:
        return emulate(
            init(project_directory, "digits"), overrides={**_DEMO_OVERRIDES, **(overrides or {})}, watch=watch
        )
