"""Tests the selection, download and caching of a board's wheels."""

import os
import subprocess
import sys
import zipfile

import pytest

from covey.flashing.agent_wheel import build_agent_wheel
from covey.flashing.platforms import BoardPlatform
from covey.flashing.requirements import parse_extra
from covey.flashing.wheels import fetch_wheels
from fleet_protocol.errors import CoveyError
from tests.support.package_index import make_wheel
from tests.support.processes import LIBRARY_DIRECTORY


def fetch_wheel_versions(platform, directory, *extras):
    wheels = fetch_wheels(platform, [parse_extra(extra) for extra in extras], build_agent_wheel(directory))
    return dict(wheel.name.split("-")[:2] for wheel in wheels)


def test_agent_wheel_contains_only_agent_packages(tmp_path):
    with zipfile.ZipFile(build_agent_wheel(tmp_path)) as archive:
        packages = {name.partition("/")[0] for name in archive.namelist() if name.endswith(".py")}
    assert packages == {"covey", "edge_agent", "fleet_protocol", "model_runtime"}


def test_agent_wheel_installs_working_command(tmp_path):
    wheel = build_agent_wheel(tmp_path)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "lib", wheel], check=True
    )
    # With -S, the command imports this environment's libraries but not its editable install of the clone.
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'lib'}:{LIBRARY_DIRECTORY}"}
    command = [sys.executable, "-S", tmp_path / "lib/bin/covey-agent", "run", "--help"]
    assert "--stay" in subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)


def test_dependencies_are_resolved_for_board_without_covey_from_index(tmp_path):
    versions = fetch_wheel_versions(BoardPlatform("aarch64", "3.10", "2.35"), tmp_path, "reader", "dask")
    assert {"reader", "for_old_pythons", "for_arm", "distributed", "onnxruntime", "pip"} < versions.keys()
    assert versions["numpy"] == "99"
    assert versions.keys().isdisjoint({"covey", "torch"})


def test_vendor_packages_and_their_numpy_version_are_retained(tmp_path):
    jetson = BoardPlatform("aarch64", "3.10", "2.35", frozenset({"onnxruntime", "torch"}), has_numpy_1=True)
    versions = fetch_wheel_versions(jetson, tmp_path, "torch")
    assert versions["numpy"] == "1.99"
    assert versions.keys().isdisjoint({"onnxruntime", "torch"})


def test_gpu_wheel_replaces_stock_onnxruntime(tmp_path):
    wheel = make_wheel(tmp_path, "onnxruntime-gpu", "1.23.0", tag="cp310-cp310-linux_aarch64")
    versions = fetch_wheel_versions(BoardPlatform("aarch64", "3.10", "2.35"), tmp_path, str(wheel))
    assert versions["onnxruntime_gpu"] == "1.23.0"
    assert "onnxruntime" not in versions


def test_cached_wheels_are_used_when_index_is_unavailable(tmp_path, monkeypatch, caplog):
    platform = BoardPlatform("x86_64", "3.11", "2.36")
    agent_wheel = build_agent_wheel(tmp_path)
    wheels = fetch_wheels(platform, [], agent_wheel)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert fetch_wheels(platform, [], agent_wheel) == wheels
    assert "newer" not in caplog.text
    os.utime(wheels[0].parent, (0, 0))
    assert fetch_wheels(platform, [], agent_wheel) == wheels
    assert "could not check for newer" in caplog.text


@pytest.mark.parametrize(
    ("machine", "python", "glibc", "error_pattern"),
    [
        ("armv7l", "3.11", "2.36", "armv7l, for which onnxruntime has no build"),
        ("aarch64", "3.8", "2.31", "not 3.8.*JetPack 6"),
        ("aarch64", "3.15", "2.41", "no build for Python 3.15.*--python 3.14"),
        ("aarch64", "3.12", "", "needs glibc"),
    ],
)
def test_unsupported_platform_is_rejected(machine, python, glibc, error_pattern):
    with pytest.raises(CoveyError, match=error_pattern):
        BoardPlatform(machine, python, glibc)


@pytest.mark.full
@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
@pytest.mark.parametrize(
    ("python", "glibc"), [("3.10", "2.35"), ("3.11", "2.36"), ("3.12", "2.39"), ("3.13", "2.36"), ("3.14", "2.43")]
)
def test_supported_platform_resolves_from_wheels_only(machine, python, glibc, tmp_path):
    versions = fetch_wheel_versions(BoardPlatform(machine, python, glibc), tmp_path)
    print(machine, python, versions)
    assert {"onnxruntime", "numpy"} < versions.keys()
    assert versions.keys().isdisjoint({"torch", "onnx", "onnxruntime_training"})
