"""Tests recovery after each of the coordinator's state files is zeroed, truncated or deleted."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import covey
from coordinator.provisioning.identity import ProjectIdentity
from coordinator.storage.recovery import open_for_reading
from coordinator.storage.run_store import list_backups
from fleet_protocol.errors import CoveyError, ProtocolError
from fleet_protocol.messages import Job
from scripts.benchmarks.harness import COORDINATOR, ENDLESS
from tests.support.file_corruption import BASIC_CORRUPTIONS, delete_file, truncate_file, zero_file
from tests.support.memory_fleet import MemoryFleet
from tests.support.processes import needs_mosquitto
from tests.support.quadratic_model import make_samples_with_optimum

# Every update adds 0.001 to each weight, so the weights count the updates.
COUNTING_SETTINGS = {
    "method": {"name": "fedbuff", "buffer_size": 2, "server_rate": 2, "exponent": 0},
    "training": {"steps": 1, "learning_rate": 1e-9},
    "compression": {"upload": "exact", "download": "patch"},
}
BACKUP_VERSION = 100
LAST_VERSION = 130


def add_devices(fleet):
    fleet.add_device("a", make_samples_with_optimum(1e6), job_duration_s=1)
    fleet.add_device("b", make_samples_with_optimum(1e6), job_duration_s=7.3)


def count_updates(checkpoint):
    """Return the number of updates that `checkpoint` has applied or buffered."""
    return round(float(checkpoint.arrays["weights"][0]) * 1000) + len(checkpoint.state.buffer)


def resume_fleet(run_directory, settings=COUNTING_SETTINGS):
    fleet = MemoryFleet(settings, weight_count=50)
    fleet.resume_from_directory(run_directory)
    return fleet


@pytest.fixture(scope="module")
def original_fleet(tmp_path_factory):
    """Yield a fleet at `LAST_VERSION` with one buffered update. Its open store has the files that SIGKILL leaves."""
    fleet = MemoryFleet(COUNTING_SETTINGS, weight_count=50, run_directory=tmp_path_factory.mktemp("original"))
    # Without automatic checkpoints, truncating the write-ahead log always loses transactions.
    fleet.store._db.execute("PRAGMA wal_autocheckpoint = 0")
    add_devices(fleet)
    while fleet.core.state.version < LAST_VERSION or not fleet.last_checkpoint.state.buffer:
        fleet.process_next_event()
    yield fleet
    fleet.store.__exit__()


@pytest.fixture
def run_directory(original_fleet, tmp_path):
    return shutil.copytree(original_fleet.store.run_directory, tmp_path / "run")


def assert_one_model_per_version(sent_messages):
    weights_by_version = defaultdict(set)
    for _, message in sent_messages:
        if isinstance(message, Job):
            weights_by_version[message.version].add(message.weights)
    assert [version for version, weights in weights_by_version.items() if len(weights) > 1] == []


@pytest.mark.parametrize("corrupt_file", BASIC_CORRUPTIONS)
def test_run_recovers_from_any_corrupt_file_and_reports_lost_updates(
    original_fleet, run_directory, corrupt_file, tmp_path, caplog
):
    original_update_count = original_fleet.core.state.update_count
    relative_paths = [path.relative_to(run_directory) for path in run_directory.rglob("*") if path.is_file()]
    lost_counts = {}
    for index, relative_path in enumerate(relative_paths):
        corrupt_directory = shutil.copytree(run_directory, tmp_path / str(index))
        corrupt_file(corrupt_directory / relative_path)
        caplog.clear()
        fleet = resume_fleet(corrupt_directory)
        recovered_count = count_updates(fleet.last_checkpoint)
        lost_counts[relative_path.name] = original_update_count - recovered_count
        reported_count = sum(map(int, re.findall(r"Lost: (\d+) updates", caplog.text)))
        assert reported_count == lost_counts[relative_path.name], f"{relative_path}: {caplog.text}"

        add_devices(fleet)
        assert count_updates(fleet.run(duration_s=5).last_checkpoint) >= recovered_count + 3
        assert_one_model_per_version(original_fleet.sent_messages + fleet.sent_messages)
        caplog.clear()
        fleet.restart_coordinator()
        assert not caplog.text, f"{relative_path} was not repaired"
        fleet.store.__exit__()

    assert {"run.db", "run.db-wal", "run.db-shm", f"backup-{BACKUP_VERSION}.db"} < lost_counts.keys()
    # Each version took two updates, and one more update was buffered.
    count_since_backup = 2 * (LAST_VERSION - BACKUP_VERSION) + 1
    assert lost_counts.pop("run.db-wal") == count_since_backup
    assert lost_counts.pop("run.db") in (0, count_since_backup)
    assert max(lost_counts.values()) == 1


def test_corrupt_run_is_read_from_backup(run_directory, caplog):
    zero_file(run_directory / "run.db-wal")
    with open_for_reading(run_directory) as store:
        assert store.read_state().version == BACKUP_VERSION
        assert store.read_served_weights()[0] == pytest.approx(2 * BACKUP_VERSION * 0.001, abs=1e-4)
    assert f"this is its backup, of version {BACKUP_VERSION}" in caplog.text


def test_run_resumes_from_rollback_point_when_recent_weights_are_missing(original_fleet, run_directory, caplog):
    with open_for_reading(run_directory) as store:
        manifest = store.read_manifest()
    for digest in {*manifest.array_digests.values(), *manifest.version_digests.values()}:
        delete_file(run_directory / "weights" / f"{digest}.safetensors")
    fleet = resume_fleet(run_directory)
    restored = manifest.rollback_points[-2].evaluation
    assert count_updates(fleet.last_checkpoint) == restored.updates
    assert fleet.core.state.version == LAST_VERSION + 1
    lost_count = original_fleet.core.state.update_count - restored.updates
    assert f"resuming from version {restored.version}. Lost: {lost_count} updates" in caplog.text


@pytest.mark.parametrize("pattern", ["*.db*", "weights/*"])
def test_unrecoverable_run_suggests_fresh_run_and_keeps_backup(run_directory, pattern):
    for path in run_directory.glob(pattern):
        zero_file(path)
    with pytest.raises(CoveyError, match="covey run --fresh"):
        resume_fleet(run_directory)
    assert list(list_backups(run_directory)) == [BACKUP_VERSION]


def test_version_jump_after_restore_does_not_count_towards_stop_rule(run_directory):
    delete_file(run_directory / "run.db")
    fleet = resume_fleet(run_directory, COUNTING_SETTINGS | {"stop": {"versions": 150}})
    add_devices(fleet)
    fleet.run()
    # The backup is of version 100 and resumes as version 200, with 50 versions left to train.
    assert fleet.core.state.version == 250
    fleet.store.__exit__()


@pytest.mark.parametrize("corrupt_file", BASIC_CORRUPTIONS)
def test_identity_is_restored_from_intact_copy(corrupt_file, tmp_path, caplog):
    project_id = ProjectIdentity(tmp_path).project_id
    for name in ("identity.json", "identity.json.copy", "identity.json"):
        corrupt_file(tmp_path / name)
        assert ProjectIdentity(tmp_path).project_id == project_id
    assert caplog.text.count("restoring it from its copy, with nothing lost") == 2


@pytest.mark.parametrize("corrupt_file", [zero_file, truncate_file])
def test_error_names_corrupt_registry_entry(corrupt_file, digits, tmp_path):
    covey.enroll(digits, "pi", tmp_path / "pi.bundle")
    corrupt_file(digits / ".covey/devices/pi.pub")
    with pytest.raises(ProtocolError, match=r"pi\.pub is corrupt; enrol it again"):
        ProjectIdentity(digits / ".covey").registry.get_public_key("pi")


def train_and_kill_coordinator(harness):
    """Start the coordinator, and kill it once it has accepted four more updates."""
    harness.start_coordinator(ENDLESS)
    accepted_count = harness.read_log("pi").count("accepted")
    harness.wait_until(lambda: harness.read_log("pi").count("accepted") > accepted_count + 3)
    harness.kill(COORDINATOR)


@pytest.fixture
def killed_run_directory(harness):
    """Return the directory of a run whose coordinator was killed while the agent `pi` is still running."""
    harness.start_agent("pi", "--step-seconds", 0.001)
    # Each launch begins with a backup, and the first launch's backup is of a paused run.
    for _ in range(2):
        train_and_kill_coordinator(harness)
    return harness.project / ".covey/runs/0001-fleet"


@pytest.mark.full
def test_run_command_repairs_database_export_and_identity_together(harness, killed_run_directory):
    # The run must not be read before this, because that would move the write-ahead log into the database.
    zero_file(killed_run_directory / "run.db-wal")
    truncate_file(killed_run_directory / "model/train.onnx")
    delete_file(killed_run_directory / "model/manifest.json")
    zero_file(harness.project / ".covey/identity.json")
    harness.start_coordinator(ENDLESS)
    harness.wait_until(lambda: "pi is back" in harness.read_log(COORDINATOR))
    assert harness.wait_for_status(lambda run: run.versions > 103).run == 1
    log = " ".join(harness.read_log(COORDINATOR).split())
    assert re.search(r"Lost: [1-9]\d* updates", log)
    assert "exported model is corrupt" in log
    assert "identity.json is corrupt" in log


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("corrupt_file", BASIC_CORRUPTIONS)
def test_run_command_resumes_after_corruption_of_each_file(harness, killed_run_directory, corrupt_file):
    patterns = ["run.db", "run.db-wal", "run.db-shm", "backup-*", "saved-*", "weights/*"]
    patterns += [f"model/{path.name}" for path in (killed_run_directory / "model").iterdir() if path.suffix != ".log"]
    for pattern in patterns:
        newest_path = max(killed_run_directory.glob(pattern), key=lambda path: path.stat().st_mtime)
        corrupt_file(newest_path)
        train_and_kill_coordinator(harness)
    assert covey.status(harness.project).run == 1
    assert np.isfinite(covey.history(harness.project)[-1].loss)
    covey.export(harness.project, harness.work_directory / "model.onnx")


@needs_mosquitto
@pytest.mark.full
def test_coordinator_stops_cleanly_on_full_disk_and_resumes(exported_digits, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to create a mount namespace")
    command = [sys.executable, "-m", "tests.integration.disk_full_check", exported_digits, tmp_path]
    repository_root = Path(__file__).parents[2]
    result = subprocess.run(["unshare", "--mount", *command], capture_output=True, text=True, cwd=repository_root)
    assert result.returncode == 0, result.stdout + result.stderr
