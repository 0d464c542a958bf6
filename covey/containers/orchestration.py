"""Runs an emulated fleet with Compose, or generates Compose or Kubernetes files for the user to start."""

import logging
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coordinator.dashboard.lifecycle import serve_dashboard
from coordinator.project import Project
from coordinator.state.summary import RunSummary, SummaryCallback
from coordinator.storage.recovery import open_backup
from coordinator.storage.run_store import parse_run_number
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from covey.containers import compose, kubernetes
from covey.containers.compose_supervisor import ComposeSupervisor
from covey.containers.engine import ContainerEngine, ContainerEngineName, find_engine
from covey.containers.images import Images
from covey.containers.staging import COORDINATOR_SERVICE, StagedFleet, has_lifecycle_events, stage_fleet
from covey.fleet.cast import Cast
from covey.fleet.privacy_checks import check_private_buffer_can_fill
from covey.stored_runs import status
from fleet_protocol.errors import CoveyError

logger = logging.getLogger("covey")

OrchestratorFormat = Literal["compose", "kubernetes"]


@dataclass(frozen=True)
class GeneratedFleetFiles:
    """The result of `write_fleet_files`. The field names are also the keys of the JSON that `covey emulate` prints."""

    folder: Path
    run: int
    name: str
    """The name of the Compose project or of the Kubernetes namespace."""
    commands: list[str]
    """The shell commands that start the fleet, to be run in `folder`."""


def emulate_on_compose(
    project: Project,
    fleet: Cast,
    images: Images,
    engine_name: ContainerEngineName | None,
    on_summary: SummaryCallback | None,
) -> RunSummary:
    _validate_fleet("compose", fleet, images)
    try:
        engine = find_engine(engine_name)
    except CoveyError as error:
        if _has_data_changes(fleet):
            raise CoveyError(str(error), hint="Install or start Docker or Podman, or omit --engine.") from None
        generated_files = _generate_files(project, fleet, "compose", images, None)
        raise CoveyError(
            f"{error} The Compose project was written to {generated_files.folder}.",
            hint="Install or start Docker or Podman and try again, or omit --engine to emulate with processes.",
        ) from None
    workspace = Workspace(project.directory)
    with workspace.acquire_lock(), ProcessGroup() as process_group:
        staged_fleet = stage_fleet(project, fleet, process_group, workspace.directory / "compose", is_supervised=True)
        compose.write_compose_file(staged_fleet, images, engine)
        supervisor = ComposeSupervisor(engine, staged_fleet, fleet, process_group, workspace.scratch_directory)
        if images.get_build_contexts():
            supervisor.build_images()
        # SQLite's locks do not cross into an engine's virtual machine, so only the backups are safe to read.
        with serve_dashboard(
            project.settings.dashboard, workspace.directory, lambda: open_backup(staged_fleet.run_directory)
        ):
            supervisor.run_fleet(on_summary)
        # The staged keys and data are no longer needed. After an error they remain, for debugging.
        shutil.rmtree(staged_fleet.directory)
        return status(project.directory, run=parse_run_number(staged_fleet.run_directory))


def write_fleet_files(
    project: Project,
    fleet: Cast,
    output_format: OrchestratorFormat,
    images: Images,
    engine_name: ContainerEngineName | None,
) -> GeneratedFleetFiles:
    _validate_fleet(output_format, fleet, images)
    if _has_data_changes(fleet):
        raise CoveyError(
            "Generated files cannot apply [fleet] changes_at or changes_at_steps.",
            hint="Remove those settings, or let `covey emulate` run the fleet with processes or --engine compose.",
        )
    engine = None
    if output_format == "compose":
        try:
            engine = find_engine(engine_name)
        except CoveyError as error:
            logger.warning("%s The project is written for an engine that is not rootless.", error)
    elif not images.registry:
        logger.warning("without --registry, the images must be loaded onto each node manually")
    return _generate_files(project, fleet, output_format, images, engine)


def _generate_files(
    project: Project, fleet: Cast, output_format: OrchestratorFormat, images: Images, engine: ContainerEngine | None
) -> GeneratedFleetFiles:
    workspace = Workspace(project.directory)
    with workspace.acquire_lock(), ProcessGroup() as process_group:
        staged_fleet = stage_fleet(
            project, fleet, process_group, workspace.directory / output_format, is_supervised=False
        )
        if output_format == "compose":
            compose.write_compose_file(staged_fleet, images, engine)
            commands = _format_compose_commands(images, engine)
        else:
            kubernetes.write_kubernetes_manifests(staged_fleet, images)
            commands = _format_kubernetes_commands(staged_fleet)
    if any(has_lifecycle_events(device.conditions) for device in fleet.devices):
        logger.warning(
            "crashes, joining and leaving are emulated only as disconnections: the generated files never kill or "
            "start an agent"
        )
    return GeneratedFleetFiles(
        staged_fleet.directory, parse_run_number(staged_fleet.run_directory), staged_fleet.name, commands
    )


def _validate_fleet(output_format: OrchestratorFormat, fleet: Cast, images: Images) -> None:
    """Raise `CoveyError` if `fleet` cannot run in containers. Call this before the model export, which is slow."""
    check_private_buffer_can_fill(fleet)
    if fleet.settings.privacy.masking:
        raise CoveyError(
            "[privacy] masking needs a key holder, which a fleet of containers does not have.",
            hint="Omit --engine to emulate with processes, or train without masking by adding "
            "--set privacy.masking=false --set method.name=private.",
        )
    max_device_count = compose.MAX_DEVICE_COUNT if output_format == "compose" else kubernetes.MAX_DEVICE_COUNT
    if len(fleet.devices) > max_device_count:
        alternative = "--engine kubernetes or `covey simulate`" if output_format == "compose" else "`covey simulate`"
        raise CoveyError(
            f"The fleet has {len(fleet.devices)} devices; {output_format} supports at most {max_device_count}.",
            hint=f"Use {alternative} for a larger fleet.",
        )
    images.get_build_contexts()  # This raises `CoveyError` if Covey's source cannot be found.


def _has_data_changes(fleet: Cast) -> bool:
    return any(device.conditions.data_change_count for device in fleet.devices)


def _format_compose_commands(images: Images, engine: ContainerEngine | None) -> list[str]:
    command = [Path(engine.compose_command[0]).name, *engine.compose_command[1:]] if engine else ["docker", "compose"]
    subcommands = [
        *(["build"] if images.get_build_contexts() else []),
        f"up --exit-code-from {COORDINATOR_SERVICE}",
        "down",
    ]
    return [f"{shlex.join(command)} {subcommand}" for subcommand in subcommands]


def _format_kubernetes_commands(staged_fleet: StagedFleet) -> list[str]:
    # `apply` would copy each Secret's content into an annotation.
    return [
        f"./{kubernetes.BUILD_SCRIPT}",
        f"kubectl create --filename {kubernetes.MANIFESTS_DIRECTORY}",
        f"kubectl --namespace {staged_fleet.name} logs --follow deployment/{COORDINATOR_SERVICE}",
    ]
