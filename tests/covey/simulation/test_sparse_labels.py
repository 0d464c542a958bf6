"""Tests the commands on data in which nine labels of ten are -100."""

import numpy as np
import pytest

import covey


@pytest.fixture
def project(digits):
    with np.load(digits / "train.npz") as arrays:
        x = arrays["x"]
        y = arrays["y"]
    np.savez(digits / "train.npz", x=x[:1400], y=np.where(np.arange(1400) % 10, -100, y[:1400]))
    return digits


@pytest.mark.parametrize("command", [covey.simulate, pytest.param(covey.emulate, marks=pytest.mark.full)])
def test_fleet_trains_on_the_labelled_samples(project, command):
    summary = command(project, overrides={"fleet.devices": 2, "training.batch_size": 8, "stop.versions": 40})
    assert [device.problem for device in summary.devices] == [None, None]
    assert sum(device.samples for device in summary.devices) == 140
    assert summary.accuracy > 0.7


def test_check_reports_the_ignored_labels(project):
    findings = covey.check(project, overrides={"training.batch_size": 8})
    assert (sum(findings.data.classes.values()), findings.data.skipped) == (140, {"ignored labels": 1260})
    assert findings.training.loss_falls
