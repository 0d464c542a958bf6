"""Tests that intact files which the process may not read or write are not treated as corrupt."""

import shutil
import subprocess
import sys

import pytest

import covey
from coordinator.storage.recovery import open_for_writing
from tests.support.file_corruption import zero_file
from tests.support.memory_fleet import MemoryFleet
from tests.support.processes import BIN_DIRECTORY, DROP_DAC_OVERRIDE_PREFIX, build_set_arguments
from tests.support.quadratic_model import make_samples_with_optimum

OPEN_RUN_SCRIPT = (
    "import sys, pathlib; from coordinator.storage.recovery import open_for_writing, recover_checkpoint; "
    "recover_checkpoint(open_for_writing(pathlib.Path(sys.argv[1])))"
)


@pytest.fixture
def killed_run(tmp_path):
    """Return a run's directory as `kill -9` leaves it, with updates newer than its backup, and its update count."""
    (tmp_path / "live").mkdir()
    fleet = MemoryFleet({"method": {"name": "fedasync"}}, run_directory=tmp_path / "live")
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    fleet.run(20)
    assert fleet.last_checkpoint.state.update_count > 10
    with fleet.store:
        yield shutil.copytree(fleet.store.run_directory, tmp_path / "killed"), fleet.last_checkpoint.state.update_count


@pytest.mark.parametrize("mode", [0o000, 0o400], ids=oct)
@pytest.mark.parametrize("name", ["run.db", "run.db-wal", "run.db-shm"])
def test_inaccessible_database_is_not_replaced_by_backup(killed_run, name, mode):
    run_directory, update_count = killed_run
    (run_directory / name).chmod(mode)
    command = [*DROP_DAC_OVERRIDE_PREFIX, sys.executable, "-c", OPEN_RUN_SCRIPT, run_directory]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 or "this user" in result.stderr.splitlines()[-1], result.stderr

    for path in run_directory.glob("run.db*"):
        path.chmod(0o600)
    with open_for_writing(run_directory) as store:
        assert store.read_state().update_count == update_count


def test_corrupt_database_is_kept_when_backup_is_restored(killed_run):
    run_directory, _ = killed_run
    (run_directory / "run.db-wal").unlink()
    for quarantine_number in (1, 2):
        zero_file(run_directory / "run.db")
        corrupt_content = (run_directory / "run.db").read_bytes()
        with open_for_writing(run_directory) as store:
            assert store.read_state().update_count == 0
        assert (run_directory / f"corrupt-{quarantine_number}/run.db").read_bytes() == corrupt_content


def test_agent_trains_with_read_only_state_and_leftover_temporary_files(digits, tmp_path, start, children):
    bundle = covey.enroll(digits, "pi", tmp_path / "pi.bundle")
    state_directory = tmp_path / "state"
    for directory in (state_directory, state_directory / "served"):
        directory.mkdir()
        (directory / ".work.v1.123.tmp").touch()
    for directory in (state_directory, state_directory / "served"):
        directory.chmod(0o500)

    coordinator = start("run", digits, *build_set_arguments(stop__versions=3))
    arguments = ["run", bundle, "--data", digits / "train.npz", "--state", state_directory]
    log_path = tmp_path / "agent.log"
    agent = children.start_process([*DROP_DAC_OVERRIDE_PREFIX, BIN_DIRECTORY / "covey-agent", *arguments], log_path)
    assert agent.wait(120) == 0, log_path.read_text()
    assert coordinator.wait(60) == 0
    assert covey.status(digits).devices[0].updates >= 3
    assert "cannot write" in log_path.read_text()
