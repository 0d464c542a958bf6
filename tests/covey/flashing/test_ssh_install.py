"""Tests installation through private SSH servers on loopback, each with its own root file system."""

import json
import os
import select
import subprocess
import time

import pytest

from coordinator.broker import find_free_port
from covey import enrolment
from covey.flashing import flash
from fleet_protocol.errors import CoveyError
from tests.covey.flashing.emulated_boards import (
    NATIVE_ROOTFS,
    generate_ssh_key,
    needs_emulated_boards,
    wait_for_first_updates,
    write_data_shard,
)
from tests.support.processes import BIN_DIRECTORY, needs_mosquitto, run_command

pytestmark = [pytest.mark.full, needs_emulated_boards, needs_mosquitto, pytest.mark.timeout(900)]

PASSWORD = "it's $ecret"
LIST_FILES_SCRIPT = "find /opt/covey /etc/covey /etc/systemd/system /var/tmp -type f -printf '%p %i %T@\n' | sort"


@pytest.fixture
def key_path(tmp_path):
    return generate_ssh_key(tmp_path)


def test_listed_hosts_train_and_retain_state_when_reflashed(
    project, start_board, key_path, start, tmp_path, monkeypatch
):
    first = start_board(NATIVE_ROOTFS)
    second = start_board(NATIVE_ROOTFS)
    first_url, options = first.start_ssh_server(key_path, sudo_rule="NOPASSWD: ALL")
    second_url, _ = second.start_ssh_server(key_path, sudo_rule="ALL")
    unreachable_host = f"127.0.0.1:{find_free_port()}"
    (tmp_path / "hosts").write_text(f"{first_url}\n{second_url}\n{unreachable_host}\n")
    monkeypatch.setenv("COVEY_SUDO_PASSWORD", PASSWORD)
    arguments = [
        "--hosts",
        tmp_path / "hosts",
        "--copy",
        write_data_shard(project, tmp_path),
        "--extra=six",
        "--threads=2",
    ]
    result = run_command("flash", project, *arguments, *(f"--ssh-option={option}" for option in options), "--json")
    assert result.returncode == 1
    assert f"1 of 3 hosts failed; it is safe to run this again. ssh://{unreachable_host}" in result.stderr
    names = [target["device"] for target in json.loads(result.stdout)["targets"]]
    assert names == ["raspberrypi", "raspberrypi-2"]

    coordinator = start("run", project, "--set", "stop.accuracy=", "--set", "stop.seconds=", "--set", "stop.versions=")
    assert wait_for_first_updates(project, coordinator, first.start_service(), second.start_service()) == names
    assert "200 samples" in second.run_script("covey-agent doctor", offline=False)

    coordinator.terminate()
    before = [board.run_script(LIST_FILES_SCRIPT) for board in (first, second)]
    results = flash(project, [second_url, first_url], ssh_options=options, sudo_password=PASSWORD)
    assert [result.device for result in results] == names[::-1]
    assert [board.run_script(LIST_FILES_SCRIPT) for board in (first, second)] == before
    assert "/six.py" in before[0]
    assert "/var/tmp" not in before[0]

    flash(project, first_url, ssh_options=options, hours="01:00-02:00")
    settings = first.run_script("cat /etc/covey/agent.env")
    assert 'COVEY_THREADS="2"' in settings
    assert 'COVEY_HOURS="01:00-02:00"' in settings

    device_key = first.run_script("cat /var/lib/covey/own-key.v1")
    flash(project, first_url, ssh_options=options, allow_upgrades=True, require=["noise"], epsilon=8, delta=1e-5)
    assert first.run_script("cat /var/lib/covey/own-key.v1") == device_key
    assert "release_key" in first.run_script("cat /etc/covey/device.bundle")
    with pytest.raises(CoveyError, match="add --require nothing"):
        flash(project, first_url, ssh_options=options, share=["class-scores"])


def test_vendor_onnxruntime_stays_in_use(project, start_board, key_path):
    jetson = start_board(NATIVE_ROOTFS, host_name="orin")
    host, options = jetson.start_ssh_server(key_path, sudo_rule="NOPASSWD: ALL")
    flash(project, host, ssh_options=options)
    # Emulate NVIDIA's build by moving the stock build to the system packages and renaming it.
    jetson.run_script(
        "cd /usr/lib/python3/dist-packages && mv /opt/covey/current/lib/*/site-packages/onnxruntime* ."
        " && sed -i 's/^Name: .*/Name: onnxruntime-gpu/' onnxruntime-*/METADATA"
        " && mv onnxruntime-* $(echo onnxruntime-* | sed s/-/_gpu-/)"
    )
    (result,) = flash(project, host, ssh_options=options)
    assert result.device == "orin"
    assert "keeping the board's onnxruntime" in " ".join(result.changes)
    module_path = jetson.run_script(
        "/opt/covey/current/bin/python -c 'import model_runtime, onnxruntime; print(onnxruntime.__file__)'"
    )
    assert module_path.startswith("/usr/lib/python3/dist-packages/")
    assert len(jetson.run_script("ls /opt/covey").split()) == 2


def test_failed_host_is_not_enrolled_and_can_be_retried(project, start_board, key_path, tmp_path):
    board = start_board(NATIVE_ROOTFS, host_name="hall")
    host, options = board.start_ssh_server(key_path, sudo_rule="ALL")

    def flash_host(**overrides):
        return flash(project, host, **{"ssh_options": options, "sudo_password": PASSWORD} | overrides)

    for overrides, error_pattern in [
        ({"ssh_options": [f"UserKnownHostsFile={tmp_path / 'none'}", *options]}, "Host key verification failed"),
        ({"sudo_password": None}, "COVEY_SUDO_PASSWORD"),
        ({"sudo_password": "wrong"}, "sudo denied"),
        ({"python": "3.12"}, "has no python3.12"),
    ]:
        with pytest.raises(CoveyError, match=error_pattern):
            flash_host(**overrides)
    assert flash_host(dry_run=True)[0].device == "hall"
    assert not (board.root_directory / "opt/covey").exists()
    board.run_script("mount -t tmpfs -o size=5m tmpfs /opt")
    with pytest.raises(CoveyError, match=r"installer failed.*No space"):
        flash_host()
    assert not enrolment.is_enrolled(project, "hall")
    assert board.run_script("ls -A /var/tmp /opt/covey").split()[1:] == ["/var/tmp:"]
    board.run_script("umount /opt")
    assert flash_host()[0].device == "hall"
    assert enrolment.is_bundle_valid(project, (board.root_directory / "etc/covey/device.bundle").read_text())


def test_terminal_prompts_appear_once_and_hide_passwords(project, start_board, key_path, tmp_path):
    host, _ = start_board(NATIVE_ROOTFS, host_name="orin").start_ssh_server(key_path, sudo_rule="ALL")
    options = [f"--ssh-option=UserKnownHostsFile={tmp_path / 'new'}", "--ssh-option=PubkeyAuthentication=no"]
    controller_fd, tty_fd = os.openpty()
    arguments = ["setsid", "--ctty", "--wait", BIN_DIRECTORY / "covey", "flash", project, host, "--dry-run", *options]
    process = subprocess.Popen(arguments, stdin=tty_fd, stdout=tty_fd, stderr=tty_fd)
    output = ""
    try:
        exchanges = [
            ("(yes/no", "yes"),
            ("'s password:", PASSWORD),
            ("Password for sudo", PASSWORD),
            ("was changed", ""),
        ]
        for prompt, response in exchanges:
            while prompt not in output:
                assert select.select([controller_fd], [], [], 60)[0], output
                output += os.read(controller_fd, 4096).decode()
            # A program may flush pending input just after it prints its prompt.
            time.sleep(1)
            os.write(controller_fd, f"{response}\n".encode())
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(controller_fd)
        os.close(tty_fd)
    assert "enrol orin" in output
    assert PASSWORD not in output
    assert output.count("assword") == 2
