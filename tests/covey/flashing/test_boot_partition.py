"""Tests flashing a mounted boot partition: system detection, the written files, and rollback."""

import json
import re
import subprocess
import tarfile

import pytest
import yaml

from coordinator.project import Project, read_settings, write_settings
from covey import enrolment
from covey.cli.flash import flash as flash_command
from covey.flashing import FlashOptions, Wifi, flash, sd_card
from covey.flashing.service_config import AgentServiceConfig
from fleet_protocol.bundle import read_bundle
from fleet_protocol.errors import CoveyError
from tests.covey.flashing.boot_partitions import (
    BOOT_FILES_BY_VARIANT,
    PASSWORD_HASH,
    make_boot_partition,
    make_kernel_image,
    needs_shellcheck,
    read_directory_files,
)
from tests.covey.flashing.emulated_boards import generate_ssh_key
from tests.support.processes import run_command

FIRST_BOOT_SCRIPT = "/boot/firmware/covey/first-boot.sh"


@pytest.fixture
def card(tmp_path):
    return make_boot_partition(tmp_path / "boot fs", "bookworm")


def read_card_bundle(card):
    return read_bundle(card / "covey/secrets/device.bundle")


def list_enrolled_names(project):
    return sorted(path.stem for path in project.glob(".covey/devices/*.pub"))


@pytest.mark.parametrize(
    ("variant", "method", "edited_files", "name"),
    [
        ("bookworm", "firstrun.sh", {"firstrun.sh", "cmdline.txt"}, "pi-1"),
        ("bookworm-imager", "firstrun.sh", {"firstrun.sh"}, "kitchen"),
        ("first-trixie", "firstrun.sh", {"firstrun.sh", "cmdline.txt"}, "pi-1"),
        ("trixie", "cloud-init", {"user-data"}, "pi-1"),
        ("trixie-imager", "cloud-init", {"user-data"}, "kitchen"),
    ],
)
def test_first_boot_hook_is_added_idempotently(variant, method, edited_files, name, project, tmp_path):
    card = make_boot_partition(tmp_path / "boot", variant)
    before = read_directory_files(card)
    (result,) = flash(project, card)
    after = read_directory_files(card)
    assert (result.method, result.device, read_card_bundle(card).device) == (method, name, name)
    assert {file for file in after if after[file] != before.get(file) and not file.startswith("covey/")} == edited_files
    assert FIRST_BOOT_SCRIPT in after["user-data" if method == "cloud-init" else "firstrun.sh"].decode()
    for file in edited_files - {"cmdline.txt"}:
        assert set(before.get(file, b"").splitlines()) < set(after[file].splitlines())
    assert after["cmdline.txt"].startswith(before["cmdline.txt"].strip())
    assert len(after["cmdline.txt"].splitlines()) == 1
    assert after["cmdline.txt"].count(b"systemd.run=") == (1 if method == "firstrun.sh" else 0)
    assert {"covey/packages-3.11.txt", "covey/packages-3.13.txt"} < set(after)
    flash(project, card)
    assert read_directory_files(card) == after
    assert list_enrolled_names(project) == [name]


def test_hook_precedes_line_where_firstrun_script_is_truncated(project, tmp_path):
    card = make_boot_partition(tmp_path / "boot", "bookworm-imager")
    flash(project, card)
    truncated_script = re.split(r"^.*rm.*firstrun\.sh$", (card / "firstrun.sh").read_text(), flags=re.M)[0]
    assert truncated_script.index("imager-has-run") < truncated_script.index(FIRST_BOOT_SCRIPT)


@pytest.mark.parametrize(
    "user_data",
    [
        BOOT_FILES_BY_VARIANT["trixie-imager"]["user-data"],
        "#cloud-config\nbootcmd:\n- echo one\n\n- [echo, two]\nhostname: 'old'\ntimezone: UTC",
        '#cloud-config\n{"bootcmd": ["echo one"], "write_files": [{"path": "/a", "permissions": "0644"}]}\n',
        "#cloud-config\nbootcmd:\n- [date, -s, 2026-01-01]\n",
        "#cloud-config\r\n---\r\nbootcmd:\r\ntimezone: UTC\r\n...\r\n",
        "",
    ],
)
def test_existing_user_data_settings_are_preserved(user_data, project, tmp_path):
    card = make_boot_partition(tmp_path / "boot", "trixie", {"user-data": user_data})
    flash(project, card, hostname="007")
    new_user_data = (card / "user-data").read_text()
    before = yaml.safe_load(user_data) or {}
    after = yaml.safe_load(new_user_data)
    assert new_user_data.startswith("#cloud-config")
    assert FIRST_BOOT_SCRIPT in after["bootcmd"].pop()[-1]
    assert after == before | {"hostname": "007", "bootcmd": before.get("bootcmd") or []}


@pytest.mark.parametrize(
    "file_overrides",
    [BOOT_FILES_BY_VARIANT["bookworm-imager"], {"cmdline.txt": "rootwait ds=nocloud;i=rpi-imager-1"}],
    ids=["older Imager wrote firstrun.sh", "user-data is cached from a previous boot"],
)
def test_cloud_init_card_falls_back_to_firstrun_script(file_overrides, project, tmp_path):
    card = make_boot_partition(tmp_path / "boot", "trixie", file_overrides)
    (result,) = flash(project, card)
    assert result.method == "firstrun.sh"
    assert "systemd.run=" in (card / "cmdline.txt").read_text()


@pytest.mark.parametrize(
    ("file_overrides", "error_pattern"),
    [
        ({"kernel7l.img": "k"}, "32-bit Raspberry Pi OS"),
        ({"issue.txt": "Raspberry Pi reference 2023-05-03"}, "Bullseye"),
        ({"initramfs8": None, "kernel8.img": make_kernel_image("6.1.21-v8+")}, "Bullseye"),
        ({"issue.txt": None, "vmlinuz": "k"}, "Ubuntu.*ssh://"),
        ({"issue.txt": None}, "unknown system"),
        ({"cmdline.txt": "rootwait systemd.run=/boot/mine.sh"}, "unknown first-boot mechanism.*mine.sh"),
        ({"cmdline.txt": "rootwait\nquiet"}, "not one line"),
        ({"user-data": "#!/bin/sh\n"}, "does not begin with #cloud-config"),
        ({"user-data": f"#cloud-config\npasswd: [{PASSWORD_HASH}\n"}, r"not valid YAML at line 3\. Correct"),
        ({"covey/notes.txt": "mine"}, "did not write"),
    ],
)
def test_unsupported_card_is_rejected_unmodified(file_overrides, error_pattern, project, tmp_path):
    card = make_boot_partition(tmp_path / "boot", "trixie", file_overrides)
    before = read_directory_files(card)
    with pytest.raises(CoveyError, match=error_pattern):
        flash(project, card)
    assert read_directory_files(card) == before
    assert not list_enrolled_names(project)


@pytest.mark.parametrize(
    ("options", "error_pattern"),
    [
        *(({"hostname": name}, "--hostname") for name in ("my pi", "pi$HOME", "o'pi", 'p"i', "-pi", "pi\n")),
        ({"name": "a/b"}, "'a/b'"),
        ({"name": "-keyholder"}, "key holder cannot be flashed"),
        ({"name": "x" * 57, "fleet": True}, "'x{57}'"),
        ({"require": ["masking"]}, "--keyholder"),
        ({"wifi": Wifi("home", "")}, "--wifi-country"),
        ({"hours": "late"}, "--hours"),
        ({"threads": 0}, "--threads is 0"),
        ({"copy": ["no such file"]}, "no such file"),
        ({"data": "/tmp/data"}, "--data is /tmp/data"),
        ({"data": "a\nb"}, "non-printable"),
        ({"extras": ["--index-url=x"]}, "--extra is '--index-url=x'"),
        ({"extras": ["only-for-pcs"]}, "wheels for Python 3.11 on aarch64.*only-for-pcs"),
        ({"python": "3.9"}, "Python 3.10 or later, not 3.9"),
        ({"python": "python3"}, "--python is 'python3'"),
        ({"torch_model": "model.py"}, "--extra torch"),
        ({"ssh_key": __file__}, "not a public SSH key"),
        ({"output": "card.img"}, "-o applies only to an image"),
    ],
)
def test_invalid_option_is_rejected_before_any_change(options, error_pattern, project, card):
    before = read_directory_files(card), read_directory_files(project)
    with pytest.raises(CoveyError, match=error_pattern):
        flash(project, card, **options)
    assert (read_directory_files(card), read_directory_files(project)) == before


def test_unknown_keyword_raises_type_error(project, card):
    with pytest.raises(TypeError, match="'dryrun'"):
        flash(project, card, dryrun=True)


def test_command_flags_match_python_keywords():
    flags = {parameter.name for parameter in flash_command.params}
    assert flags - FlashOptions.__optional_keys__ == {
        "project_directory",
        "targets",
        "hosts",
        "wifi_country",
        "as_json",
    }
    assert FlashOptions.__optional_keys__ - flags == {"sudo_password"}


@pytest.mark.parametrize("password", ["short", "x" * 64, "two\nlines long"])
def test_invalid_wifi_password_is_rejected_without_being_echoed(password):
    with pytest.raises(CoveyError, match="Wi-Fi password must be") as error_info:
        Wifi("home", password)
    assert password not in str(error_info.value)


@pytest.mark.parametrize("country", ["UK", "G", "G B"])
def test_invalid_wifi_country_is_rejected(country):
    with pytest.raises(CoveyError, match="ISO 3166"):
        Wifi("home", "", country)


@pytest.mark.parametrize(("target", "error_pattern"), [("/dev/null", "device file"), ("none", "does not exist")])
def test_device_file_or_missing_target_is_rejected(target, error_pattern, project):
    with pytest.raises(CoveyError, match=error_pattern):
        flash(project, target)


def test_private_ssh_key_is_rejected(project, card, tmp_path):
    with pytest.raises(CoveyError, match="private key"):
        flash(project, card, ssh_key=generate_ssh_key(tmp_path))


def test_each_card_gets_unique_name(project, tmp_path):
    variants = ["bookworm", "trixie", "bookworm-imager", "trixie-imager"]
    cards = [make_boot_partition(tmp_path / variant, variant) for variant in variants]
    assert [flash(project, card)[0].device for card in cards] == ["pi-1", "pi-2", "kitchen", "kitchen-2"]


def test_replace_revokes_only_previous_bundle_of_that_name(project, card, tmp_path):
    bundle_paths = [enrolment.enroll(project, name, tmp_path / f"{name}.bundle") for name in ("pi-1", "pi-2")]
    with pytest.raises(CoveyError, match=r"pi-1 is already enrolled.*--replace"):
        flash(project, card, name="pi-1")
    flash(project, card, name="pi-1", replace=True)
    bundle_paths.append(card / "covey/secrets/device.bundle")
    assert [enrolment.is_bundle_valid(project, path.read_text()) for path in bundle_paths] == [False, True, True]


def test_reflashing_updates_bundle_and_retains_keys(project, card):
    flash(project, card, python="3.11")
    first = read_card_bundle(card)
    write_settings(project, {"broker.address": "127.0.0.2"})
    flash(project, card, python="3.11", allow_upgrades=True)
    second = read_card_bundle(card)
    assert first.release_key is None
    assert second.release_key
    assert list_enrolled_names(project) == ["pi-1"]
    assert (second.private_key, second.broker.tls_credentials) == (first.private_key, first.broker.tls_credentials)
    assert (second.broker.host, second.broker.fallback_urls) == ("127.0.0.2", (first.broker.url,))


def test_reflashing_overwrites_previous_secrets(project, card):
    flash(project, card, python="3.11", wifi=Wifi("home", "old secret", "GB"))
    with (card / "covey/secrets/wifi.nmconnection").open("rb") as deleted_file:
        flash(project, card, python="3.11")
        assert set(deleted_file.read()) == {0}


def test_result_does_not_quote_rewritten_user_data(project, tmp_path):
    user_data = BOOT_FILES_BY_VARIANT["trixie-imager"]["user-data"] + "bootcmd:\n- echo hunter2 >/etc/key\n...\n"
    card = make_boot_partition(tmp_path / "boot", "trixie", {"user-data": user_data})
    (result,) = flash(project, card, dry_run=True)
    assert "add a bootcmd" in str(result)
    assert PASSWORD_HASH not in str(result)
    assert "hunter2" not in str(result)


def test_copying_coordinator_broker_credentials_is_rejected(project, card):
    (project / "password.txt").write_text("coordinator password")
    login = {"username": "coordinator", "password_file": "password.txt"}
    overrides = {"broker.address": None, "broker.url": "mqtts://127.0.0.1", "broker.login": login}
    with pytest.raises(CoveyError, match=r"--copy .* includes password\.txt"):
        flash(project, card, copy=[project], overrides=overrides)


def flash_with_write_error(failing_file, project, card, monkeypatch, **options):
    def inject_error(write):
        def write_or_fail(path, *args, **kwargs):
            if path.name == failing_file:
                raise OSError(5, "Input/output error")
            write(path, *args, **kwargs)

        return write_or_fail

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(sd_card, "write_and_fsync", inject_error(sd_card.write_and_fsync))
        patch.setattr(sd_card, "write_atomically", inject_error(sd_card.write_atomically))
        flash(project, card, **options)


@pytest.mark.parametrize("failing_file", ["device.bundle", "firstrun.sh", "cmdline.txt"])
def test_write_error_rolls_back_card_and_enrolment(failing_file, project, card, monkeypatch):
    before = read_directory_files(card)
    flash_with_write_error(failing_file, project, card, monkeypatch)
    assert read_directory_files(card) == before
    assert not list_enrolled_names(project)
    assert flash(project, card)[0].device == "pi-1"


@pytest.mark.parametrize("failing_file", ["device.bundle", "cmdline.txt"])
def test_failed_replace_keeps_old_bundle_and_certificate_valid(failing_file, project, card, tmp_path, monkeypatch):
    old_bundle = enrolment.enroll(project, "kitchen", tmp_path / "kitchen.bundle").read_text()
    flash_with_write_error(failing_file, project, card, monkeypatch, name="kitchen", replace=True)
    assert enrolment.is_bundle_valid(project, old_bundle)
    registry = enrolment.load_identity_and_endpoint(project, None)[0].registry
    (revocation,) = registry.list_revocations()
    assert registry.get_latest_certificate("kitchen").serial_number not in revocation.read_serial_numbers()
    assert registry.get_revoked_names({revocation}) == set()


def test_agent_options_are_written_as_quoted_environment_variables(project, card, tmp_path):
    data_directory = tmp_path / 'Ann\'s "$HOME" `data` \\'
    data_directory.mkdir()
    (data_directory / "a.npz").write_text("samples")
    limits = {"threads": 2, "hours": "22:00-06:00", "max_memory_mb": 300, "max_weights": 9, "min_samples": 4}
    torch_options = {"extras": ["torch"], "torch_model": "model.py"}
    flash(project, card, copy=[data_directory], data=data_directory.name, python="3.11", **limits, **torch_options)
    script = 'set -a; . ./default.env; . ./given.env; env -0 | grep -z "^COVEY_"'
    output = subprocess.check_output(["sh", "-c", script], cwd=card / "covey", text=True)
    assert dict(line.split("=", 1) for line in output.split("\0") if line) == {
        "COVEY_BUNDLE": "/etc/covey/device.bundle",
        "COVEY_STATE": "/var/lib/covey",
        "COVEY_SERVED": "/var/lib/covey-model",
        "COVEY_CODE": "/srv/covey",
        "COVEY_DATA": f"/srv/covey/{data_directory.name}",
        "COVEY_THREADS": "2",
        "COVEY_HOURS": "22:00-06:00",
        "COVEY_MAX_MEMORY_MB": "300",
        "COVEY_MAX_WEIGHTS": "9",
        "COVEY_MIN_SAMPLES": "4",
        "COVEY_TORCH_MODEL": "/srv/covey/model.py",
    }
    with tarfile.open(card / "covey/files.tar") as archive:
        assert {f"{data_directory.name}/a.npz", "model.py"} < set(archive.getnames())


def test_copied_project_excludes_keys_and_bundles(project, card):
    enrolment.enroll(project, "other", project / "other.bundle")
    flash(project, card, copy=[project], python="3.11")
    with tarfile.open(card / "covey/files.tar") as archive:
        assert f"{project.name}/model.py" in archive.getnames()
        assert not [name for name in archive.getnames() if ".covey" in name or ".bundle" in name]


@needs_shellcheck
@pytest.mark.parametrize("variant", ["bookworm", "bookworm-imager"])
def test_scripts_pass_shellcheck(variant, project, tmp_path):
    card = make_boot_partition(tmp_path / "boot", variant)
    flash(project, card)
    scripts = [*card.rglob("*.sh"), card / "covey/covey-agent"]
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert len(scripts) == 4
    assert result.returncode == 0, result.stdout


def test_dry_run_lists_actual_changes_without_secrets(digits, tmp_path, monkeypatch):
    card = make_boot_partition(tmp_path / "boot", "trixie-imager")
    monkeypatch.setenv("COVEY_WIFI_PASSWORD", 'it\'s "$ecret"')
    arguments = ["flash", digits, card, "--wifi", "Ann's $net", "--hostname=hall", "--set=broker.address=127.0.0.1"]
    before = read_directory_files(card), read_directory_files(digits)
    dry_run = run_command(*arguments, "--dry-run")
    assert dry_run.returncode == 0
    assert (read_directory_files(card), read_directory_files(digits)) == before
    real_run = run_command(*arguments, "--json")
    (result,) = json.loads(real_run.stdout)["targets"]
    assert result["device"] == "hall"
    assert all(change in dry_run.stdout for change in result["changes"])
    assert f"in user-data, add a bootcmd that runs {FIRST_BOOT_SCRIPT}, and set hostname to hall" in result["changes"]
    for secret in ('ecret"', PASSWORD_HASH):
        assert secret not in dry_run.stdout + real_run.stdout + real_run.stderr
    files_with_password = [name for name, content in read_directory_files(card).items() if b"$ecret" in content]
    assert files_with_password == ["covey/secrets/wifi.nmconnection"]
    assert (card / "covey/wifi-country").read_text() == "DE\n"


def test_first_flash_sets_and_reports_broker_address(digits, card, monkeypatch):
    monkeypatch.setattr(enrolment, "detect_network_address", lambda: "192.0.2.7")
    (result,) = flash(digits, card)
    assert "192.0.2.7" in result.changes[0]
    assert "192.0.2.7" in (digits / "covey.toml").read_text()
    assert read_card_bundle(card).broker.url.startswith("mqtts://192.0.2.7:")


def test_project_reader_is_copied(digits, card):
    (digits / "reader.py").write_text("def read(path): ...")
    (result,) = flash(digits, card, overrides={"data.reader": "reader.py"}, dry_run=True)
    assert any(change.endswith("to /srv/covey/reader.py") for change in result.changes)


def test_share_option_sets_environment_variable(digits, card):
    (result,) = flash(digits, card, share=["feature-sums"], dry_run=True)
    assert any(" COVEY_SHARE=feature-sums " in change for change in result.changes)


def test_image_project_gets_images_extra(digits):
    project = Project(digits, read_settings(digits, {"data.image_size": [8, 8]}))
    config = AgentServiceConfig.from_options({}, project)
    assert [str(extra) for extra in config.extras] == ["covey[images]"]
    assert config.copy_paths == []
