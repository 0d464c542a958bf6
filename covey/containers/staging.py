"""Stages a fleet for Compose or Kubernetes: a new run, temporary keys, and each service's directory and command."""

import logging
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from coordinator.broker import BrokerEndpoint, mosquitto
from coordinator.config.broker_settings import BrokerSettings
from coordinator.config.fleet_settings import DeviceConditions
from coordinator.config.settings import Settings
from coordinator.export import ExportedModel
from coordinator.methods.registry import is_builtin_preset
from coordinator.project import Project
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.server.launcher import read_test_set, validate_evaluation_settings
from coordinator.storage.run_store import parse_run_number
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from covey.containers.exchange_files import PLAN_FILE, ContainerDeviceSpec, ContainerRunPlan
from covey.containers.health import find_active_run
from covey.containers.images import ImageTarget
from covey.fleet.cast import Cast, EmulatedDevice
from fleet_protocol.errors import CoveyError
from model_runtime.layout import Layout
from model_runtime.readers.files import detect_data_format, list_files

logger = logging.getLogger("covey")

BROKER_SERVICE = "broker"
COORDINATOR_SERVICE = "coordinator"
BROKER_PORT = 8883
AGENT_DATA_DIRECTORY = "data"
"""This path is relative to an agent's directory."""

_RELAY_PORT_BASE = 20_000
_BUNDLE_FILE = "device.bundle"
_BROKER_SETTINGS = BrokerSettings(address=BROKER_SERVICE, port=BROKER_PORT, program="external")


@dataclass(frozen=True)
class ContainerService:
    name: str
    """The service's host name, and the name of its staging subdirectory. It cannot access other services' files."""
    image_target: ImageTarget
    working_directory: str
    """The mount point of the service's directory, where `command` starts."""
    command: list[str]
    health_check_command: list[str]
    secret_paths: list[str]
    """These paths are relative to the service's directory."""
    device: EmulatedDevice | None = None


@dataclass(frozen=True)
class StagedFleet:
    """A fleet whose files have been written to `directory`, with one subdirectory for each of `services`."""

    directory: Path
    run_directory: Path
    name: str
    """A name that is unique among an engine's Compose projects or a cluster's namespaces."""
    services: list[ContainerService]

    @property
    def container_run_path(self) -> str:
        """The run directory in the coordinator's container, relative to its working directory."""
        return f".covey/runs/{self.run_directory.name}"


def stage_fleet(
    project: Project, fleet: Cast, process_group: ProcessGroup, staging_directory: Path, *, is_supervised: bool
) -> StagedFleet:
    """Create a run, and replace the contents of `staging_directory`. The caller must hold the workspace lock."""
    _validate_project(project)
    run_project = Project(project.directory, fleet.settings.model_copy(update={"broker": _BROKER_SETTINGS}))
    test_set = read_test_set(run_project)
    # The model is exported on the host, where the model file's imports are installed.
    run_directory = Workspace(project.directory).create_run(
        run_project, "emulated", process_group, fleet.sample_data_path, fleet.compute_initial_weights
    )
    model = ExportedModel(run_directory / "model")
    validate_evaluation_settings(run_project.settings, model, test_set)

    if staging_directory.exists():
        shutil.rmtree(staging_directory)
    staging_directory.mkdir(mode=0o700)
    coordinator_directory = staging_directory / COORDINATOR_SERVICE
    coordinator_directory.mkdir()
    container_workspace = Workspace(coordinator_directory)
    container_workspace.create_directories()
    identity = ProjectIdentity(container_workspace.directory)
    endpoint = identity.create_endpoint(_BROKER_SETTINGS)
    step_duration_s = fleet.estimate_step_seconds(model) if fleet.has_configured_speeds else 0.0
    specs = [_build_device_spec(number, device, is_supervised) for number, device in enumerate(fleet.devices, 1)]
    agents = [_build_agent_service(number, device, step_duration_s) for number, device in enumerate(fleet.devices, 1)]
    for device, spec, agent in zip(fleet.devices, specs, agents, strict=True):
        _stage_agent_data(staging_directory / agent.name, device, run_project)
        _stage_agent_bundle(staging_directory / agent.name, spec, identity, endpoint)
    plan = ContainerRunPlan(
        settings=_stage_test_set(run_project, coordinator_directory),
        run_number=parse_run_number(run_directory),
        devices=specs,
        is_supervised=is_supervised,
    )
    # `[fleet]` distinguishes explicit values from defaults, so unset fields must stay unset.
    (coordinator_directory / PLAN_FILE).write_text(plan.model_dump_json(indent=2, exclude_unset=True), encoding="utf-8")
    broker = _stage_broker(staging_directory / BROKER_SERVICE, endpoint, identity)
    services = [broker, _build_coordinator_service(coordinator_directory), *agents]
    return StagedFleet(staging_directory, run_directory, f"covey-{identity.project_id}", services)


def has_lifecycle_events(conditions: DeviceConditions) -> bool:
    """Return whether the device joins late, leaves or crashes."""
    return bool(conditions.joins_at or conditions.leaves_at or conditions.crashes_at or conditions.crash_every_seconds)


def _validate_project(project: Project) -> None:
    settings = project.settings
    hint = "Omit --engine to emulate with processes."
    if not is_builtin_preset(settings.method.name):
        raise CoveyError(
            f"The method {settings.method.name} is registered only in this Python process, not in containers.",
            hint=hint,
        )
    if settings.build_recipe().needs_public_set:
        raise CoveyError(f"The method {settings.method.name} needs a public set, which containers lack.", hint=hint)
    if run_directory := find_active_run(project.directory):
        raise CoveyError(
            f"Containers are still serving run {parse_run_number(run_directory)}.",
            hint=f"Stop them with `docker compose down` in {run_directory.parents[1] / 'compose'}.",
        )
    if settings.broker.url:
        logger.warning("[broker] url is ignored: a fleet of containers runs its own Mosquitto")


def _build_device_spec(number: int, device: EmulatedDevice, is_supervised: bool) -> ContainerDeviceSpec:
    conditions = device.conditions
    needs_relay = conditions.has_traffic_shaping or (has_lifecycle_events(conditions) and not is_supervised)
    return ContainerDeviceSpec(
        name=device.name,
        sample_count=len(device.data),
        conditions=conditions,
        slowdown=device.slowdown,
        relay_port=_RELAY_PORT_BASE + number if needs_relay else None,
    )


def _stage_agent_data(agent_directory: Path, device: EmulatedDevice, project: Project) -> None:
    data_directory = agent_directory / AGENT_DATA_DIRECTORY
    data_directory.mkdir(parents=True)
    if device.has_phases:
        device.write_phase_data(data_directory, 0)
    else:
        source = device.ensure_data_file(data_directory)
        if source.parent != data_directory:
            _copy_samples(source, data_directory, project.settings.data.get_layout())
    _copy_reader(project, agent_directory)


def _stage_agent_bundle(
    agent_directory: Path, spec: ContainerDeviceSpec, identity: ProjectIdentity, endpoint: BrokerEndpoint
) -> None:
    access = endpoint.create_device_access(spec.name)
    if spec.relay_port:
        # A relay only forwards bytes, so TLS remains end to end between the device and the broker.
        access = access.model_copy(update={"url": f"mqtts://{COORDINATOR_SERVICE}:{spec.relay_port}"})
    identity.enroll_device(spec.name, access, agent_directory / _BUNDLE_FILE)


def _stage_test_set(project: Project, coordinator_directory: Path) -> Settings:
    """Copy the test set, if any, into `coordinator_directory`, and return settings that refer to the copy."""
    settings = project.settings
    if not settings.data.test:
        return settings
    (coordinator_directory / "test").mkdir()
    _copy_samples(project.path(settings.data.test), coordinator_directory / "test", settings.data.get_layout())
    _copy_reader(project, coordinator_directory)
    return settings.model_copy(update={"data": settings.data.model_copy(update={"test": "test"})})


def _copy_samples(source: Path, output_directory: Path, layout: Layout) -> None:
    """Copy the data files of `source`. A mount would fail if it is a symlink or unreadable in the container."""
    for name, file_stat in list_files(source).items():
        path = Path(name)
        destination = output_directory / (path.relative_to(source) if source.is_dir() else path.name)
        if detect_data_format(path) is None and layout.data_format != "reader":
            if source.is_dir():
                continue
            # Within a directory, only the suffix identifies a file's format.
            suffix = ".csv" if layout.data_format == "table" else ".npz"
            destination = destination.with_name(destination.name + suffix)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination)
        # The modification time determines whether a table's unterminated last line counts as complete.
        os.utime(destination, ns=(file_stat.mtime_ns, file_stat.mtime_ns))


def _copy_reader(project: Project, output_directory: Path) -> None:
    if name := project.settings.data.reader:
        shutil.copyfile(project.path(name), output_directory / name)


def _stage_broker(broker_directory: Path, endpoint: BrokerEndpoint, identity: ProjectIdentity) -> ContainerService:
    broker_directory.mkdir()
    mosquitto.write_files(endpoint, broker_directory, identity.registry, [COORDINATOR_SERVICE])
    with (broker_directory / mosquitto.CONFIG_FILE).open("a") as config:
        config.write("# Under a rootless engine, only root can read these files.\nuser root\n")
    return ContainerService(
        name=BROKER_SERVICE,
        image_target="coordinator",
        working_directory="/broker",
        command=["mosquitto", "-c", mosquitto.CONFIG_FILE],
        # The check looks up the listening socket, because connecting to it would log a failed handshake each time.
        health_check_command=["grep", "-q", f":{BROKER_PORT:04X} 00000000:0000 0A", "/proc/net/tcp"],
        secret_paths=sorted(path.name for path in broker_directory.iterdir()),
    )


def _build_coordinator_service(coordinator_directory: Path) -> ContainerService:
    return ContainerService(
        name=COORDINATOR_SERVICE,
        image_target="coordinator",
        working_directory="/project",
        command=["python", "-m", "covey.containers.serve"],
        health_check_command=["python", "-I", "-m", "covey.containers.health"],
        # The pattern also matches the identity's backup copy, which is equally secret.
        secret_paths=sorted(f".covey/{path.name}" for path in coordinator_directory.glob(".covey/identity.*")),
    )


def _build_agent_service(number: int, device: EmulatedDevice, step_duration_s: float) -> ContainerService:
    # Host names allow fewer characters than device names, so `number` keeps the sanitised names unique.
    sanitised_name = re.sub(r"[^a-z0-9]+", "-", device.name.lower())[:24]
    return ContainerService(
        name=f"agent-{number}-{sanitised_name}".rstrip("-"),
        image_target="agent",
        working_directory="/device",
        command=[
            *(device.build_agent_command("python") if device.fault_spec else ["covey-agent"]),
            *device.build_agent_arguments(Path(_BUNDLE_FILE), Path(AGENT_DATA_DIRECTORY), Path(), step_duration_s),
            "--state=state",
        ],
        health_check_command=["python", "-I", "-m", "edge_agent.health"],
        secret_paths=[_BUNDLE_FILE],
        device=device,
    )
