"""Tests fault injection in an emulated fleet, and the default method's defences against Byzantine devices."""

import shutil
from typing import get_args

import numpy as np
import pytest

import covey
from coordinator.config.fleet_settings import FaultMode
from coordinator.project import Project
from covey.fault_injection import FAULT_MODES, FaultInjector
from covey.fleet.cast import build_fleet
from fleet_protocol.errors import CoveyError
from scripts.benchmarks.simulated.simulator import open_simulator, run_until_stopped
from tests.support.processes import needs_mosquitto

FLEET_OVERRIDES = {
    "fleet.devices": 10,
    "fleet.step_seconds": 0.05,
    "fleet.latency_ms": 20,
    "fleet.misbehaving_share": 0.1,
    "split.kind": "dirichlet",
    "split.alpha": 1.0,
    "stop.accuracy": None,
    "stop.seconds": 50,
    "evaluation.every_seconds": 25,
}


@pytest.fixture(scope="module")
def project(digits_template, tmp_path_factory):
    return shutil.copytree(digits_template, tmp_path_factory.mktemp("byzantine") / "project")


def simulate_core(project, fault_modes=(), data_dir=None, **settings):
    with open_simulator(project, FLEET_OVERRIDES | {"fleet.misbehaves": fault_modes} | settings, data_dir) as simulator:
        return run_until_stopped(simulator).core


def list_anomalous_devices(core):
    return [name for name, device in core.fleet.devices.items() if "distrust" in device.builtin_notes]


@pytest.fixture(scope="module")
def baseline_state(project):
    return simulate_core(project).state


@pytest.mark.parametrize("fault_modes", get_args(FaultMode))
def test_one_byzantine_device_in_ten_costs_default_at_most_two_points(project, baseline_state, fault_modes):
    core = simulate_core(project, fault_modes)
    assert core.state.last_evaluation.accuracy >= baseline_state.last_evaluation.accuracy - 0.02 > 0.9
    assert core.state.version == pytest.approx(baseline_state.version, abs=3)
    assert list_anomalous_devices(core) in ([["device-01"]] if fault_modes == "worst" else [[], ["device-01"]])


@pytest.mark.parametrize("fault_modes", ["worst", "stale-base"])
def test_one_byzantine_device_degrades_fedavg(project, fault_modes):
    settings = {"method.name": "fedavg", "training.steps": 20, "stop.seconds": 20}
    assert simulate_core(project, [fault_modes, "many-samples"], **settings).state.last_evaluation.accuracy < 0.85


def simulate_first_device(project, fault_modes):
    settings = {"method.name": "fedavg", "training.steps": 20, "stop.versions": 1, "fleet.exaggeration": 4}
    return simulate_core(project, fault_modes, **settings).fleet.devices["device-01"]


def test_falsified_fields_reach_coordinator(project):
    honest = simulate_first_device(project, [])
    byzantine = simulate_first_device(project, ["many-samples", "high-loss", "few-steps", "many-seconds"])
    assert (byzantine.sample_count, byzantine.loss, byzantine.step_s) == pytest.approx(
        (4 * honest.sample_count, 4 * honest.loss, 16 * 0.05)
    )


def test_update_with_future_base_version_is_rejected(project):
    assert "lies in the future" in simulate_first_device(project, "wrong-base").last_error


def test_falsified_speed_does_not_set_round_duration_of_two_devices(project):
    core = simulate_core(project, "few-seconds", **{"fleet.devices": 2, "stop.seconds": 20})
    assert core.fleet.devices["device-2"].job_s == pytest.approx(20 * 0.05, abs=0.1)


def test_late_device_with_unseen_classes_is_learned_despite_byzantine_device(project, tmp_path):
    with np.load(project / "train.npz") as train:
        x = train["x"]
        y = train["y"]
    for number in range(10):
        rows = np.flatnonzero(y < 8)[number::9] if number < 9 else np.flatnonzero(y >= 8)
        np.savez(tmp_path / f"device-{number}.npz", x=x[rows], y=y[rows])
    groups = {"fleet.group": [{"count": 9}, {"joins_at": 50, "misbehaves": []}], "stop.seconds": 90}
    core = simulate_core(project, "worst", tmp_path, **groups)
    assert list_anomalous_devices(core) == ["device-0"]
    assert min(core.state.last_evaluation.recalls[8:]) > 0.8


def test_evenly_spaced_share_of_group_runs_faulty_agent(project):
    settings = {"fleet.misbehaves": ["scaled", "sign-flip"], "fleet.misbehaving_share": 0.2, "fleet.exaggeration": 3}
    devices = build_fleet(Project.load(project, FLEET_OVERRIDES | settings)).devices
    modules = [device.build_agent_command("python")[2:] for device in devices]
    assert modules == [["covey.faulty_agent", "scaled,sign-flip:3"], *[["edge_agent"]] * 4] * 2


def test_injector_supports_every_configurable_mode():
    assert set(get_args(FaultMode)) == FAULT_MODES


@pytest.mark.parametrize("spec", ["", "rude:2", "scaled:much", "scaled:0", "scaled:inf"])
def test_invalid_fault_spec_error_lists_modes(spec):
    with pytest.raises(CoveyError, match="label-flip"):
        FaultInjector(spec)


@pytest.mark.full
@needs_mosquitto
def test_default_method_learns_with_real_byzantine_agent(digits):
    groups = [{"name": "byzantine", "misbehaves": "worst"}, {"count": 5}]
    summary = covey.emulate(digits, overrides={"fleet.group": groups, "stop.accuracy": 0.9, "stop.seconds": 120})
    byzantine, *others = sorted(summary.devices, key=lambda device: device.name)
    assert summary.stopped_by == "accuracy"
    assert byzantine.updates and byzantine.samples > 10 * max(device.samples for device in others)


def test_no_honest_device_is_flagged_after_convergence(tmp_path):
    with open_simulator(covey.init(tmp_path, "table"), {"fleet.devices": 10, "stop.accuracy": None}) as simulator:
        assert not list_anomalous_devices(run_until_stopped(simulator).core)


def test_masking_prevents_detection_of_byzantine_device(project):
    masked = {"privacy.masking": True, "stop.seconds": 20}
    honest = simulate_core(project, **masked)
    byzantine = simulate_core(project, "worst", **masked)
    assert byzantine.state.last_evaluation.accuracy < honest.state.last_evaluation.accuracy - 0.1 > 0.7
    assert not list_anomalous_devices(byzantine)
