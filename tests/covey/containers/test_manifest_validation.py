"""Validates the generated files with the real Compose, and with a Kubernetes API server that has no nodes."""

import json
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import tomlkit

from coordinator.broker import CertificateAuthority, find_free_port
from covey.emulation import Images, write_fleet
from tests.covey.containers.container_tools import (
    PYTHON_VERSION,
    REPOSITORY_ROOT,
    TOOLS_DIRECTORY,
    needs_container_tools,
    run_tool,
)
from tests.covey.containers.fake_engine import SHELL_SPECIAL_TEXT
from tests.support.processes import wait_until

pytestmark = pytest.mark.full

FLEET_OVERRIDES = {
    "fleet.group": [{"profile": "pi-zero-2w", "count": 2}, {"name": "Odd_one.", "cpus": 1.5, "memory_mb": 300}]
}


@needs_container_tools
def test_compose_parses_generated_project(digits, engine):
    project = shutil.move(digits, digits.with_name(SHELL_SPECIAL_TEXT))
    generated = write_fleet(
        project, images=Images(build_args={"BASE_IMAGE": SHELL_SPECIAL_TEXT}), overrides=FLEET_OVERRIDES
    )
    result = subprocess.run(
        [TOOLS_DIRECTORY / "docker-compose", "config", "--format", "json"],
        cwd=generated.folder,
        capture_output=True,
        text=True,
    )
    # Compose would print a warning for any unset variable that it interpolated.
    assert (result.returncode, result.stderr) == (0, "")
    services = json.loads(result.stdout.replace("$$", "$"))["services"]
    assert services["broker"]["build"]["args"] == {"BASE_IMAGE": SHELL_SPECIAL_TEXT}
    agent = services["agent-3-odd-one-3"]
    assert (agent["cpus"], int(agent["mem_limit"])) == (1.5, 300 * 2**20)
    assert [volume["source"] for volume in agent["volumes"]] == [str(generated.folder / "agent-3-odd-one-3")]
    assert services["coordinator"]["volumes"][1]["source"] == str(project / ".covey/runs/0001-emulated")


@pytest.fixture
def kubectl(tmp_path, children):
    """Start a private API server on loopback, and return a function that runs kubectl against it."""
    authority = CertificateAuthority.generate()
    server = authority.issue_credentials("server", ["127.0.0.1"])
    client = authority.issue_credentials("tester")
    pems = {"ca": server.ca_certificate, "cert": server.certificate, "key": server.private_key}
    for name, text in (pems | {"client-cert": client.certificate, "client-key": client.private_key}).items():
        (tmp_path / name).write_text(text)
    etcd_url, peer_url, api_url = (f"{scheme}://127.0.0.1:{find_free_port()}" for scheme in ("http", "http", "https"))
    etcd_flags = [
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
    ]
    children.start_process([str(TOOLS_DIRECTORY / "etcd"), *etcd_flags], tmp_path / "etcd.log")
    options = {
        "etcd-servers": etcd_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": urlsplit(api_url).port,
        "tls-cert-file": "cert",
        "tls-private-key-file": "key",
        "client-ca-file": "ca",
        "service-account-issuer": api_url,
        "service-account-key-file": "cert",
        "service-account-signing-key-file": "key",
        "service-cluster-ip-range": "192.0.2.0/24",
        # The controller that creates service accounts is not running.
        "disable-admission-plugins": "ServiceAccount",
    }
    server_flags = [f"--{name}={value}" for name, value in options.items()]
    children.start_process([str(TOOLS_DIRECTORY / "kube-apiserver"), *server_flags], tmp_path / "api.log")
    credentials = {"certificate-authority": "ca", "client-certificate": "client-cert", "client-key": "client-key"}
    command = [
        TOOLS_DIRECTORY / "kubectl",
        "--kubeconfig=/dev/null",
        f"--server={api_url}",
        f"--cache-dir={tmp_path / 'cache'}",
    ]
    command += [f"--{option}={tmp_path / name}" for option, name in credentials.items()]
    wait_until(lambda: subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode == 0)
    return lambda *args, **kwargs: run_tool(*command, *args, **kwargs)


@needs_container_tools
def test_api_server_accepts_manifests_under_restricted_policy(digits, kubectl):
    generated = write_fleet(digits, engine="kubernetes", overrides=FLEET_OVERRIDES)
    kubectl("create", "--validate=strict", "--warnings-as-errors", "--filename", "manifests", cwd=generated.folder)
    deployments = json.loads(kubectl("--namespace", generated.name, "get", "deployments", "--output=json"))["items"]
    assert len(deployments) == 2 + 3
    for deployment in deployments:
        metadata = {key: deployment["metadata"][key] for key in ("name", "namespace")}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": deployment["spec"]["template"]["spec"]}
        kubectl("create", "--warnings-as-errors", "--filename=-", input=json.dumps(pod))


def test_agent_dependencies_have_arm64_wheels_for_image_python(tmp_path):
    platform_flags = [
        "--platform=manylinux_2_28_aarch64",
        "--platform=manylinux2014_aarch64",
        f"--python-version={PYTHON_VERSION}",
    ]
    dependencies = tomlkit.parse((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    run_tool(
        sys.executable,
        "-m",
        "pip",
        "download",
        "--only-binary=:all:",
        *platform_flags,
        "--dest",
        tmp_path,
        *dependencies,
    )
    assert len(list(tmp_path.glob("onnxruntime-*aarch64.whl"))) == 1
    assert not list(tmp_path.glob("*x86_64*"))
