"""Creates virtual environments that hold only what a device of each framework needs."""

import hashlib
import logging
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.benchmarks.paths import CACHE_DIRECTORY, REPOSITORY_ROOT

logger = logging.getLogger("benchmark")

_CONSTRAINTS_FILE = REPOSITORY_ROOT / "constraints.txt"
_FLOWER_REQUIREMENTS = ("flwr==1.47.*", "torch")


def ensure_flower_environment() -> Path:
    """Return Flower's cached environment, after creating it if it is missing or its requirements have changed."""
    environment = CACHE_DIRECTORY / "flower"
    digest_file = environment / "requirements.sha256"
    requirements = f"{sys.version}{_FLOWER_REQUIREMENTS}{_CONSTRAINTS_FILE.read_text()}"
    expected_digest = hashlib.sha256(requirements.encode()).hexdigest()
    if not digest_file.exists() or digest_file.read_text() != expected_digest:
        logger.info("Installing Flower into %s", environment)
        _create_environment(environment, *_FLOWER_REQUIREMENTS)
        digest_file.write_text(expected_digest)
    return environment


def create_agent_environment(parent_directory: Path) -> Path:
    # A build leaves files in the source tree, and packages those of an earlier build, so it runs on a copy.
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "docs", "tests")
    source_directory = shutil.copytree(REPOSITORY_ROOT, parent_directory / "source", ignore=ignore)
    environment = parent_directory / "agent"
    _create_environment(environment, source_directory)
    return environment


def read_package_version(environment: Path, package: str) -> str:
    return next(environment.glob(f"lib/*/site-packages/{package}-*.dist-info")).stem.partition("-")[2]


def _create_environment(environment: Path, *requirements: str | Path) -> None:
    """Create `environment` without pip, so that its size is that of `requirements`."""
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", environment], check=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    process = subprocess.run([*pip, "install", "--constraint", _CONSTRAINTS_FILE, *requirements], capture_output=True)
    if process.returncode:
        raise RuntimeError(f"pip could not install into {environment}: {process.stderr.decode()[-1000:]}")
