"""Overlapping windows of `[data] train` never lie on both sides of the held-out boundary, on any two devices."""

import numpy as np
import pytest

import covey
from coordinator.project import Project
from covey.fleet.cast import build_fleet
from model_runtime.data import DataError
from model_runtime.readers import read_samples
from tests.support.data_files import write_backdated_file

ROW_COUNT = 6000
SETTINGS = '[data]\ntrain = "logs"\nlabel = "y"\nwindow = 20\nstride = 5\n[fleet]\ndevices = 4\n'


def write_project(directory, log_count):
    """Write logs whose only feature is the row number."""
    write_backdated_file(directory / "covey.toml", SETTINGS)
    write_backdated_file(directory / "model.py", "")
    for index, rows in enumerate(np.array_split(np.arange(ROW_COUNT), log_count)):
        write_backdated_file(
            directory / "logs" / f"{index}.csv", "a,y\n" + "".join(f"{row},{'pq'[row // 200 % 2]}\n" for row in rows)
        )
    return directory


def assert_no_row_on_both_sides(devices):
    splits = [samples.split_held_out(0.2) for samples in devices]
    trained = np.concatenate([np.ravel(train.x[:]) for train, _ in splits])
    held_out = np.concatenate([np.ravel(held_out_samples.x[:]) for _, held_out_samples in splits if held_out_samples])
    assert not np.isin(held_out, trained).any()


@pytest.mark.parametrize("log_count", [1, 5])
@pytest.mark.parametrize(
    "overrides", [{}, {"split.shared": 0.2}, {"split.samples_per_device": 500}, {"fleet.changes_at": [5]}]
)
def test_simulated_devices_share_no_row_across_the_boundary(tmp_path, log_count, overrides):
    devices = build_fleet(Project.load(write_project(tmp_path, log_count), overrides)).load_into_memory().devices
    assert_no_row_on_both_sides(
        device.load_samples(phase) for device in devices for phase in range(len(device.phase_shifts) or 1)
    )


@pytest.mark.parametrize("log_count", [1, 5])
def test_partition_files_share_no_row_across_the_boundary(tmp_path, log_count):
    devices = covey.partition(write_project(tmp_path, log_count), tmp_path / "devices")
    assert_no_row_on_both_sides(read_samples(device.file) for device in devices)


def test_large_device_with_lower_held_out_fraction_trains_on_no_held_out_row(tmp_path, monkeypatch):
    monkeypatch.setattr("model_runtime.holdout.MAX_HELD_OUT_COUNT", 50)
    devices = build_fleet(Project.load(write_project(tmp_path, 1), {"split.kind": "quantity"})).devices
    assert_no_row_on_both_sides(device.load_samples() for device in devices)


def test_phase_files_of_a_devices_own_log_share_no_row_across_the_boundary(tmp_path):
    project = Project.load(write_project(tmp_path, 1), {"fleet.changes_at": [5], "fleet.change": "labels"})
    (device,) = build_fleet(project, tmp_path / "logs").devices
    device.write_phase_data(tmp_path, 1)
    assert_no_row_on_both_sides([device.load_samples(), read_samples(tmp_path / f"{device.name}.npz")])


def test_holdout_keys_with_wrong_shape_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(3), y=np.ones(3), holdout_keys=np.ones((4, 2)))
    with pytest.raises(DataError, match="expected two floats for each row of x"):
        read_samples(tmp_path)
