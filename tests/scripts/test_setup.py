"""The scripts that make the development environment."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.package_index import make_wheel

ROOT = Path(__file__).parents[2]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in (".python-version", "pyproject.toml", "constraints.txt", "scripts/setup", "scripts/install-cpu-torch"):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def test_setup_without_required_python_prints_one_line(clone):
    environment = os.environ | {"PYTHON": str(clone / "missing-python")}
    result = subprocess.run([clone / "scripts/setup"], env=environment, capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"uv python install {PYTHON_VERSION}" in message
    assert not (clone / ".venv").exists()


def test_cpu_build_of_pinned_torch_is_installed_from_given_index(clone):
    pin = next(line for line in (clone / "constraints.txt").read_text().splitlines() if line.startswith("torch=="))
    cpu_version = f"{pin.removeprefix('torch==')}+cpu"
    index = clone / "index/torch"
    index.mkdir(parents=True)
    wheels = [make_wheel(index, "torch", version) for version in (cpu_version, "99+cpu")]
    for wheel in wheels:
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.writestr(f"{wheel.name.removesuffix('-py3-none-any.whl')}.dist-info/RECORD", "")
    (index / "index.html").write_text("".join(f'<a href="{wheel.name}">torch</a>' for wheel in wheels))
    subprocess.run([sys.executable, "-m", "venv", clone / ".venv"], check=True)
    environment = os.environ | {"TORCH_INDEX_URL": index.parent.as_uri(), "PIP_CONFIG_FILE": os.devnull}
    command = ["scripts/install-cpu-torch", ".venv/bin/pip", ".venv/bin/python"]
    subprocess.run(command, cwd=clone, env=environment, check=True)
    assert list(clone.glob(f".venv/lib/*/site-packages/torch-{cpu_version}.dist-info"))
