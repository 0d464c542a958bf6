"""Control commands that are applied to the checkpoint of a run that no coordinator is serving."""

import numpy as np
import pytest

from coordinator.core.events import RollBackModel, SetPaused
from coordinator.core.offline_commands import apply_offline_command
from coordinator.state.checkpoint import EvaluationRecord
from coordinator.storage.recovery import recover_checkpoint
from tests.support.method_harness import create_quadratic_fleet, make_vector

ROLLBACK = RollBackModel(
    make_vector(0.25), EvaluationRecord(version=1, seconds=1, updates=2, steps=20, bytes_up=0, bytes_down=0, loss=0.5)
)


@pytest.fixture
def fleet(tmp_path):
    """A run of a method that has per-device vectors and attachments, with open jobs."""
    return create_quadratic_fleet("scaffold", [(1, 1), (2, 3)], run_directory=tmp_path).run_until_version(2)


def dump_records(checkpoint):
    return checkpoint.state.model_dump(), [device.model_dump() for device in checkpoint.devices]


def test_pause_changes_only_the_paused_flag(fleet):
    checkpoint = recover_checkpoint(fleet.store)
    state, devices = dump_records(checkpoint)
    paused = apply_offline_command(checkpoint, SetPaused(True))
    assert dump_records(paused) == (state | {"paused": True}, devices)
    assert paused.versions == checkpoint.versions


@pytest.mark.parametrize("command", [SetPaused(True), ROLLBACK], ids=["pause", "rollback"])
def test_command_does_not_modify_its_input(fleet, command):
    checkpoint = recover_checkpoint(fleet.store)
    records = dump_records(checkpoint)
    apply_offline_command(checkpoint, command)
    assert dump_records(checkpoint) == records


def test_offline_rollback_matches_live_rollback(fleet):
    run = fleet.method_run
    run.notes |= {"transient": 1, "lasting/note": 2}
    run.memory |= {"transient": make_vector(1), "lasting/array": make_vector(2)}
    fleet.store.save_checkpoint(fleet.core.create_checkpoint())
    stored = recover_checkpoint(fleet.store)
    assert stored.per_device_vectors and any(device.job for device in stored.devices)

    offline = apply_offline_command(stored, ROLLBACK)
    fleet.core.apply_command(ROLLBACK, fleet.now)
    live = fleet.core.create_checkpoint()

    assert dump_records(offline) == dump_records(live)
    assert offline.state.custom_notes == {"lasting/note": 2}
    np.testing.assert_equal(offline.arrays, live.arrays)
    assert offline.per_device_vectors == live.per_device_vectors == {}
    assert offline.versions[offline.state.version].ref == live.versions[live.state.version].ref
    assert offline.evaluations == live.evaluations
    assert offline.log_entries == live.log_entries
