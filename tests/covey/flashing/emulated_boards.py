"""Emulates boards by running the root file systems from `scripts/board-tools` in separate Linux namespaces."""

import configparser
import contextlib
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import covey
from coordinator.broker import find_free_port
from tests.support.processes import wait_until

BOARD_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey" / "boards"
ARM_ROOTFS = "bookworm-arm64"
NATIVE_ROOTFS = "trixie"
QEMU_EXECUTABLE = shutil.which("qemu-aarch64-static")

needs_emulated_boards = pytest.mark.skipif(
    os.geteuid() != 0
    or not QEMU_EXECUTABLE
    or not all((BOARD_CACHE_DIRECTORY / root).is_dir() for root in (ARM_ROOTFS, NATIVE_ROOTFS)),
    reason="needs root, Linux 6.7, the Debian package qemu-user-static, and scripts/board-tools",
)

_CPU_PART_IDS = {"cortex-a72": "0xd08", "cortex-a53": "0xd03"}
_ARM_ELF_MAGIC = r"\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00"
_ARM_ELF_MASK = r"\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff"
# Each board has its own user namespace, so the binfmt rule that runs Arm executables with qemu applies only to it.
_SETUP_SCRIPT = f"""
set -e
mount -t overlay overlay -o "lowerdir=$1,upperdir=upper,workdir=work,userxattr" root
mkdir -p root/boot/firmware
mount -t proc proc root/proc
mount --rbind /dev root/dev
mount --rbind /sys root/sys
mount --bind "$2" root/boot/firmware
hostname "$3"
if [ -e cpuinfo ]; then
  mount --bind cpuinfo root/proc/cpuinfo
  mount -t binfmt_misc binfmt_misc root/proc/sys/fs/binfmt_misc
  printf %s ':arm:M::{_ARM_ELF_MAGIC}:{_ARM_ELF_MASK}:{QEMU_EXECUTABLE}:F' >root/proc/sys/fs/binfmt_misc/register
fi
echo ready
read -r _
"""


class EmulatedBoard:
    def __init__(self, rootfs_name, work_directory, *, boot_directory=None, cpu="cortex-a72", host_name="raspberrypi"):
        for name in ("upper", "work", "root", "boot"):
            (work_directory / name).mkdir(parents=True)
        if rootfs_name == ARM_ROOTFS:
            # onnxruntime crashes unless this file describes an Arm processor.
            cpu_info = "Features\t: fp asimd crc32\nCPU implementer\t: 0x41\n"
            cpu_info += f"CPU architecture: 8\nCPU part\t: {_CPU_PART_IDS[cpu]}"
            (work_directory / "cpuinfo").write_text(
                "".join(f"processor\t: {index}\n{cpu_info}\n\n" for index in range(os.cpu_count()))
            )
        setup_command = ["unshare", "--mount", "--uts", "--pid", "--kill-child", "sh", "-c", _SETUP_SCRIPT, "sh"]
        setup_command += [
            str(BOARD_CACHE_DIRECTORY / rootfs_name),
            str(boot_directory or work_directory / "boot"),
            host_name,
        ]
        self._namespace_process = subprocess.Popen(
            ["unshare", "--user", "sh", "-c", 'echo; read -r _; exec "$@"', "sh", *setup_command],
            cwd=work_directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._namespace_process.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{self._namespace_process.pid}/{name}").write_text("0 0 65536")
        self._namespace_process.stdin.write(b"\n")
        assert self._namespace_process.stdout.readline() == b"ready\n"
        self._pid = psutil.Process(self._namespace_process.pid).children()[0].pid
        self._work_directory = work_directory
        self.cpu = cpu
        self.root_directory = Path(f"/proc/{self._pid}/cwd/root")
        self._processes = []

    def stop(self):
        """End the init process of the PID namespace, which kills the board's other processes."""
        self._namespace_process.communicate(b"\n")
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._work_directory / "upper")

    def run_script(self, script, *, offline=True):
        """Run `script` and return its standard output. If `offline`, it has no network, not even loopback."""
        command = self._build_command(script, offline=offline)
        result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    def start_script(self, script):
        """Start `script` in the host's network namespace, so that it reaches loopback, and return its log path."""
        log_path = self._work_directory / f"{len(self._processes)}.log"
        with log_path.open("wb") as file:
            self._processes.append(
                subprocess.Popen(self._build_command(script, offline=False), stdout=file, stderr=file)
            )
        return log_path

    def start_service(self):
        """Start the unit's `ExecStart` command with the user and environment that systemd would use."""
        unit = configparser.ConfigParser(interpolation=None)
        unit.read(self.root_directory / "etc/systemd/system/covey-agent.service")
        service = unit["Service"]
        command = service["ExecStart"].replace("${", '"${').replace("}", '}"')
        setpriv = f"setpriv --reuid {service['User']} --regid {service['Group']} --init-groups --no-new-privs"
        return self.start_script(
            f"set -a; . {service['EnvironmentFile']}; cd {service['WorkingDirectory']}; exec {setpriv} {command}"
        )

    def start_ssh_server(self, key_path, *, sudo_rule):
        """Start a private sshd on loopback, and return its URL and the ssh options that reach it."""
        port = find_free_port()
        public_key = shlex.quote(key_path.with_suffix(".pub").read_text())
        self.run_script(
            "useradd --create-home ann && echo 'ann:it'\\''s $ecret' | chpasswd && mkdir -p /run/sshd /home/ann/.ssh"
            f" && echo {public_key} >/home/ann/.ssh/authorized_keys"
            f" && echo 'ann ALL=(ALL) {sudo_rule}' >/etc/sudoers.d/ann"
            ' && echo "127.0.1.1 $(hostname)" >>/etc/hosts'
        )
        log_path = self.start_script(f"exec /usr/sbin/sshd -D -e -f /dev/null -o ListenAddress=127.0.0.1:{port}")
        wait_until(lambda: "listening" in log_path.read_text())
        known_hosts = key_path.with_name("known_hosts")
        with known_hosts.open("a") as file:
            file.write(f"[127.0.0.1]:{port} {(self.root_directory / 'etc/ssh/ssh_host_ed25519_key.pub').read_text()}")
        options = [
            f"IdentityFile={key_path}",
            "IdentitiesOnly=yes",
            "IdentityAgent=none",
            f"UserKnownHostsFile={known_hosts}",
        ]
        return f"ssh://ann@127.0.0.1:{port}", options

    def _build_command(self, script, *, offline):
        nsenter = ["nsenter", f"--target={self._pid}", "--user", "--mount", "--uts", "--pid"]
        environment = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"QEMU_CPU={self.cpu}", "LANG=C.UTF-8"]
        chroot = ["unshare", *(["--net"] if offline else []), f"--root={self._work_directory / 'root'}"]
        return [*nsenter, "env", "-i", *environment, *chroot, "sh", "-c", script]


def generate_ssh_key(output_directory):
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "ann's $key", "-f", output_directory / "key"], check=True
    )
    return output_directory / "key"


def write_data_shard(project_directory, output_directory):
    with np.load(project_directory / "train.npz") as samples:
        np.savez(output_directory / "Ann's $data.npz", x=samples["x"][:200], y=samples["y"][:200])
    return output_directory / "Ann's $data.npz"


def wait_for_first_updates(project_directory, coordinator_process, *log_paths):
    """Wait until one agent for each of `log_paths` has an accepted update, and return the device names."""

    def get_trained_device_names():
        assert not coordinator_process.poll(), coordinator_process.log.read_text()
        assert not [path.read_text() for path in log_paths if "Error" in path.read_text()]
        time.sleep(0.5)
        with contextlib.suppress(covey.CoveyError):
            names = sorted(device.name for device in covey.status(project_directory).devices if device.updates)
            return names if len(names) == len(log_paths) else None

    return wait_until(get_trained_device_names, 300)
