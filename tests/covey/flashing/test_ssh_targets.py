"""Tests the parts of SSH flashing that need no server."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.broker import find_free_port
from covey.flashing import PartialFlashError, flash, probe
from covey.flashing.hosts import read_hosts
from covey.flashing.remote_installer import HostFacts
from covey.flashing.ssh import SshHost
from fleet_protocol.errors import CoveyError


@pytest.mark.parametrize("url", ["ssh://pi@Kitchen.local", "ssh://hall:2222", "ssh://ann@[fd00::7]:22"])
def test_host_url_round_trips(url):
    assert str(SshHost.from_url(url)) == url


@pytest.mark.parametrize(
    "url", ["ssh://", "ssh://-oProxyCommand=x", "ssh://-x@host", "ssh://my pi", "ssh://pi$x", "ssh://a:b", "ssh://a/b"]
)
def test_malformed_host_url_is_rejected(url):
    with pytest.raises(CoveyError, match="Use the form ssh://"):
        SshHost.from_url(url)


def test_password_in_host_url_is_rejected_without_being_echoed():
    with pytest.raises(CoveyError, match="contains a password") as error_info:
        SshHost.from_url("ssh://pi:hunter2@kitchen")
    assert "hunter2" not in str(error_info.value)


def test_hosts_file_ignores_comments_and_blank_lines(tmp_path):
    (tmp_path / "hosts").write_text("# The barn\npi@one  # by the door\n\nssh://two:22\r\n")
    assert read_hosts(tmp_path / "hosts") == ["ssh://pi@one", "ssh://two:22"]


@pytest.mark.parametrize(
    ("options", "error_pattern"),
    [({"name": "x"}, "--name"), ({"hostname": "x"}, "--hostname"), ({"fleet": True}, "--fleet")],
)
def test_option_that_does_not_apply_to_hosts_is_rejected(options, error_pattern, project):
    with pytest.raises(CoveyError, match=error_pattern):
        flash(project, [f"ssh://{user}@127.0.0.1:{find_free_port()}" for user in "ab"], **options)


def test_unreachable_hosts_are_reported_and_not_enrolled(project):
    hosts = [f"ssh://{user}@127.0.0.1:{find_free_port()}" for user in "ab"]
    with pytest.raises(PartialFlashError, match=r"2 of 2 hosts failed.*Connection refused") as error_info:
        flash(project, hosts)
    assert sorted(error_info.value.failures) == hosts
    assert not (project / ".covey").exists()


def test_probe_parses_on_python_3_6():
    assert ast.parse(Path(probe.__file__).read_text(), feature_version=(3, 6)).body


def test_probe_distinguishes_gpu_build_from_stock_build(tmp_path):
    def probe_platform():
        output = subprocess.check_output([sys.executable, "-S", "-c", source], cwd=tmp_path)
        return HostFacts.model_validate_json(output).to_platform()

    source = Path(probe.__file__).read_text()
    for name, version in (("onnxruntime", "1.23.0"), ("numpy", "1.21.5")):
        (tmp_path / name / "capi").mkdir(parents=True)
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('imported')")
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    assert probe_platform().vendor_packages == set()
    (tmp_path / "onnxruntime/capi/libonnxruntime_providers_cuda.so").touch()
    assert probe_platform().vendor_packages == {"onnxruntime"}
    assert probe_platform().has_numpy_1
