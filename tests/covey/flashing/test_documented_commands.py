"""Tests the three commands at the top of docs/how-to/flash-boards.md, and flashing from an installed copy of Covey."""

import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import pytest

from covey.flashing.agent_wheel import build_agent_wheel
from tests.covey.flashing.boot_partitions import make_boot_partition
from tests.covey.flashing.emulated_boards import wait_for_first_updates, write_data_shard
from tests.integration.test_installation import install_in_new_environment, repository, run_checked, wheel  # noqa: F401
from tests.support.processes import LIBRARY_DIRECTORY, needs_mosquitto, run_command

BOARDS_PAGE = Path(__file__).parents[3] / "docs/how-to/flash-boards.md"


@needs_mosquitto
def test_documented_commands_produce_accepted_update(tmp_path, monkeypatch, start, children):
    """The agent runs from the card's wheel, bundle and data, with this environment's libraries."""
    monkeypatch.chdir(tmp_path)
    lines = re.search(r"```sh\n(.*?)```", BOARDS_PAGE.read_text(), re.S)[1].replace("/media/me/", "").splitlines()
    init_arguments, flash_arguments, run_arguments = (shlex.split(line)[1:] for line in lines)
    assert run_command(*init_arguments, "--set", "broker.address=127.0.0.1").returncode == 0
    project = tmp_path / init_arguments[1]
    installer = make_boot_partition(tmp_path / "bootfs", "trixie-imager") / "covey"
    write_data_shard(project, tmp_path).rename("kitchen.npz")
    output = run_command(*flash_arguments).stdout
    assert output.startswith("Flashed bootfs (cloud-init):")
    assert "Eject the card" in output
    coordinator = start(*run_arguments)

    (agent_wheel,) = installer.glob("wheels/covey-*.whl")
    zipfile.ZipFile(agent_wheel).extractall("library")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "library"), str(LIBRARY_DIRECTORY)]))
    command = [sys.executable, "-S", "-m", "edge_agent", "run", f"{installer}/secrets/device.bundle", "--stay"]
    run_checked("tar", "--extract", "--no-same-owner", "--file", installer / "files.tar", "--directory", "library")
    log_path = tmp_path / "agent.log"
    children.start_process([*command, "--data", str(tmp_path / "library/kitchen.npz")], log_path)
    assert wait_for_first_updates(project, coordinator, log_path) == ["kitchen"]


@pytest.mark.full
def test_installed_covey_flashes_its_own_code(wheel, project, tmp_path):  # noqa: F811
    bin_directory = install_in_new_environment(tmp_path / "env", "--no-deps", wheel)
    (site_packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site_packages / "shared.pth").write_text(str(LIBRARY_DIRECTORY))
    (site_packages / "edge_agent/installed_only.py").touch()
    card = make_boot_partition(tmp_path / "boot", "bookworm")
    run_checked(bin_directory / "covey", "flash", project, card, cwd=tmp_path)
    (flashed_wheel,) = card.glob("covey/wheels/covey-*.whl")
    names = [set(zipfile.ZipFile(file).namelist()) for file in (flashed_wheel, build_agent_wheel(tmp_path))]
    assert "edge_agent/installed_only.py" in names[0] - names[1]
    assert (card / "covey/first-boot.sh").is_file()
    print(f"the installer has {sum(file.stat().st_size for file in card.glob('covey/**/*')) / 1e6:.0f} MB")
