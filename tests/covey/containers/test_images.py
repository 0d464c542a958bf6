"""Tests the built images, and fleets that run from their contents with one network namespace for each service."""

import base64
import json
import os
import secrets
import shlex
import shutil
from pathlib import Path

import psutil
import pytest

import covey
from covey.emulation import Images, write_fleet
from fleet_protocol.filesystem import acquire_directory_lock
from tests.covey.containers.container_tools import (
    BASE_ARCHIVE,
    BASE_IMAGE,
    BUILD_ARGS,
    BUILD_COMMAND,
    CACHE_DIRECTORY,
    PODMAN_COMMAND,
    PYTHON_VERSION,
    REPOSITORY_ROOT,
    STORAGE_OPTIONS,
    TOOLS_DIRECTORY,
    needs_container_tools,
    needs_podman,
    run_tool,
)
from tests.covey.containers.fake_engine import FakeContainerEngine
from tests.support.processes import wait_until

pytestmark = [pytest.mark.full, needs_podman, needs_container_tools, pytest.mark.timeout(2400)]

IMAGES = Images(build_args=BUILD_ARGS)
BUILDAH_RUN_COMMAND = ["buildah", *STORAGE_OPTIONS, "run", "--isolation=chroot", "--network=host"]
CANARY_SECRET = "a secret that was left in the clone"

# This script runs in an agent's container, and prints the broker's response to a CONNECT without a client certificate.
CONNECT_WITHOUT_CERTIFICATE_SCRIPT = """
import json, socket, ssl
authority = json.load(open("device.bundle"))["broker"]["certificates"]["authority"]
context = ssl.create_default_context(cadata=authority)
try:
    stream = context.wrap_socket(socket.create_connection(("broker", 8883), 10), server_hostname="broker")
    stream.sendall(bytes.fromhex("100c00044d5154540402003c0000"))
    print("answered" if stream.recv(4) else "refused")
except (ssl.SSLError, ConnectionError) as error:
    print("unverified" if isinstance(error, ssl.SSLCertVerificationError) else "refused")
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Build the images from a copy of the clone that contains secrets. A lock serialises access to the image store."""
    clone = tmp_path_factory.mktemp("clone")
    for name in run_tool(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY_ROOT
    ).splitlines():
        if (REPOSITORY_ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(REPOSITORY_ROOT / name, clone / name)
    for name in ("pi.bundle", "project/.covey/identity.json", "models/digits/.covey/identity.json", "covey/pi.bundle"):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text(CANARY_SECRET)
    arguments = [f"--build-arg={name}={value}" for name, value in BUILD_ARGS.items()]
    with acquire_directory_lock(CACHE_DIRECTORY, "Timed out waiting for the image store's lock.", timeout_s=1800):
        if not run_tool(*PODMAN_COMMAND, "images", "--quiet", "--filter", f"reference={BASE_IMAGE}"):
            run_tool(*PODMAN_COMMAND, "import", BASE_ARCHIVE, BASE_IMAGE)
        names = {target: f"localhost/covey-test-{target}" for target in ("agent", "coordinator", "package")}
        for target, name in names.items():
            run_tool(*BUILD_COMMAND, *arguments, "--target", target, "--tag", name, clone)
    return names


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Return a fake engine that parses the project with the real Compose, and runs the images' contents."""
    config = {"storage": STORAGE_OPTIONS, "build": BUILD_COMMAND, "compose": str(TOOLS_DIRECTORY / "docker-compose")}
    fake_engine = FakeContainerEngine(
        tmp_path / "engine", os.environ["PATH"], prefix=f"covey-{secrets.token_hex(4)}", **config
    )
    monkeypatch.setenv("PATH", fake_engine.search_path)
    yield fake_engine
    fake_engine.run("test-down")


def run_in_image(image, *command):
    container = run_tool("buildah", *STORAGE_OPTIONS, "from", "--pull-never", image).strip()
    try:
        return run_tool(*BUILDAH_RUN_COMMAND, container, "--", *command)
    finally:
        run_tool("buildah", *STORAGE_OPTIONS, "rm", container)


def list_packages(image):
    return run_in_image(image, "sh", "-c", "ls /opt/covey/lib/python3*/site-packages").split()


@pytest.mark.parametrize(("target", "max_mb"), [("agent", 250), ("coordinator", 1400)])
def test_image_size_is_bounded(images, target, max_mb):
    image, base = json.loads(run_tool(*PODMAN_COMMAND, "image", "inspect", images[target], BASE_IMAGE))
    print(f"{target}: {image['Size'] / 1e6:.0f} MB, of which the base is {base['Size'] / 1e6:.0f} MB")
    packages = list_packages(images[target])
    has_standard_torch = any(name.startswith("torch-") and "+cpu" not in name for name in packages)
    if has_standard_torch and "TORCH_INDEX_URL" not in BUILD_ARGS:
        pytest.skip("the build reached no index of torch's CPU builds, so the image includes CUDA")
    assert image["Size"] - base["Size"] < max_mb * 1e6
    assert not [name for name in packages if name.startswith(("nvidia", "triton", "cuda"))]


@pytest.mark.parametrize("target", ["agent", "coordinator"])
def test_image_runs_as_non_root_with_a_health_check(images, target):
    (image,) = json.loads(run_tool(*PODMAN_COMMAND, "image", "inspect", images[target]))
    assert run_in_image(images[target], "python", "--version").startswith(f"Python {PYTHON_VERSION}.")
    assert run_in_image(images[target], "id", "-u").strip() == "10001"
    assert "Usage:" in run_in_image(images[target], *image["Config"]["Entrypoint"], "--help")
    check = shlex.join(image["Healthcheck"]["Test"][1:])
    output = run_in_image(images[target], "sh", "-c", f"! {check} 2>&1").strip()
    assert ("not connected" if target == "agent" else "No run is being served.") in output
    packages = list_packages(images[target])
    assert ("torch" in packages) == (target == "coordinator")
    assert "pip" not in packages


def test_secrets_in_clone_are_excluded_from_build_context(images):
    search = f"test -e /source/pyproject.toml && ! grep -rl {shlex.quote(CANARY_SECRET)} /source /opt/covey"
    assert run_in_image(images["package"], "sh", "-c", search) == ""


def test_coordinator_image_runs_demo_as_arbitrary_user(images):
    namespace = f"covey-{secrets.token_hex(4)}"
    container = run_tool("buildah", *STORAGE_OPTIONS, "from", "--pull-never", images["coordinator"]).strip()
    run_tool("ip", "netns", "add", namespace)
    try:
        run_tool("ip", "-n", namespace, "link", "set", "lo", "up")
        command = [*BUILDAH_RUN_COMMAND, "--user=1234:1234", container]
        demo = ["covey", "demo", "--json", "--set=fleet.devices=2", "--set=stop.versions=3"]
        assert json.loads(run_tool("ip", "netns", "exec", namespace, *command, "--", *demo))["versions"] == 3
    finally:
        run_tool("ip", "netns", "delete", namespace)
        run_tool("buildah", *STORAGE_OPTIONS, "rm", container)


def test_agents_train_over_mutual_tls_across_namespaces(images, digits, engine):
    groups = [
        {"name": "steady"},
        {"name": "far", "rate_mbit": 5, "latency_ms": 20, "offline": [[1, 2]]},
        {"name": "crasher", "crashes_at": [1], "restart_seconds": 1},
    ]
    observations = {}

    def observe_fleet(summary):
        if observations or summary.seconds < 10:
            return
        names = engine.list_containers()
        observations["healthy"] = [engine.is_healthy(name) for name in names]
        observations["no certificate"] = engine.run(
            "exec", engine.find_container("steady-1"), "python", "-c", CONNECT_WITHOUT_CERTIFICATE_SCRIPT
        )
        processes = [
            psutil.Process(int(pid)) for name in names for pid in run_tool("ip", "netns", "pids", name).split()
        ]
        services = [process for process in processes if process.uids().real == 10001]
        observations["namespaces"] = {Path(f"/proc/{process.pid}/ns/net").readlink() for process in services}
        observations["exposed text"] = "".join(f"{process.cmdline()}{process.environ()}" for process in processes)
        observations["exposed text"] += "".join(engine.run("logs", "--tail", "1000", name).stdout for name in names)
        files = [
            *digits.glob(".covey/compose/*/device.bundle"),
            digits / ".covey/compose/coordinator/.covey/identity.json",
        ]
        observations["keys"] = [json.loads(file.read_text())["private_key"] for file in files]

    settings = {"fleet.group": groups, "fleet.step_seconds": 0.005, "stop.accuracy": None, "stop.versions": None}
    with acquire_directory_lock(CACHE_DIRECTORY, "Timed out waiting for the image store's lock.", timeout_s=1800):
        summary = covey.emulate(
            digits, engine="compose", images=IMAGES, overrides=settings | {"stop.seconds": 30}, watch=observe_fleet
        )
    print(summary.model_dump_json())
    assert summary.stopped_by == "seconds"
    assert summary.accuracy > 0.9
    assert summary.refused == 0
    assert {device.name for device in summary.devices if device.updates >= 5} == {"steady-1", "far-2", "crasher-3"}
    assert len(engine.get_calls("kill")) == 1
    assert observations["healthy"] == [True] * 5
    assert len(observations["namespaces"] - {Path("/proc/self/ns/net").readlink()}) == 5
    assert observations["no certificate"].stdout.strip() == "refused"
    assert not [secret for secret in [*observations["keys"], "PRIVATE KEY"] if secret in observations["exposed text"]]
    assert engine.list_containers() == []
    assert engine.get_calls("kill")[0][0] not in run_tool("ip", "netns", "list")


def generate_pod_containers(manifests, volumes):
    """Yield each pod's init and main container, after creating its volumes and Secret files as a kubelet would."""
    items = [item for file in sorted(manifests.iterdir()) for item in json.loads(file.read_text())["items"]]
    secret_data = {item["metadata"]["name"]: item["data"] for item in items if item["kind"] == "Secret"}
    for item in (item for item in items if item["kind"] == "Deployment"):
        name = item["metadata"]["name"]
        pod = item["spec"]["template"]["spec"]
        security_context = pod["securityContext"]
        for volume in pod["volumes"]:
            directory = volumes / name / volume["name"]
            directory.mkdir(parents=True)
            os.chown(directory, 0, security_context["fsGroup"])
            directory.chmod(0o2775)
        for key, value in secret_data[name].items():
            file = volumes / name / "secrets" / key
            file.write_bytes(base64.b64decode(value))
            os.chown(file, 0, security_context["fsGroup"])
            file.chmod(0o440)
        for container in (*pod["initContainers"], *pod["containers"]):
            mounts = [
                {
                    "source": str(volumes / name / mount["name"] / mount.get("subPath", "")),
                    "target": mount["mountPath"],
                    "read_only": mount.get("readOnly"),
                }
                for mount in container["volumeMounts"]
            ]
            yield (
                f"{item['metadata']['namespace']}-{name}-{container['name']}",
                {
                    "host": name if container in pod["containers"] else "init",
                    "image": container["image"],
                    "entrypoint": container["command"][:1],
                    "command": container["command"][1:],
                    "working_dir": container.get("workingDir", "/"),
                    "user": f"{security_context['runAsUser']}:{security_context['runAsGroup']}",
                    "volumes": mounts,
                },
            )


def test_pod_commands_train_and_keep_results_available(images, digits, engine, tmp_path):
    groups = [{"name": "steady"}, {"name": "late", "joins_at": 1}]
    settings = {"fleet.group": groups, "fleet.step_seconds": 0.005, "stop.accuracy": None, "stop.seconds": 12}
    named_images = Images(images["agent"], images["coordinator"])
    generated = write_fleet(digits, engine="kubernetes", images=named_images, overrides=settings)
    builder = tmp_path / "builder"
    builder.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(BUILD_COMMAND)} "$@"\n')
    builder.chmod(0o700)
    run_tool(generated.folder / "build-images.sh", env=os.environ | {"ENGINE": str(builder)})
    containers = dict(generate_pod_containers(generated.folder / "manifests", tmp_path / "volumes"))
    init_containers = [name for name in containers if name.endswith("-files")]
    (tmp_path / "pods.json").write_text(json.dumps(containers))
    try:
        engine.run("test-create", tmp_path / "pods.json")
        for name in init_containers:
            engine.run("exec", name, *containers[name]["entrypoint"], *containers[name]["command"])
        engine.run("start", *(name for name in containers if name not in init_containers))
        coordinator = engine.find_container("coordinator-main")
        wait_until(lambda: "Ran out of time" in engine.run("logs", "--tail", "1000", coordinator).stdout, 120)
        summary = json.loads(engine.run("exec", coordinator, "covey", "status", ".", "--json").stdout)
        assert {device["name"] for device in summary["devices"] if device["updates"]} == {"steady-1", "late-2"}
        engine.run("exec", coordinator, "covey", "export", ".", "-o", "model.onnx")
        assert json.loads(engine.run("container", "inspect", coordinator).stdout)[0]["State"]["Running"]
    finally:
        engine.run("test-down")
        run_tool(*PODMAN_COMMAND, "rmi", containers[init_containers[0]]["image"])
