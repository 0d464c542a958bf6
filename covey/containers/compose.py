"""Writes a staged fleet as a Compose project."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from covey.containers.engine import ContainerEngine
from covey.containers.images import IMAGE_UID, Images
from covey.containers.staging import BROKER_SERVICE, COORDINATOR_SERVICE, ContainerService, StagedFleet
from fleet_protocol.filesystem import write_atomically

logger = logging.getLogger("covey")

COMPOSE_FILE = "compose.yaml"
MAX_DEVICE_COUNT = 250
"""Each device needs an IP address, and a Podman network has 253."""


def get_container_name(staged_fleet: StagedFleet, service_name: str) -> str:
    return f"{staged_fleet.name}-{service_name}"


def write_compose_file(staged_fleet: StagedFleet, images: Images, engine: ContainerEngine | None) -> Path:
    """Write `compose.yaml`. If `engine` is None, assume a rootful engine that supports all resource limits."""
    (staged_fleet.directory / COORDINATOR_SERVICE / staged_fleet.container_run_path).mkdir()
    user = _assign_file_owner(staged_fleet, engine)
    if engine and not engine.supports_cpu_limit:
        logger.warning("[fleet] cpus is not applied: the engine has no cgroup controller for it")
    if engine and not engine.supports_memory_limit:
        logger.warning("[fleet] memory_mb is not applied: the engine has no cgroup controller for it")
    services = {
        service.name: _build_service(staged_fleet, service, images, user) | _build_resource_limits(service, engine)
        for service in staged_fleet.services
    }
    for target, context in images.get_build_contexts().items():
        definitions = [services[service.name] for service in staged_fleet.services if service.image_target == target]
        # Only one service builds the image, because several would race to tag it.
        definitions[0]["build"] = {
            "context": _escape_interpolation(context),
            "target": target,
            "args": {name: _escape_interpolation(value) for name, value in images.build_args.items()},
        }
        for definition in definitions:
            definition["pull_policy"] = "never"
    document = {"name": staged_fleet.name, "services": services, "networks": {"default": {"internal": True}}}
    # JSON is valid YAML, and has no unquoted strings that could be parsed as numbers or booleans.
    path = staged_fleet.directory / COMPOSE_FILE
    write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False).encode() + b"\n", is_secret=True)
    return path


def _build_service(staged_fleet: StagedFleet, service: ContainerService, images: Images, user: str) -> dict[str, Any]:
    # The `z` option relabels a volume, so that the container can access it under SELinux.
    volumes = [f"./{service.name}:{service.working_directory}:{'ro,z' if service.name == BROKER_SERVICE else 'z'}"]
    if service.name == COORDINATOR_SERVICE:
        run_source = os.path.relpath(staged_fleet.run_directory, staged_fleet.directory)
        volumes.append(f"{run_source}:{service.working_directory}/{staged_fleet.container_run_path}:z")
    return {
        "image": _escape_interpolation(images.get_image_name(service.image_target)),
        "container_name": get_container_name(staged_fleet, service.name),
        "entrypoint": service.command[:1],
        "command": service.command[1:],
        "working_dir": service.working_directory,
        "user": user,
        "volumes": volumes,
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        # The fleet's timeline decides when a device restarts, and a finished run must not restart.
        "restart": "no",
        "healthcheck": {
            "test": ["CMD", *service.health_check_command],
            "interval": "15s",
            "timeout": "10s",
            "start_period": "60s",
        },
    }


def _build_resource_limits(service: ContainerService, engine: ContainerEngine | None) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    if service.device and (not engine or engine.supports_cpu_limit):
        limits["cpus"] = service.device.conditions.cpus
    if service.device and (not engine or engine.supports_memory_limit):
        # Setting `memswap_limit` equal to `mem_limit` disables swap.
        limits["mem_limit"] = limits["memswap_limit"] = f"{service.device.conditions.memory_mb}m"
    return limits


def _assign_file_owner(staged_fleet: StagedFleet, engine: ContainerEngine | None) -> str:
    """Return the containers' `UID:GID`, and make that user own the files, because only the owner can read secrets."""
    if engine and engine.is_rootless:
        # A rootless engine maps root to the invoking user, who gains no privileges.
        return "0:0"
    if os.geteuid():
        return f"{os.geteuid()}:{os.getegid()}"
    service_directories = [staged_fleet.directory / service.name for service in staged_fleet.services]
    for directory in (staged_fleet.run_directory, *service_directories):
        for path in (directory, *directory.rglob("*")):
            os.chown(path, IMAGE_UID, IMAGE_UID)
    return f"{IMAGE_UID}:{IMAGE_UID}"


def _escape_interpolation(text: str) -> str:
    """Escape dollar signs, which Compose would parse as variable references."""
    return text.replace("$", "$$")
