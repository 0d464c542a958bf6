"""Locates the tools that `scripts/container-tools` downloads, and defines the Podman commands that build images."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[3]
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey" / "containers"
TOOLS_DIRECTORY = CACHE_DIRECTORY / "tools" / "bin"
PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
BASE_ARCHIVE = CACHE_DIRECTORY / f"base-{PYTHON_VERSION}.tar"
BASE_IMAGE = f"localhost/covey-test-base:{PYTHON_VERSION}"
TORCH_INDEX_DIRECTORY = CACHE_DIRECTORY / f"torch-index-{PYTHON_VERSION}"

# A separate store isolates the tests from the machine's images, and its cached layers speed up the next build.
STORAGE_OPTIONS = [
    "--root",
    str(CACHE_DIRECTORY / "storage"),
    "--runroot",
    str(CACHE_DIRECTORY / "run"),
    "--cgroup-manager",
    "cgroupfs",
]
PODMAN_COMMAND = ["podman", *STORAGE_OPTIONS, "--events-backend", "none"]
# Chroot isolation on the host's network needs neither control groups nor firewall rules.
BUILD_COMMAND = [
    *PODMAN_COMMAND,
    "build",
    "--isolation=chroot",
    "--network=host",
    "--format=docker",
    "--layers",
    "--pull-never",
    "--ulimit=nofile=4096:4096",
    "--ulimit=nproc=4096:4096",
]
BUILD_ARGS = {"BASE_IMAGE": BASE_IMAGE}
if (TORCH_INDEX_DIRECTORY / "torch" / "index.html").exists():
    BUILD_COMMAND += [f"--volume={TORCH_INDEX_DIRECTORY}:/torch-index:ro"]
    BUILD_ARGS["TORCH_INDEX_URL"] = "file:///torch-index"

needs_container_tools = pytest.mark.skipif(
    not TOOLS_DIRECTORY.is_dir(), reason="needs the downloads of scripts/container-tools"
)
needs_podman = pytest.mark.skipif(
    os.geteuid() != 0 or not BASE_ARCHIVE.exists() or not all(map(shutil.which, ["podman", "buildah", "ip"])),
    reason="needs root, the Debian packages podman, buildah and iproute2, and scripts/container-tools",
)


def run_tool(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
