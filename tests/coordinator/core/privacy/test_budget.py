"""The noise of a run with a privacy budget, and the durability of the spent budget."""

import itertools
import shutil

import numpy as np
import pytest

from coordinator.core.events import RollBackModel
from coordinator.state.checkpoint import EvaluationRecord
from coordinator.storage.privacy_ledger import LEDGER_FILE
from fleet_protocol.errors import CoveyError
from fleet_protocol.privacy_accounting import compute_epsilon, compute_noise_multiplier
from tests.support.disk_fault_injector import DiskFaultInjector, SimulatedCrash
from tests.support.method_harness import collect_sent_jobs
from tests.support.private_fleet import PRIVACY_BUDGET, PrivateFleet

NOISE_MULTIPLIER = compute_noise_multiplier(8, 4, 1e-5)
EQUAL_DEVICES = [(0, 1)] * 3
NO_MOMENTUM = {"method": {"momentum": 0}}
MODES = {"central": {}, "masked": {"masking": True}, "local": {"local": True}, "both": {"masking": True, "local": True}}
parametrize_mode = pytest.mark.parametrize("mode", MODES)


def run_until_version(fleet, version):
    while fleet.core.state.version < version:
        assert not fleet.core.state.stop_reason and fleet.process_next_event(deadline=1000)
    return fleet


@parametrize_mode
def test_release_has_fresh_noise_of_accounted_scale(mode):
    privacy = PRIVACY_BUDGET | MODES[mode] | {"clip": 0.5}
    first, second = (
        run_until_version(PrivateFleet(privacy, EQUAL_DEVICES, weight_count=20_000, settings_overrides=NO_MOMENTUM), 1)
        for _ in range(2)
    )
    noise_draw_count = 3 if "local" in privacy else 1
    assert first.weights.std() == pytest.approx(NOISE_MULTIPLIER * 0.5 * noise_draw_count**0.5 / 3, rel=0.03)
    assert abs(np.corrcoef(first.weights, second.weights)[0, 1]) < 0.05


@parametrize_mode
@pytest.mark.parametrize("device_count", [3, 10])
def test_run_stops_at_budget(mode, device_count):
    fleet = PrivateFleet(PRIVACY_BUDGET | MODES[mode], [(0, 1 + index**2 / 7) for index in range(device_count)]).run(
        duration_s=500
    )
    assert fleet.core.state.stop_reason == "budget"
    assert 7.9999 < fleet.privacy_state.max_spent_epsilon <= 8
    assert max(device.update_count for device in fleet.core.fleet.devices.values()) == 4


def test_spent_epsilon_matches_release_count():
    fleet = PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES)
    assert fleet.privacy_state.max_spent_epsilon == 0
    for version in (1, 2, 3):
        assert run_until_version(fleet, version).privacy_state.max_spent_epsilon == pytest.approx(
            compute_epsilon(NOISE_MULTIPLIER, version, 1e-5)
        )


def test_rollback_does_not_refund_budget():
    fleet = run_until_version(PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES), 3)
    record = EvaluationRecord(version=0, seconds=0, updates=0, steps=0, bytes_up=0, bytes_down=0)
    fleet.deliver_to_coordinator(RollBackModel(np.zeros(1, np.float32), record))
    assert (fleet.run().core.state.stop_reason, fleet.core.state.version) == ("budget", 3 + 1 + 1)


def test_non_finite_step_does_not_refund_budget():
    fleet = PrivateFleet(
        PRIVACY_BUDGET | {"clip": 1e6}, EQUAL_DEVICES, settings_overrides={"method": {"server_rate": 1e38}}
    )
    fleet.last_checkpoint.arrays["weights"][:] = 1e19
    fleet.run(duration_s=100)
    assert any("not finite" in text for text in fleet.log_messages)
    assert (fleet.core.state.stop_reason, fleet.core.state.update_count) == ("budget", 12)


def test_restored_backup_does_not_refund_budget(tmp_path):
    fleet = run_until_version(PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES, project_directory=tmp_path), 3)
    spent = dict(fleet.privacy_state.spent_by_device)
    fleet.store.__exit__()
    (fleet.store.run_directory / "run.db").write_bytes(b"damaged" * 1000)
    fleet.restart_coordinator()
    assert fleet.core.state.update_count == 0 and fleet.privacy_state.spent_by_device == spent
    assert (fleet.run(duration_s=200).core.state.stop_reason, fleet.core.state.update_count) == ("budget", 3)


def test_run_needs_one_intact_ledger_copy(tmp_path):
    fleet = run_until_version(PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES, project_directory=tmp_path), 2)
    ledger_paths = list(tmp_path.glob(f"{LEDGER_FILE}*"))
    ledger_paths[0].write_bytes(b"")
    assert (
        PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES, project_directory=tmp_path).privacy_state.spent_by_device
        == fleet.privacy_state.spent_by_device
    )
    for path in ledger_paths:
        path.write_bytes(path.read_bytes().replace(b'"a": ', b'"z": '))
    for start_coordinator in (
        fleet.restart_coordinator,
        lambda: PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES, project_directory=tmp_path),
    ):
        with pytest.raises(CoveyError, match="are corrupt, so the spent budget is unknown"):
            start_coordinator()
    for path in ledger_paths:
        path.unlink()
    with pytest.raises(CoveyError, match="is missing"):
        fleet.restart_coordinator()


def test_new_run_gets_only_remaining_budget(tmp_path):
    run_until_version(PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES, project_directory=tmp_path), 3)
    more_releases_fleet = PrivateFleet(
        PRIVACY_BUDGET | {"releases": 8}, EQUAL_DEVICES, project_directory=tmp_path
    ).run()
    assert (more_releases_fleet.core.state.stop_reason, more_releases_fleet.core.state.version) == ("budget", 2)
    assert more_releases_fleet.privacy_state.max_spent_epsilon == pytest.approx(8)
    exhausted_fleet = PrivateFleet(PRIVACY_BUDGET, EQUAL_DEVICES, project_directory=tmp_path).run(duration_s=60)
    assert (exhausted_fleet.core.state.stop_reason, collect_sent_jobs(exhausted_fleet)) == ("budget", {})
    larger_budget_fleet = PrivateFleet(
        PRIVACY_BUDGET | {"epsilon": 16}, EQUAL_DEVICES, project_directory=tmp_path
    ).run()
    assert larger_budget_fleet.core.state.version and 8 < larger_budget_fleet.privacy_state.max_spent_epsilon <= 16


@pytest.mark.parametrize("mode", ["central", "masked", pytest.param("both", marks=pytest.mark.full)])
def test_crash_during_any_write_changes_neither_budget_nor_release(mode, tmp_path, monkeypatch):
    fault_injector = DiskFaultInjector(monkeypatch)
    for crash_index in itertools.count():
        write_counter = itertools.count()
        weights_by_version = {}
        fleet = PrivateFleet(
            PRIVACY_BUDGET | MODES[mode] | {"releases": 1}, EQUAL_DEVICES, project_directory=tmp_path / "p"
        ).run(duration_s=0.9)
        while not fleet.core.state.stop_reason:
            try:
                with fault_injector.inject_faults(
                    lambda write_counter=write_counter, crash_index=crash_index: (
                        SimulatedCrash() if next(write_counter) == crash_index else None
                    )
                ):
                    assert fleet.process_next_event(deadline=200)
            except SimulatedCrash:
                # A release that had not been saved yet must also be repeated exactly.
                weights_by_version.setdefault(fleet.core.state.version, fleet.method_run.weights.copy())
                fleet.simulated_privacy.keyholder_store._db.rollback()  # The key holder may have crashed instead.
                fleet.restart_keyholder()
                fleet.restart_coordinator()
        assert (fleet.core.state.version, fleet.core.state.update_count) == (1, 3)
        assert fleet.privacy_state.spent_by_device == dict.fromkeys(
            "abc", pytest.approx(compute_noise_multiplier(8, 1, 1e-5) ** -2)
        )
        assert weights_by_version.get(1, fleet.weights) == fleet.weights
        fleet.store.__exit__()
        shutil.rmtree(tmp_path / "p")
        if not weights_by_version:
            break
    assert {"before COMMIT", "after COMMIT"} <= set(fault_injector.fault_counts) and crash_index > 30
