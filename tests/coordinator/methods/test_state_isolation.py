"""Custom parts and built-in parts cannot overwrite each other's state."""

from dataclasses import replace

import numpy as np
import pytest

from coordinator.methods.registry import PRESETS
from coordinator.methods.state_migration import migrate_method_state
from coordinator.methods.synchronous import FedAvgM
from coordinator.state.builtin_keys import KeyRegistry
from coordinator.state.checkpoint import Checkpoint, RunState
from coordinator.state.fleet import Device, Fleet
from tests.support.method_harness import create_quadratic_fleet, make_vector

DEVICES = [(1, 1), (2, 1.3), (4, 3)]
OVERWRITING_PART = """
import numpy as np

def admit(update, run):
    for key in ("sum", "velocity", "variates", "mean", "square"):
        run.memory[key] = np.full(1, 99, np.float32)
    run.notes |= dict.fromkeys(["beat", "streak", "norms", "variates", "groups", "moment_steps"], "text")
    run.fleet.devices[update.device].notes |= dict.fromkeys(["beat", "sized", "credit", "missed_rounds"], "text")
"""
COUNTING_PART = """
def admit(update, run):
    device = run.fleet.devices[update.device]
    device.notes["count"] = device.notes.get("count", 0) + 1
    run.notes["count"] = run.notes.get("count", 0) + 1
    run.memory["count"] = run.memory.get("count", 0) + 1
"""


def create_method_with_admit_part(method_name, source):
    return {"name": method_name, "admit": "parts.admit", "sources": {"parts.py": source}}


def train_weights(method):
    return create_quadratic_fleet(method, DEVICES).run_until_version(5).weights


@pytest.mark.parametrize("method", ["default", "fedbuff", "fadas", "scaffold-async", "fedcompass"])
def test_custom_part_cannot_overwrite_builtin_state(method):
    assert train_weights(create_method_with_admit_part(method, OVERWRITING_PART)) == train_weights(method)


def test_registered_preset_cannot_overwrite_builtin_state(monkeypatch):
    def clear_state(weights, run):
        run.memory.clear()
        return weights

    class ClearingPreset(FedAvgM):
        def recipe(self):
            return replace(super().recipe(), refine=clear_state)

    monkeypatch.setitem(PRESETS, "clearing", ClearingPreset)
    assert train_weights("clearing") == train_weights("fedavgm")


@pytest.mark.parametrize(("first_key", "second_key"), [("a", "a"), ("a/", "a/b"), ("a_b", "a_"), ("a/", "a/b/")])
def test_overlapping_keys_cannot_both_be_reserved(first_key, second_key):
    registry = KeyRegistry()
    registry.reserve(first_key)
    with pytest.raises(ValueError, match=f"{second_key!r} overlaps .* {first_key!r}"):
        registry.reserve(second_key)


def test_custom_part_receives_keys_from_shared_namespace(tmp_path):
    fleet = create_quadratic_fleet(
        create_method_with_admit_part("fedavgm", COUNTING_PART), [(1, 1)], run_directory=tmp_path
    )
    checkpoint = fleet.run_until_version(3).core.create_checkpoint()
    # Store the custom part's keys in the built-in namespace, as commit 61f7325 did.
    state = checkpoint.state
    state.builtin_notes |= state.custom_notes
    state.custom_notes = {}
    state.has_custom_namespace = False
    device = fleet.core.fleet.devices["0"]
    device.builtin_notes |= device.custom_notes
    device.custom_notes = {}
    arrays = {name.removeprefix("custom-"): array for name, array in checkpoint.arrays.items()}
    fleet.store.save_checkpoint(replace(checkpoint, arrays=arrays, devices=[device]))

    # The second restart must not repeat the migration.
    for version in (5, 7):
        fleet.restart_coordinator()
        run = fleet.run_until_version(version).method_run
        assert run.notes["count"] == run.memory["count"] == run.fleet.devices["0"].notes["count"] == version


def test_run_without_user_parts_gets_no_copy_of_builtin_state():
    state = RunState.model_validate({"token": "0" * 12, "notes": {"streak": 3}})
    device = Device.model_validate({"name": "pi", "samples": 1, "notes": {"beat": 2}})
    checkpoint = Checkpoint(state, {}, {"memory/velocity": make_vector(1)})
    migrated = migrate_method_state(checkpoint, Fleet([device]), has_user_parts=False)
    assert migrated.arrays.keys() == {"memory/velocity"}
    assert migrated.state.custom_notes == device.notes == {}


def test_part_added_to_new_run_gets_no_copy_of_builtin_state():
    stored = Checkpoint.from_initial_weights("0" * 12, make_vector(1))
    stored.state.builtin_notes["streak"] = 3
    stored.arrays["memory/velocity"] = make_vector(1)
    migrated = migrate_method_state(stored, Fleet(), has_user_parts=True)
    assert "custom-memory/velocity" not in migrated.arrays
    assert migrated.state.custom_notes == {}


def test_migration_does_not_copy_unreleased_private_buffers():
    notes = {"buffers": [{"name": "pi/1", "seed": "00"}], "count": 3}
    state = RunState.model_validate({"token": "0" * 12, "notes": notes, "privacy": {"budget": 1.0}})
    arrays = dict.fromkeys(["memory/sum/pi/1", "memory/base/pi/1", "memory/count"], make_vector(1))
    migrated = migrate_method_state(Checkpoint(state, {}, arrays), Fleet(), has_user_parts=True)
    assert migrated.arrays.keys() == {*arrays, "custom-memory/count"}
    assert migrated.state.custom_notes == {"count": 3}
    assert "buffers" in migrated.state.builtin_notes


@pytest.mark.parametrize(
    ("stored_keys", "expected_keys"),
    [
        (["group/2", "group/2/newest"], ["staleness_sum/2", "group/2/newest"]),
        (["public-tables", "mean", "square"], ["public-tables", "student/mean", "student/square"]),
        (["mean", "square"], ["mean", "square"]),
        (["public-tables", "student/mean", "mean"], ["public-tables", "student/mean", "mean"]),
    ],
)
def test_migration_renames_only_colliding_array_keys(stored_keys, expected_keys):
    arrays = {f"memory/{key}": np.array(index) for index, key in enumerate(stored_keys)}
    migrated = migrate_method_state(Checkpoint(RunState(run_id="0" * 12), {}, arrays), Fleet(), has_user_parts=False)
    assert migrated.arrays == {f"memory/{key}": index for index, key in enumerate(expected_keys)}
