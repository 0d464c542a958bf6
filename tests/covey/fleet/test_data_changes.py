"""Tests that `[fleet]` replaces the devices' data, and that the agents detect the change."""

import logging

import numpy as np
import pytest

import covey
from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.project import Project
from covey.fleet.cast import build_fleet
from edge_agent.training.procedures import LOADED_PROCEDURES, TrainingProcedure, run_supervised_steps
from fleet_protocol.errors import CoveyError
from tests.support.processes import needs_mosquitto

TWO_DEVICES = {
    "method.name": "fedasync",
    "fleet.devices": 2,
    "fleet.step_seconds": 0.2,
    "split.kind": "iid",
    "training.steps": 5,
    "stop.accuracy": None,
    "stop.seconds": 9.9,
}


def build_test_fleet(project, **fleet):
    return build_fleet(Project.load(project, TWO_DEVICES | {f"fleet.{key}": value for key, value in fleet.items()}))


@pytest.fixture
def received_updates(monkeypatch):
    """Record each update's device and era, and the device's era at the coordinator when the update arrived."""
    updates = []
    add_update = Aggregator.add_update

    def record_update(self, update, statistics):
        updates.append((update.device, update.era, self.run.fleet.devices[update.device].era))
        return add_update(self, update, statistics)

    monkeypatch.setattr(Aggregator, "add_update", record_update)
    return updates


def get_update_eras(name, received_updates):
    return [era for device, era, _ in received_updates if device == name]


def test_phases_partition_classes_and_keep_every_sample(digits):
    fleet = build_test_fleet(digits, changes_at=[1, 2])
    for device in fleet.devices:
        phases = [device.load_samples(phase) for phase in range(3)]
        assert [set(samples.y) for samples in phases] == [{0, 1, 2, 3}, {4, 5, 6}, {7, 8, 9}]
        assert sum(map(len, phases)) == len(device.data)
    assert set(fleet.in_phase(fleet.pooled_samples, 1).y) == {4, 5, 6}


@pytest.mark.parametrize("change", ["permute", "rotation", "noise", "labels"])
def test_domain_shift_is_same_for_devices_and_other_samples(digits, change):
    fleet = build_test_fleet(digits, changes_at=[1, 2], change=change)
    for device in fleet.devices:
        original = device.data.load_samples()
        phases = [device.load_samples(phase) for phase in range(3)]
        assert np.array_equal(phases[0].x, original.x) and np.array_equal(phases[0].y, original.y)
        assert len({samples.x.tobytes() + samples.y.tobytes() for samples in phases}) == 3
        assert np.array_equal(phases[2].x, fleet.in_phase(original, 2).x)
        assert (phases[2].y != original.y).mean() == (change == "labels")
        if change == "noise":
            assert np.std(phases[2].x - original.x) == pytest.approx(np.std(original.x), rel=0.05)
        else:
            assert np.array_equal(*(np.sort(samples.x.reshape(len(original), -1)) for samples in (original, phases[2])))


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"changes_at": [5, 2]}, "must come after the one before"),
        ({"changes_at": [5], "changes_at_steps": [5]}, "not both"),
        ({"changes_at": list(range(1, 11))}, "10 classes, too few for 11 phases"),
        ({"changes_at": [5], "change": "files"}, "each of the 2 phases, and has 0"),
        ({"group": [{"change": "files"}, {}]}, "not a group"),
        ({"changes_at": [1, 2, 3, 4], "change": "rotation"}, "four quarter turns"),
    ],
)
def test_invalid_data_change_is_rejected(digits, fleet, message):
    with pytest.raises(CoveyError, match=message):
        build_test_fleet(digits, **fleet)


def test_update_has_era_of_data_at_job_start(digits, received_updates, monkeypatch):
    trained_ranges = []

    def record_training(trainer, samples, plan, context):
        trained_ranges.append((context.era, samples.y.min(), samples.y.max()))
        return run_supervised_steps(trainer, samples, plan, context)

    monkeypatch.setitem(LOADED_PROCEDURES, "supervised", TrainingProcedure(record_training))
    groups = [{"name": "changing", "changes_at": [2.5, 6.5]}, {"name": "steady"}]
    covey.simulate(digits, overrides=TWO_DEVICES | {"fleet.group": groups})
    # Jobs take a second, so the third and the seventh are in progress at the changes.
    assert get_update_eras("changing-1", received_updates) == [0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert get_update_eras("steady-2", received_updates) == [0] * 9
    assert all(era == device_era for _, era, device_era in received_updates)
    assert set(trained_ranges) == {(0, 0, 3), (1, 4, 6), (2, 7, 9), (0, 0, 9)}


def test_step_count_triggers_data_change(digits, received_updates):
    covey.simulate(digits, overrides=TWO_DEVICES | {"fleet.changes_at_steps": [40], "fleet.change": "permute"})
    # Eight updates make 40 steps, and by then the other device may have begun one more job.
    assert [era for _, era, _ in received_updates].count(0) in (8, 9) and len(received_updates) == 18


def test_device_without_samples_skips_phase(digits, tmp_path, received_updates):
    pool = build_test_fleet(digits).pooled_samples
    data_directory = tmp_path / "devices"
    data_directory.mkdir()
    for name, classes in {"all": range(10), "early": [0, 9], "late": [5]}.items():
        rows = np.isin(pool.y, classes)
        np.savez(data_directory / f"{name}.npz", x=pool.x[rows], y=pool.y[rows])
    overrides = {"fleet.devices": 3, "fleet.changes_at": [2.5, 6.5]}
    covey.simulate(digits, data_directory, overrides=TWO_DEVICES | overrides)
    assert (
        get_update_eras("early", received_updates) == [0, 0, 0, 1, 1, 1]
        and get_update_eras("late", received_updates) == [0] * 4
    )
    assert len(get_update_eras("all", received_updates)) == 9


@pytest.fixture
def phase_directory(digits, tmp_path):
    """Return a directory in which `stays` has data in all three phases, and `pauses` has none in the second."""
    pool = build_test_fleet(digits).pooled_samples
    for number, path in enumerate(["8/stays", "8/pauses", "9/stays", "10/stays", "10/pauses"]):
        file = tmp_path / "phases" / f"{path}.npz"
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, x=pool.x[number::5], y=pool.y[number::5])
    return tmp_path / "phases"


def test_phases_are_read_from_files(digits, phase_directory, received_updates):
    covey.simulate(
        digits, phase_directory, overrides=TWO_DEVICES | {"fleet.changes_at": [2.5, 6.5], "fleet.change": "files"}
    )
    assert get_update_eras("stays", received_updates) == [0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert get_update_eras("pauses", received_updates) == [0, 0, 0, 1, 1, 1]


def test_comparison_applies_data_changes(digits, phase_directory, received_updates):
    overrides = {"fleet.changes_at": [2.5, 6.5], "fleet.change": "files"}
    covey.compare(digits, ["fedasync"], data_dir=phase_directory, seeds=1, jobs=1, overrides=TWO_DEVICES | overrides)
    assert get_update_eras("stays", received_updates) == [0, 0, 0, 1, 1, 1, 1, 2, 2]


def test_run_fails_when_no_device_has_data(digits, phase_directory):
    (phase_directory / "10/stays.npz").rename(phase_directory / "10/late.npz")
    (phase_directory / "10/pauses.npz").unlink()
    groups = [{"changes_at_steps": [10, 10_000]}, {"count": 2, "changes_at_steps": [10, 20]}]
    overrides = {"fleet.change": "files", "fleet.group": groups, "fleet.devices": 3, "stop.versions": 1000}
    with pytest.raises(CoveyError, match="No device has data in its current phase"):
        covey.simulate(digits, phase_directory, overrides=TWO_DEVICES | overrides | {"stop.seconds": None})


@needs_mosquitto
def test_real_agents_detect_new_data_and_keep_era_across_crash(digits, phase_directory, received_updates, caplog):
    groups = [{"changes_at": [0.5, 5]}, {"changes_at_steps": [10], "crashes_at": [3.5], "restart_seconds": 0.1}]
    overrides = {"fleet.change": "files", "fleet.group": groups, "fleet.step_seconds": 0.02, "stop.seconds": 11}
    original_files = {file: file.read_bytes() for file in phase_directory.rglob("*.npz")}
    summaries = []
    with caplog.at_level(logging.INFO, "covey"):
        covey.emulate(digits, phase_directory, overrides=TWO_DEVICES | overrides, watch=summaries.append)
    for name in ("pauses", "stays"):
        eras = get_update_eras(name, received_updates)
        assert eras == sorted(eras) and set(eras) == {0, 1}
        assert caplog.text.count(f"{name}'s data has been mostly replaced; its era 1 begins") == 1
    assert all(era <= device_era for _, era, device_era in received_updates)
    assert "unavailable" in {
        device.state for summary in summaries for device in summary.devices if device.name == "pauses"
    }
    assert original_files == {file: file.read_bytes() for file in phase_directory.rglob("*.npz")}
