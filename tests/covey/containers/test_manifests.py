"""Tests the files that `covey emulate` generates for Compose and for Kubernetes."""

import base64
import json
import os
import shutil
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from coordinator.methods.registry import PRESETS
from coordinator.project import Project, parse_override
from covey.containers import images
from covey.containers.engine import find_engine
from covey.containers.exchange_files import ContainerRunPlan
from covey.emulation import Images, write_fleet
from covey.fleet.cast import build_fleet
from covey.fleet.timeline import generate_timeline
from edge_agent.cli import run as run_agent
from fleet_protocol.bundle import DeviceBundle
from model_runtime.readers import read_samples
from tests.covey.containers.fake_engine import SHELL_SPECIAL_TEXT, FakeContainerEngine, build_path_without_engines
from tests.support.processes import build_set_arguments, run_command, run_failing_command

GROUPS = """[
    {profile = "pi-zero-2w", offline = [[1, 2]]},
    {cpus = 1.5, memory_mb = 300, max_weights = 700},
    {crashes_at = [3], misbehaves = ["scaled", "many-samples"], exaggeration = 7},
]"""
FLEET_ARGUMENTS = build_set_arguments(fleet__group=GROUPS, fleet__step_seconds=0.01)
AGENTS = ["agent-1-pi-1", "agent-2-broker", "agent-3-pi-1"]
IDENTITY_PATH = "coordinator/.covey/identity.json"
CLONE_DIRECTORY = Path(covey.__file__).parents[1]


@pytest.fixture(scope="module")
def generated(digits_template, tmp_path_factory):
    """Generate both formats without an engine, for devices whose names are unusable as host names."""
    root = tmp_path_factory.mktemp("generated")
    project = shutil.copytree(digits_template, root / SHELL_SPECIAL_TEXT)
    data_directory = root / f"data {SHELL_SPECIAL_TEXT}"
    (data_directory / "pi.1").mkdir(parents=True)
    samples = read_samples(project / "train.npz")
    for number, name in enumerate(["Pi_1.npz", "broker.npz", "pi.1/a.npz", "pi.1/b.npz"], 1):
        np.savez(data_directory / name, x=samples.x[: 10 * number], y=samples.y[: 10 * number])
    covey.enroll(project, "real", root / "real.bundle")
    arguments = ["emulate", project, "--data-dir", data_directory, *FLEET_ARGUMENTS]
    arguments += ["--build-arg", f"BASE_IMAGE={SHELL_SPECIAL_TEXT}"]
    environment = os.environ | {"PATH": build_path_without_engines(root / "bin")}
    compose = run_command(*arguments, "--engine=compose", env=environment)
    kubernetes = run_command(*arguments, "--engine=kubernetes", "--registry=r.example/t", "--json", env=environment)
    assert kubernetes.returncode == 0, kubernetes.stderr
    return SimpleNamespace(
        project=project, data_directory=data_directory, compose_result=compose, kubernetes_result=kubernetes
    )


@pytest.fixture
def compose_directory(generated):
    return generated.project / ".covey" / "compose"


@pytest.fixture
def kubernetes_directory(generated):
    return generated.project / ".covey" / "kubernetes"


def read_services(directory):
    return json.loads((directory / "compose.yaml").read_text())["services"]


def read_manifests(directory, kind):
    items = [item for path in (directory / "manifests").iterdir() for item in json.loads(path.read_text())["items"]]
    return {item["metadata"]["name"]: item for item in items if item["kind"] == kind}


def read_pod_specs(directory):
    return {name: item["spec"]["template"]["spec"] for name, item in read_manifests(directory, "Deployment").items()}


def find_private_key_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes())


def test_missing_engine_error_names_generated_project(generated, compose_directory):
    message = generated.compose_result.stderr.partition("Error: ")[2].strip()
    assert generated.compose_result.returncode == 1
    assert "\n" not in message
    assert "no docker" in message
    assert "no podman" in message
    assert str(compose_directory) in message


def test_unsupported_lifecycle_events_cause_warning(generated):
    for output in (generated.compose_result.stdout, generated.kubernetes_result.stderr):
        assert "emulated only as disconnections" in output


def test_json_output_names_generated_directory(generated, kubernetes_directory):
    assert json.loads(generated.kubernetes_result.stdout)["folder"] == str(kubernetes_directory)


def test_each_agent_mounts_only_its_own_data(compose_directory):
    services = read_services(compose_directory)
    assert list(services) == ["broker", "coordinator", *AGENTS]
    assert [services[name]["volumes"] for name in AGENTS] == [[f"./{name}:/device:z"] for name in AGENTS]
    assert [len(read_samples(compose_directory / name / "data")) for name in AGENTS] == [10, 20, 30 + 40]


def test_resource_limits_follow_fleet_settings(compose_directory, kubernetes_directory):
    services = read_services(compose_directory)
    limits = [(services[name]["cpus"], services[name]["mem_limit"]) for name in AGENTS]
    assert limits == [(0.25, "512m"), (1.5, "300m"), (1, "512m")]
    (container,) = read_pod_specs(kubernetes_directory)[AGENTS[0]]["containers"]
    assert container["resources"]["limits"] == {"cpu": "250m", "memory": "512Mi"}


def test_each_agent_has_distinct_credentials(compose_directory):
    bundles = [DeviceBundle.read(compose_directory / name / "device.bundle") for name in AGENTS]
    assert [bundle.device for bundle in bundles] == ["Pi_1", "broker", "pi.1"]
    assert len({bundle.broker.tls_credentials.private_key for bundle in bundles}) == 3


def test_only_shaped_or_disconnected_links_use_relay(compose_directory):
    urls = [DeviceBundle.read(compose_directory / name / "device.bundle").broker.url for name in AGENTS]
    assert urls == ["mqtts://coordinator:20001", "mqtts://broker:8883", "mqtts://coordinator:20003"]


def test_agent_commands_include_speed_and_fault_spec(compose_directory, kubernetes_directory, monkeypatch):
    monkeypatch.chdir(compose_directory / AGENTS[0])
    actual = []
    for name in AGENTS:
        service = read_services(compose_directory)[name]
        command = service["entrypoint"] + service["command"]
        assert read_pod_specs(kubernetes_directory)[name]["containers"][0]["command"] == command
        run_index = command.index("run")
        options = run_agent.make_context("run", command[run_index + 1 :]).params
        actual.append((options["step_seconds"], options["max_weights"], command[:run_index]))
    faulty_agent = ["python", "-m", "covey.faulty_agent", "scaled,many-samples:7"]
    assert actual == [(0.1, None, ["covey-agent"]), (0.01, 700, ["covey-agent"]), (0.01, None, faulty_agent)]


def test_compose_services_use_restrictive_defaults(compose_directory):
    for service in read_services(compose_directory).values():
        assert not service["user"].startswith("0:")
        assert service["restart"] == "no"
        assert "ports" not in service
        assert service["image"].startswith("localhost/")
        assert service["pull_policy"] == "never"


def test_plan_reproduces_timeline_and_settings(generated, compose_directory):
    def list_events(fleet):
        timeline = generate_timeline(fleet.devices, fleet.settings.seed)
        return [(event.time_s, event.device.name, event.kind) for event in timeline]

    overrides = dict(map(parse_override, FLEET_ARGUMENTS[1::2]))
    host_fleet = build_fleet(Project.load(generated.project, overrides), generated.data_directory)
    plan = ContainerRunPlan.model_validate_json((compose_directory / "coordinator" / "plan.json").read_bytes())
    container_fleet = plan.build_fleet()
    assert list_events(container_fleet) == list_events(host_fleet)
    assert len(list_events(container_fleet)) == 4
    rewritten = {"broker", "data"}
    assert container_fleet.settings.model_dump(exclude=rewritten) == host_fleet.settings.model_dump(exclude=rewritten)


def test_secret_files_are_owner_only_and_ignored_by_git(generated, compose_directory, kubernetes_directory):
    names = ["broker/broker.key", IDENTITY_PATH, f"{IDENTITY_PATH}.copy", *(f"{name}/device.bundle" for name in AGENTS)]
    key_paths = find_private_key_files(compose_directory)
    assert key_paths == sorted(compose_directory / name for name in names)
    for path in [*key_paths, kubernetes_directory / "manifests" / "2-secrets.json"]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert (generated.project / ".covey" / ".gitignore").read_text() == "*\n"


def test_staged_identity_differs_from_project_identity(generated, compose_directory):
    project_identity = json.loads((generated.project / ".covey" / "identity.json").read_text())
    staged_identity = json.loads((compose_directory / IDENTITY_PATH).read_text())
    assert all(staged_identity[key] != project_identity[key] for key in ("project", "private_key", "authority"))


def test_private_key_is_absent_from_compose_file_and_output(generated, compose_directory):
    private_key = json.loads((compose_directory / IDENTITY_PATH).read_text())["private_key"]
    assert private_key not in (compose_directory / "compose.yaml").read_text()
    assert private_key not in generated.compose_result.stdout + generated.compose_result.stderr


def test_kubernetes_keys_are_only_in_per_pod_secrets(kubernetes_directory):
    assert find_private_key_files(kubernetes_directory) == []
    secrets = read_manifests(kubernetes_directory, "Secret")
    assert json.loads(base64.b64decode(secrets["agent-2-broker"]["data"]["device.bundle"]))["device"] == "broker"
    for name, pod in read_pod_specs(kubernetes_directory).items():
        assert [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume] == [name]


def test_compose_file_escapes_build_arguments(compose_directory):
    build_config = read_services(compose_directory)[AGENTS[0]]["build"]
    assert build_config["args"] == {"BASE_IMAGE": SHELL_SPECIAL_TEXT.replace("$", "$$")}


def test_build_script_quotes_arguments_and_pushes_images(kubernetes_directory, tmp_path):
    echo_path = tmp_path / "echo"
    echo_path.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo_path.chmod(0o700)
    environment = os.environ | {"ENGINE": str(echo_path)}
    output = subprocess.check_output(kubernetes_directory / "build-images.sh", env=environment, text=True)
    assert output.splitlines().count(f"BASE_IMAGE={SHELL_SPECIAL_TEXT}") == 2
    assert output.count("push\nr.example/t/covey-") == 3


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"SecurityOptions": ["name=seccomp"], "MemoryLimit": True, "CpuCfsQuota": True}, (False, True, True)),
        ({"SecurityOptions": ["name=rootless"], "MemoryLimit": False, "CpuCfsQuota": False}, (True, False, False)),
        ({"host": {"security": {"rootless": True}, "cgroupControllers": ["memory", "pids"]}}, (True, False, True)),
    ],
)
def test_engine_capabilities_are_detected(engine, info, expected):
    engine.configure(info=info)
    detected = find_engine()
    assert (detected.is_rootless, detected.supports_cpu_limit, detected.supports_memory_limit) == expected


def test_client_without_daemon_is_rejected(tmp_path, monkeypatch):
    engine = FakeContainerEngine(tmp_path, info={"ServerErrors": ["Cannot connect to the daemon"]})
    monkeypatch.setenv("PATH", engine.search_path)
    with pytest.raises(covey.CoveyError, match=r"Cannot connect to the daemon\. There is no podman"):
        find_engine()


@pytest.fixture
def record_origin(tmp_path, monkeypatch):
    """Simulate an installation outside the clone, and return a function that writes its `direct_url.json`."""
    monkeypatch.setattr(images, "_PACKAGE_ROOT", tmp_path)
    monkeypatch.setattr(images.metadata, "distribution", lambda _: images.metadata.PathDistribution(tmp_path))
    return lambda origin: (tmp_path / "direct_url.json").write_text(json.dumps(origin))


def test_only_unnamed_images_are_built_from_clone():
    assert Images(agent="mine").get_build_contexts() == {"coordinator": str(CLONE_DIRECTORY)}


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": CLONE_DIRECTORY.as_uri()}, str(CLONE_DIRECTORY)),
        (
            {"url": "https://git.example/covey", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "https://git.example/covey.git#abc",
        ),
    ],
    ids=["directory", "git"],
)
def test_build_context_is_recorded_origin(origin, expected, record_origin):
    record_origin(origin)
    assert Images().get_build_contexts()["agent"] == expected


def test_wheel_installation_requires_named_images(record_origin, tmp_path):
    record_origin({"url": (tmp_path / "covey.whl").as_uri()})
    with pytest.raises(covey.CoveyError, match="--agent-image and --coordinator-image"):
        Images().get_build_contexts()
    assert Images(agent="a", coordinator="c").get_build_contexts() == {}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--write-only"], "--engine compose"), (["--engine", "compose", "--build-arg", "BASE_IMAGE"], "NAME=VALUE")],
)
def test_invalid_flags_are_rejected_before_run_is_created(arguments, expected, digits, engine):
    assert expected in run_failing_command("emulate", digits, *arguments)
    assert not list(digits.glob(".covey/runs/*"))


def test_oversized_fleet_is_rejected_before_run_is_created(digits, engine):
    with pytest.raises(covey.CoveyError, match="251 devices; compose supports at most 250"):
        write_fleet(digits, overrides={"fleet.devices": 251, "split.kind": "iid", "split.alpha": None})
    assert not list(digits.glob(".covey/runs/*"))


def test_custom_preset_is_rejected_before_run_is_created(digits, engine, monkeypatch):
    monkeypatch.setitem(PRESETS, "mine", type("Mine", (PRESETS["default"],), {"__module__": "my_script"}))
    with pytest.raises(covey.CoveyError, match="mine is registered only in this Python process"):
        write_fleet(digits, overrides={"method.name": "mine"})
    assert not list(digits.glob(".covey/runs/*"))
