"""Tests that simulated and emulated devices enforce the same minimum sample count as real ones."""

import numpy as np
import pytest

import covey
from fleet_protocol.errors import CoveyError

FEDAVG = {"method.name": "fedavg", "stop.versions": 2, "stop.accuracy": None}


def write_devices(project, **sample_counts):
    directory = project / "devices"
    directory.mkdir()
    with np.load(project / "train.npz") as pool:
        for name, count in sample_counts.items():
            np.savez(directory / f"{name}.npz", x=pool["x"][:count], y=pool["y"][:count])
    return directory


@pytest.mark.parametrize("function_name", ["simulate", "emulate"])
def test_small_device_sends_nothing_and_blocks_no_round(digits, caplog, function_name):
    summary = getattr(covey, function_name)(digits, write_devices(digits, large=100, tiny=1), overrides=FEDAVG)
    assert {device.name: device.updates for device in summary.devices} == {"large": 2, "tiny": 0}
    assert "1 of 2 devices have too few samples to train (tiny)" in caplog.text


@pytest.mark.parametrize("function_name", ["simulate", "emulate"])
def test_fleet_setting_lowers_the_minimum(digits, function_name):
    summary = getattr(covey, function_name)(
        digits, write_devices(digits, tiny=1), overrides=FEDAVG | {"fleet.min_samples": 1}
    )
    assert summary.devices[0].updates == 2


def test_fleet_of_small_devices_is_rejected(digits):
    with pytest.raises(CoveyError, match=r"No device can train.*\[fleet\] min_samples"):
        covey.simulate(digits, write_devices(digits, a=3, b=15))


def test_run_that_needs_a_score_from_small_devices_is_rejected(digits):
    overrides = {"data.test": None, "stop": {"accuracy": 0.9}}
    with pytest.raises(CoveyError, match="No device holds out enough samples"):
        covey.simulate(digits, write_devices(digits, a=30, b=40), overrides=overrides)
