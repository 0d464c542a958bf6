"""Builds boot partitions and images modelled on Raspberry Pi OS, with and without Raspberry Pi Imager's settings."""

import gzip
import os
import shutil
import struct
import subprocess

import pytest

needs_mtools = pytest.mark.skipif(not shutil.which("mcopy"), reason="needs the Debian package mtools")
needs_shellcheck = pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs the Debian package shellcheck")

BOOT_PARTITION_OFFSET_BYTES = 1 << 20
ROOT_PARTITION_CONTENT = bytes(range(256)) * 4096 + bytes(3 << 20)
PASSWORD_HASH = "$5$salt$only.the.shape.of.a.hash"

_CMDLINE = "console=serial0,115200 console=tty1 root=PARTUUID=0b0a0d01-02 rootfstype=ext4 fsck.repair=yes rootwait"
_BOOKWORM_CMDLINE = f"{_CMDLINE} quiet init=/usr/lib/raspberrypi-sys-mods/firstboot"
_TRIXIE_CMDLINE = f"{_CMDLINE} resize"
_COUNTRY_PARAMETER = "cfg80211.ieee80211_regdom=DE"
_FIRSTRUN_PARAMETERS = (
    "systemd.run=/boot/firstrun.sh systemd.run_success_action=reboot systemd.unit=kernel-command-line.target"
)

_IMAGER_SCRIPT = """#!/bin/bash

set +e

if [ -f /usr/lib/raspberrypi-sys-mods/imager_custom ]; then
   /usr/lib/raspberrypi-sys-mods/imager_custom set_hostname kitchen
else
   echo kitchen >/etc/hostname
fi
touch /etc/imager-has-run
rm -f /boot/firstrun.sh
sed -i 's| systemd.run.*||g' /boot/cmdline.txt
exit 0
"""
_IMAGER_USER_DATA = f"""#cloud-config
hostname: kitchen
manage_etc_hosts: true
packages:
- avahi-daemon
# A user's comment.
users:
- name: ann
  shell: /bin/bash
  lock_passwd: false
  passwd: "{PASSWORD_HASH}"
runcmd:
  - [ sh, -c, "echo 'Imager was here'" ]
"""
_CLOUD_INIT_FILES = {
    "meta-data": "dsmode: local\ninstance_id: rpios-image\n",
    "network-config": "# Nothing but comments.\n",
    "user-data": "#cloud-config\n\n# Nothing but comments, such as:\n#hostname: raspberrypi\n#bootcmd:\n",
}

BOOT_FILES_BY_VARIANT = {
    "bookworm": {"cmdline.txt": f"{_BOOKWORM_CMDLINE}\n"},
    "bookworm-imager": {
        "cmdline.txt": f"{_BOOKWORM_CMDLINE} {_COUNTRY_PARAMETER} {_FIRSTRUN_PARAMETERS}",
        "firstrun.sh": _IMAGER_SCRIPT,
    },
    "first-trixie": {"cmdline.txt": f"{_TRIXIE_CMDLINE}\n"},
    "trixie": {"cmdline.txt": f"{_TRIXIE_CMDLINE}\n", **_CLOUD_INIT_FILES},
    "trixie-imager": {
        **_CLOUD_INIT_FILES,
        "cmdline.txt": f"{_TRIXIE_CMDLINE} {_COUNTRY_PARAMETER} ds=nocloud;i=rpi-imager-1",
        "meta-data": "instance-id: rpi-imager-1\n",
        "user-data": _IMAGER_USER_DATA,
    },
}


def make_kernel_image(version):
    return gzip.compress(f"\0Linux version {version} (builder)\0".encode(), mtime=0)


def make_boot_partition(directory, variant, file_overrides=None):
    """Write the files of `variant` to `directory`. A value of None in `file_overrides` omits that file."""
    files = {
        "config.txt": "auto_initramfs=1\narm_64bit=1\n",
        "issue.txt": "Raspberry Pi reference 2025-11-24\nGenerated using pi-gen, stage2\n",
        "kernel8.img": make_kernel_image("6.12.47+rpt-rpi-v8"),
        "initramfs8": "an archive",
        "overlays/README": "overlays",
    }
    for name, content in (files | BOOT_FILES_BY_VARIANT[variant] | (file_overrides or {})).items():
        if content is not None:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def read_directory_files(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def make_disk_image(path, boot_directory, boot_size_mb=40):
    boot_sectors = boot_size_mb << 11
    first_sector = BOOT_PARTITION_OFFSET_BYTES // 512
    partition_table = struct.pack("<4xB3xII", 0x0C, first_sector, boot_sectors)
    partition_table += struct.pack("<4xB3xII", 0x83, first_sector + boot_sectors, len(ROOT_PARTITION_CONTENT) // 512)
    with path.open("wb") as file:
        file.write(bytes(446) + partition_table.ljust(64, b"\0") + b"\x55\xaa")
        file.seek(BOOT_PARTITION_OFFSET_BYTES + (boot_size_mb << 20))
        file.write(ROOT_PARTITION_CONTENT)
    _run_mtools("mformat", path, "-F", "-T", boot_sectors, "-h", 64, "-s", 32, "-c", 1, "-v", "bootfs", "::")
    _run_mtools("mcopy", path, "-s", *boot_directory.iterdir(), "::/")
    return path


def extract_boot_partition(image_path, output_directory):
    output_directory.mkdir()
    _run_mtools("mcopy", image_path, "-s", "::/*", output_directory)
    return output_directory


def _run_mtools(program, image_path, *arguments):
    command = [program, "-i", f"{image_path}@@{BOOT_PARTITION_OFFSET_BYTES}", *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"MTOOLS_SKIP_CHECK": "1"})
