"""Runs the scripts of flashed images in clean root file systems, offline and with the real wheels."""

import json
import shlex

import pytest

import covey
from covey.flashing import Wifi, flash, pi_os
from covey.flashing.platforms import BoardPlatform
from tests.covey.flashing.boot_partitions import (
    BOOT_FILES_BY_VARIANT,
    extract_boot_partition,
    make_boot_partition,
    make_disk_image,
    needs_mtools,
    read_directory_files,
)
from tests.covey.flashing.emulated_boards import (
    ARM_ROOTFS,
    NATIVE_ROOTFS,
    generate_ssh_key,
    needs_emulated_boards,
    wait_for_first_updates,
    write_data_shard,
)
from tests.support.processes import needs_mosquitto

pytestmark = [pytest.mark.full, needs_emulated_boards, needs_mtools, needs_mosquitto, pytest.mark.timeout(1800)]

WIFI = Wifi(' Ann\'s "$net"; é ', ' it\'s "$ecret" `x` \\n #; ', "gb")
CREATE_USER_SCRIPT = "useradd --uid 1000 --create-home --shell /usr/sbin/nologin pi"
RUN_BOOTCMD_SCRIPT = """python3 -c 'import yaml; from cloudinit.util import shellify
print(shellify(yaml.safe_load(open("/boot/firmware/user-data"))["bootcmd"]))' | sh"""
# This script reads the keyfile with GLib, as NetworkManager does.
READ_WIFI_SCRIPT = """
import ctypes, json
glib = ctypes.CDLL("libglib-2.0.so.0")
glib.g_key_file_new.restype = ctypes.c_void_p
glib.g_key_file_get_string.restype = ctypes.c_char_p
file = ctypes.c_void_p(glib.g_key_file_new())
assert glib.g_key_file_load_from_file(file, b"/tmp/wifi", 0, None)
name = glib.g_key_file_get_string(file, b"wifi", b"ssid", None)
name = bytes(map(int, name.split(b";")[:-1]))
print(json.dumps([name.decode(), glib.g_key_file_get_string(file, b"wifi-security", b"psk", None).decode()]))
"""


def flash_and_extract(project, variant, directory, **options):
    """Flash an image of `variant`, and return its extracted boot partition."""
    image = make_disk_image(directory / "os.img", make_boot_partition(directory / "card", variant), boot_size_mb=256)
    (result,) = flash(project, image, output=directory / "flashed.img", **options)
    return extract_boot_partition(result.image, directory / "boot")


def run_firstrun(board):
    """Rewrite Imager's paths to the partition's mount point, as Raspberry Pi OS does, and run `firstrun.sh`."""
    board.run_script(
        "cd /boot/firmware && sed -i -E 's#/boot/(firstrun|cmdline)#/boot/firmware/\\1#' firstrun.sh cmdline.txt"
    )
    board.run_script("sh /boot/firmware/firstrun.sh")


def assert_installed(board, card):
    assert (card / "covey.log").read_text().endswith("The Covey agent is installed.\n")
    assert not (card / "covey").exists()
    assert "systemd." not in (card / "cmdline.txt").read_text()
    assert not [
        name for name, text in read_directory_files(card).items() if b"PRIVATE KEY" in text or b"$ecret" in text
    ]
    assert (
        board.run_script("stat -c '%a %U' /etc/covey/device.bundle /var/lib/covey")
        == "400 covey-agent\n700 covey-agent\n"
    )
    assert board.run_script(
        "systemctl is-enabled covey-agent; ls /var/lib /etc/systemd/system | grep covey"
    ).split() == [
        "enabled",
        "covey-agent.service",
        "covey",
        "covey-model",
    ]
    assert board.run_script("stat -c %a:%U /var/lib/covey-model").strip() == "755:covey-agent"


@pytest.fixture
def native_platform(monkeypatch):
    """Select x86-64 wheels, because the root file system with cloud-init and NetworkManager runs natively."""
    monkeypatch.setattr(pi_os, "get_platforms", lambda _python: [BoardPlatform("x86_64", "3.13", "2.36")])


@pytest.mark.usefixtures("native_platform")
@pytest.mark.parametrize("variant", sorted(BOOT_FILES_BY_VARIANT))
def test_first_boot_configures_board_with_valid_system_files(variant, project, start_board, tmp_path):
    public_key_path = generate_ssh_key(tmp_path).with_suffix(".pub")
    card = flash_and_extract(
        project, variant, tmp_path, hostname="hall", wifi=WIFI, ssh_key=public_key_path, hours="22:00-06:00"
    )
    board = start_board(NATIVE_ROOTFS, boot_directory=card)
    board.run_script(f"{CREATE_USER_SCRIPT} && systemctl disable ssh && ! python3 -m ensurepip --version")
    assert (
        board.run_script(
            "systemd-analyze verify --recursive-errors=no /boot/firmware/covey/covey-first-boot.service 2>&1"
        )
        == ""
    )
    if "user-data" in BOOT_FILES_BY_VARIANT[variant]:
        assert "Valid schema" in board.run_script("cloud-init schema --config-file /boot/firmware/user-data")
        board.run_script(RUN_BOOTCMD_SCRIPT)
        # cloud-init runs them again at every boot.
        board.run_script(RUN_BOOTCMD_SCRIPT)
    else:
        run_firstrun(board)
        assert (board.root_directory / "etc/imager-has-run").exists() == ("imager" in variant)
    assert_installed(board, card)
    assert board.run_script("systemd-analyze verify --recursive-errors=no covey-agent.service 2>&1") == ""
    print(board.run_script("systemd-analyze security --offline=yes --threshold=25 covey-agent.service | tail -1"))

    assert board.run_script("cat /etc/hostname; grep 127.0.1.1 /etc/hosts") == "hall\n127.0.1.1\thall\n"
    assert board.run_script("cat /home/pi/.ssh/authorized_keys").strip() == public_key_path.read_text().strip()
    assert board.run_script("systemctl is-enabled ssh; getent passwd pi").split() == [
        "enabled",
        "pi:x:1000:1000::/home/pi:/bin/bash",
    ]
    assert "passwordauthentication no" in board.run_script("mkdir -p /run/sshd && sshd -T")
    keyfile = "/etc/NetworkManager/system-connections/covey-wifi.nmconnection"
    assert board.run_script(f"stat -c '%a %U' {keyfile}") == "600 root\n"
    board.run_script(f"nmcli --offline connection modify connection.id checked <{keyfile} >/tmp/wifi")
    assert json.loads(board.run_script(f"python3 -c {shlex.quote(READ_WIFI_SCRIPT)}")) == [WIFI.name, WIFI.password]


@pytest.mark.usefixtures("native_platform")
def test_failed_first_boot_removes_secrets_and_is_retried(project, start_board, tmp_path):
    card = make_boot_partition(tmp_path / "boot", "first-trixie")
    flash(project, card, wifi=WIFI)
    (wheel,) = card.glob("covey/wheels/click-*")
    original_content = wheel.read_bytes()
    wheel.write_bytes(original_content[:-1] + b"x")
    board = start_board(NATIVE_ROOTFS, boot_directory=card)
    run_firstrun(board)
    assert "did not install" in (card / "covey.log").read_text()
    assert not list(card.glob("covey/secrets/*"))
    assert "systemd." not in (card / "cmdline.txt").read_text()
    assert board.run_script("systemctl is-enabled covey-first-boot") == "enabled\n"
    wheel.write_bytes(original_content)
    board.run_script("$(sed -n 's/^ExecStart=//p' /etc/systemd/system/covey-first-boot.service)")
    assert_installed(board, card)


def test_fleet_image_enrols_and_trains_on_arm(project, start_board, start, tmp_path):
    card = flash_and_extract(project, "bookworm-imager", tmp_path, copy=[write_data_shard(project, tmp_path)])
    board = start_board(ARM_ROOTFS, boot_directory=card, cpu="cortex-a72")
    assert board.run_script("uname -m; ! python3 -m ensurepip --version") == "aarch64\n"
    run_firstrun(board)
    assert_installed(board, card)
    coordinator = start("run", project, "--set", "stop.accuracy=", "--set", "stop.seconds=", "--set", "stop.versions=")
    log_path = board.start_service()
    (name,) = wait_for_first_updates(project, coordinator, log_path)
    assert name.startswith("kitchen-")
    assert "connected to mqtts://" in log_path.read_text()
    assert covey.status(project).refused == 0

    board.cpu = "cortex-a53"
    report = board.run_script("covey-agent doctor", offline=False)
    assert "aarch64" in report
    assert "trains on onnxruntime-cpu" in report
