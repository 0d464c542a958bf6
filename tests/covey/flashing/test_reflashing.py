"""Tests which settings, keys and extras a running board retains when it is flashed again."""

import os
import re
import shlex
import subprocess

import pytest
from packaging.requirements import Requirement

from covey import enrolment
from covey.flashing import probe
from covey.flashing.board_enrolment import BoardEnroller, BoardIdentity
from covey.flashing.installer_payload import BOARD_FILES_DIRECTORY
from covey.flashing.requirements import merge_extras
from covey.flashing.service_config import AgentServiceConfig
from edge_agent import cli
from edge_agent.provisioning.credentials import CredentialStore, load_or_create_device_key
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from edge_agent.training.privacy_requirements import PrivacyRequirements
from fleet_protocol import keys, tls
from fleet_protocol.bundle import read_bundle
from fleet_protocol.errors import CoveyError
from fleet_protocol.provisioning_messages import EnrollRequest

PUBLIC_KEY = keys.derive_public_key(keys.generate_private_key())
NOISE_REQUIRED = PrivacyRequirements(["noise"], None, 8, 1e-5)
MASKING_REQUIRED = PrivacyRequirements(["masking"], PUBLIC_KEY)


@pytest.fixture
def run_installer(tmp_path):
    """Return a function that runs the settings and bundle steps of `install.sh`, using `tmp_path` as root."""
    functions = (BOARD_FILES_DIRECTORY / "install.sh").read_text().partition('[ "$(id -u)" -eq 0 ]')[0]
    functions = re.sub("/(etc|var|run)/", lambda match: shlex.quote(str(tmp_path)) + match[0], functions)
    # The steps run as the current user, whose group may have a different name.
    functions = functions.replace("user=covey-agent", f"user={os.getuid()}").replace(' -g "$user"', "")
    installer_directory = tmp_path / "installer"
    installer_directory.mkdir()
    script_path = installer_directory / "steps.sh"
    script_path.write_text(f"{functions}check_privacy_options; merge_settings; install_bundle\n")

    def run_installer(bundle_path=None, **config):
        files = AgentServiceConfig(**config).build_environment_files()
        if bundle_path:
            files["device.bundle"] = bundle_path.read_bytes()
        for name, content in files.items():
            (installer_directory / name).write_bytes(content)
        return subprocess.run(["sh", script_path, installer_directory], capture_output=True, text=True)

    return run_installer


def parse_agent_privacy_options(root_directory, monkeypatch):
    """Return the privacy requirements and disclosures that the agent's CLI reads from `agent.env`."""
    with monkeypatch.context() as patch:
        for line in shlex.split((root_directory / "etc/covey/agent.env").read_text()):
            patch.setenv(*line.split("=", 1))
        options = cli.run.make_context("run", []).params
    privacy = PrivacyRequirements(list(options["require"]), options["keyholder"], options["epsilon"], options["delta"])
    return privacy, list(options["share"])


def test_privacy_requirements_persist_until_replaced_together(run_installer, tmp_path, monkeypatch):
    for config, expected in [
        ({"disclosures": ["class-scores"]}, (PrivacyRequirements([]), ["class-scores"])),
        ({"privacy_requirements": NOISE_REQUIRED}, (NOISE_REQUIRED, [])),
        ({"thread_count": 2, "disclosures": ["nothing"]}, (NOISE_REQUIRED, [])),
        ({"privacy_requirements": MASKING_REQUIRED}, (MASKING_REQUIRED, [])),
        (
            {"clears_privacy_requirements": True, "disclosures": ["class-scores"]},
            (PrivacyRequirements([], PUBLIC_KEY), ["class-scores"]),
        ),
    ]:
        assert run_installer(**config).returncode == 0
        assert parse_agent_privacy_options(tmp_path, monkeypatch) == expected


def test_share_is_rejected_on_board_with_privacy_requirements(run_installer, tmp_path, monkeypatch):
    run_installer(privacy_requirements=NOISE_REQUIRED)
    result = run_installer(disclosures=["class-scores"])
    assert result.returncode == 1
    assert "--require nothing" in result.stderr
    assert parse_agent_privacy_options(tmp_path, monkeypatch) == (NOISE_REQUIRED, [])


def test_refreshed_bundle_preserves_state(run_installer, project, tmp_path):
    bundle_path = enrolment.enroll(project, "pi", tmp_path / "pi.bundle")
    run_installer(bundle_path)
    device_key = load_or_create_device_key(tmp_path / "var/lib/covey")

    enrolment.refresh_bundle(project, read_bundle(bundle_path), bundle_path, allow_upgrades=True, overrides=None)
    run_installer(bundle_path)
    assert read_bundle(tmp_path / "etc/covey/device.bundle").release_key
    assert load_or_create_device_key(tmp_path / "var/lib/covey") == device_key


def test_new_keys_clear_state_except_privacy_ledger(run_installer, project, tmp_path):
    state_directory = tmp_path / "var/lib/covey"
    run_installer(enrolment.enroll(project, "pi", tmp_path / "pi.bundle"))
    device_key = load_or_create_device_key(state_directory)
    ledger = PrivacyEnforcer(state_directory=state_directory)._ledger
    ledger.write({"spent": 3.0})

    run_installer(enrolment.enroll(project, "pi", tmp_path / "pi.bundle", replace=True))
    assert load_or_create_device_key(state_directory) != device_key
    assert ledger.read() == {"spent": 3.0}


def test_failed_reflash_leaves_existing_bundle_valid(project, tmp_path):
    bundle_text = enrolment.enroll(project, "pi", tmp_path / "pi.bundle").read_text()
    enroller = BoardEnroller(project, {"allow_upgrades": True})
    identity = enroller.choose_identity("hall", bundle_text, is_running=True)
    with pytest.raises(CoveyError, match="installer"), enroller.enrol_with_rollback(identity):
        raise CoveyError("The installer failed.")
    assert enrolment.is_bundle_valid(project, bundle_text)


def test_name_from_token_is_retained_until_revoked(project, tmp_path, monkeypatch):
    bundle_path = enrolment.enroll_fleet(project, "till", tmp_path / "till.bundle")
    bundle = read_bundle(bundle_path)
    identity, endpoint = enrolment.load_identity_and_endpoint(project, None)

    def choose_identity():
        return BoardEnroller(project, {}).choose_identity(
            "hall", bundle_path.read_text(), is_running=True, enrolled_name=probe._read_enrolled_name()
        )

    read_text = probe._read_text
    monkeypatch.setattr(probe, "_read_text", lambda path: read_text(path.replace("/var/lib/covey", str(tmp_path))))
    assert choose_identity() == BoardIdentity(None, is_fleet=True, retained_bundle=bundle)
    request = EnrollRequest(public_key=PUBLIC_KEY, tls_public_key=tls.derive_tls_public_key(tls.generate_tls_key()))
    token = identity.token_store.find_token(bundle.token)
    name = identity.token_store.redeem_token(token, request, endpoint).device_name
    CredentialStore(bundle, tmp_path).update_overrides(device=name)
    enrolment.revoke(project, "till", token=True)
    assert choose_identity() == BoardIdentity(name, retained_bundle=bundle)
    enrolment.revoke(project, name)
    assert choose_identity() == BoardIdentity("hall")


def test_installed_extras_are_retained_unless_replaced():
    requested = [Requirement("covey[images]"), Requirement("six>=1.17")]
    local_wheel = "mine @ file:///wheels/mine-1-py3-none-any.whl"
    merged = merge_extras(requested, ["covey[torch]", "", "Six<1.17", local_wheel])
    assert list(map(str, merged)) == ["covey[images]", "covey[torch]", str(Requirement(local_wheel)), "six>=1.17"]


@pytest.mark.parametrize("url", ["https://wheels.example/mine-1-py3-none-any.whl", "file:///source/mine#.whl"])
def test_url_reported_by_board_must_be_requested_again(url):
    extra = Requirement(f"mine @ {url}")
    with pytest.raises(CoveyError, match="--extra again"):
        merge_extras([], [str(extra)])
    assert merge_extras([extra], [str(extra)]) == [extra]
