"""Writes a staged fleet as Kubernetes manifests.

A data set does not fit in a manifest, so the services' directories are built into an additional image, from which each
pod copies its own. Secret files are first removed from those directories, and are delivered as Kubernetes Secrets.
"""

import base64
import json
import shlex
import shutil
from pathlib import Path
from typing import Any

from covey.containers.images import IMAGE_UID, Images
from covey.containers.staging import BROKER_PORT, BROKER_SERVICE, COORDINATOR_SERVICE, ContainerService, StagedFleet
from fleet_protocol.filesystem import write_atomically

MAX_DEVICE_COUNT = 5000
"""Each device may need a port and two sockets in the coordinator's pod."""
MANIFESTS_DIRECTORY = "manifests"
BUILD_SCRIPT = "build-images.sh"

KubernetesManifest = dict[str, Any]

_FILES_DIRECTORY = "files"
_MIN_VOLUME_MB = 1024
_VOLUME_SIZE_FACTOR = 10
"""The volume size as a multiple of the size of the first checkpoint and test set. A run stores several versions."""
# The marker file prevents a restarted pod from overwriting a later checkpoint with the first one.
_COPY_ONCE_SCRIPT = '[ -e "$2/.copied" ] || { cp -R "$1/." "$2" && touch "$2/.copied"; }'
_RESTRICTED_SECURITY_CONTEXT = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def write_kubernetes_manifests(staged_fleet: StagedFleet, images: Images) -> None:
    shutil.copytree(
        staged_fleet.run_directory, staged_fleet.directory / COORDINATOR_SERVICE / staged_fleet.container_run_path
    )
    files_image = images.format_image_name("covey-fleet", staged_fleet.name.removeprefix("covey-"))
    secrets = [_extract_secret(staged_fleet, service) for service in staged_fleet.services]
    workloads = [
        _build_volume_claim(staged_fleet),
        _build_headless_service(staged_fleet, BROKER_SERVICE),
        _build_headless_service(staged_fleet, COORDINATOR_SERVICE),
    ]
    workloads += [_build_deployment(staged_fleet, service, images, files_image) for service in staged_fleet.services]
    namespace = {"name": staged_fleet.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}

    # kubectl processes the files of a directory in name order.
    manifests_directory = staged_fleet.directory / MANIFESTS_DIRECTORY
    manifests_directory.mkdir()
    _write_manifests(
        manifests_directory / "1-namespace.json", [{"apiVersion": "v1", "kind": "Namespace", "metadata": namespace}]
    )
    _write_manifests(manifests_directory / "2-secrets.json", secrets)
    _write_manifests(manifests_directory / "3-fleet.json", workloads)

    files_context = staged_fleet.directory / _FILES_DIRECTORY
    (files_context / "fleet").mkdir(parents=True)
    for service in staged_fleet.services:
        (staged_fleet.directory / service.name).rename(files_context / "fleet" / service.name)
    (files_context / "Dockerfile").write_text(
        f"FROM {images.get_image_name('agent')}\nCOPY --chown={IMAGE_UID}:{IMAGE_UID} fleet /fleet\n", encoding="utf-8"
    )
    _write_build_script(staged_fleet.directory / BUILD_SCRIPT, images, files_image)


def _extract_secret(staged_fleet: StagedFleet, service: ContainerService) -> KubernetesManifest:
    """Delete the secret files of `service`, and return a Secret with their contents."""
    data = {}
    for path in (staged_fleet.directory / service.name / secret for secret in service.secret_paths):
        data[path.name] = base64.b64encode(path.read_bytes()).decode()
        path.unlink()
    return _build_manifest("v1", "Secret", staged_fleet, service.name) | {"immutable": True, "data": data}


def _build_volume_claim(staged_fleet: StagedFleet) -> KubernetesManifest:
    initial_size_mb = (
        sum(path.stat().st_size for path in (staged_fleet.directory / COORDINATOR_SERVICE).rglob("*")) // 2**20
    )
    size = {"storage": f"{_MIN_VOLUME_MB + _VOLUME_SIZE_FACTOR * initial_size_mb}Mi"}
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}}
    return _build_manifest("v1", "PersistentVolumeClaim", staged_fleet, COORDINATOR_SERVICE) | {"spec": spec}


def _build_headless_service(staged_fleet: StagedFleet, name: str) -> KubernetesManifest:
    """Return a headless Service, so that `name` resolves directly to the pod and every relay port is reachable."""
    spec: dict[str, Any] = {"clusterIP": "None", "selector": _build_labels(name), "publishNotReadyAddresses": True}
    if name == BROKER_SERVICE:
        spec["ports"] = [{"name": "mqtts", "port": BROKER_PORT}]
    return _build_manifest("v1", "Service", staged_fleet, name) | {"spec": spec}


def _build_deployment(
    staged_fleet: StagedFleet, service: ContainerService, images: Images, files_image: str
) -> KubernetesManifest:
    is_coordinator = service.name == COORDINATOR_SERVICE
    home_mount = {"name": "home", "mountPath": service.working_directory}
    secret_mounts = [
        {
            "name": "secrets",
            "mountPath": f"{service.working_directory}/{path}",
            "subPath": Path(path).name,
            "readOnly": True,
        }
        for path in service.secret_paths
    ]
    init_container = {
        "name": "files",
        "image": files_image,
        "command": ["sh", "-c", _COPY_ONCE_SCRIPT, "sh", f"/fleet/{service.name}", service.working_directory],
        "volumeMounts": [home_mount],
        "securityContext": _RESTRICTED_SECURITY_CONTEXT,
    }
    container = {
        "name": "main",
        "image": images.get_image_name(service.image_target),
        # A Deployment restarts any container that exits, and results can be copied only from a running pod.
        "command": [*service.command, "--linger"] if is_coordinator else service.command,
        "workingDir": service.working_directory,
        "volumeMounts": [home_mount, {"name": "tmp", "mountPath": "/tmp"}, *secret_mounts],
        # A liveness probe would kill a device during its scheduled offline intervals.
        "readinessProbe": {
            "exec": {"command": service.health_check_command},
            "periodSeconds": 15,
            "timeoutSeconds": 10,
        },
        "securityContext": _RESTRICTED_SECURITY_CONTEXT,
    }
    if service.device:
        conditions = service.device.conditions
        limits = {"cpu": f"{round(conditions.cpus * 1000)}m", "memory": f"{conditions.memory_mb}Mi"}
        container["resources"] = {"limits": limits}
    storage = {"persistentVolumeClaim": {"claimName": COORDINATOR_SERVICE}} if is_coordinator else {"emptyDir": {}}
    pod = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": IMAGE_UID,
            "runAsGroup": IMAGE_UID,
            "fsGroup": IMAGE_UID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [init_container],
        "containers": [container],
        "volumes": [
            {"name": "home", **storage},
            {"name": "tmp", "emptyDir": {"medium": "Memory"}},
            {"name": "secrets", "secret": {"secretName": service.name, "defaultMode": 0o400}},
        ],
    }
    spec = {
        "replicas": 1,
        # Two pods with one identity would disconnect each other from the broker.
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": _build_labels(service.name)},
        "template": {"metadata": {"labels": _build_labels(service.name)}, "spec": pod},
    }
    return _build_manifest("apps/v1", "Deployment", staged_fleet, service.name) | {"spec": spec}


def _write_build_script(path: Path, images: Images, files_image: str) -> None:
    build_args = [
        argument for name, value in images.build_args.items() for argument in ("--build-arg", f"{name}={value}")
    ]
    arguments_by_image = {
        images.get_image_name(target): ["--target", target, *build_args, context]
        for target, context in images.get_build_contexts().items()
    }
    arguments_by_image[files_image] = [_FILES_DIRECTORY]
    commands = [["build", "--tag", name, *arguments] for name, arguments in arguments_by_image.items()]
    commands += [["push", name] for name in arguments_by_image if images.registry]
    lines = ["#!/bin/sh", "# Set ENGINE=podman to use Podman.", "set -eu", 'cd "$(dirname "$0")"']
    lines += [f'"${{ENGINE:-docker}}" {shlex.join(command)}' for command in commands]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    path.chmod(0o700)


def _build_manifest(api_version: str, kind: str, staged_fleet: StagedFleet, name: str) -> KubernetesManifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": staged_fleet.name}}


def _build_labels(service_name: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "covey", "app.kubernetes.io/component": service_name}


def _write_manifests(path: Path, items: list[KubernetesManifest]) -> None:
    document = {"apiVersion": "v1", "kind": "List", "items": items}
    write_atomically(path, json.dumps(document, indent=2).encode() + b"\n", is_secret=True)
