"""The contract of every method that trains one global model, with its default options."""

import json
import shutil

import numpy as np
import pytest

import covey
from coordinator.methods.registry import GLOBAL_MODEL_PRESETS
from coordinator.state.builtin_keys import ARRAY_KEYS, DEVICE_NOTE_KEYS, RUN_NOTE_KEYS, TABLE_KEYS
from coordinator.storage.recovery import recover_checkpoint
from coordinator.subprocesses import ProcessGroup
from model_runtime.spec import TensorSpec
from tests.coordinator.methods.fleet_operations import (
    add_limited_device,
    roll_back_to_initial_weights,
    run_until_update_count,
    stop_saving_checkpoints,
)
from tests.support.method_harness import create_quadratic_fleet, measure_mean_weight
from tests.support.processes import BIN_DIRECTORY, needs_mosquitto, start_broker
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum

for_each_method = pytest.mark.parametrize("method", GLOBAL_MODEL_PRESETS)

OPTIMUM = 0.3
"""The adaptive server optimisers move a weight by about 0.01 per step, so this is close to the initial weight."""
UNEQUAL_SPEED_DEVICES = [(OPTIMUM, 1), (OPTIMUM, 1.3), (OPTIMUM, 3)]


def has_converged(fleet, optimum=OPTIMUM, timeout_s=600):
    """Run `fleet`, and return whether its weights stay within `OPTIMUM / 10` of `optimum` for ten seconds."""
    converged_s = 0
    for _ in range(timeout_s):
        max_error = np.abs(fleet.run(duration_s=1).weights - optimum).max()
        converged_s = converged_s + 1 if max_error < OPTIMUM / 10 else 0
        if converged_s == 10:
            return True
    return False


@pytest.mark.parametrize("device_count", [1, 5, pytest.param(100, marks=pytest.mark.full)])
@for_each_method
def test_method_converges_to_optimum(method, device_count):
    devices = [(OPTIMUM, 1 + 3 * index / device_count) for index in range(device_count)]
    assert has_converged(create_quadratic_fleet(method, devices))


HETEROGENEOUS_DEVICES = [(0.0, 10, 1), (0.3, 30, 2), (0.9, 60, 4)]
"""Each device's optimum, sample count and job duration in seconds. Weighting by update rate would give 0.21."""
SAMPLE_WEIGHTED_OPTIMUM = (0.0 * 10 + 0.3 * 30 + 0.9 * 60) / 100
UNIFORM_OPTIMUM = (0.0 + 0.3 + 0.9) / 3
MEDIAN_OPTIMUM = 0.3
FIXED_POINTS = {
    **dict.fromkeys(["fedavg", "fedavgm", "fedprox", "fedadam", "fedyogi", "fednova"], SAMPLE_WEIGHTED_OPTIMUM),
    **dict.fromkeys(["scaffold", "scaffold-async", "feddc", "flexible", "fedfix"], SAMPLE_WEIGHTED_OPTIMUM),
    "ca2fl": UNIFORM_OPTIMUM,
    "median": MEDIAN_OPTIMUM,
    "trimmed-mean": MEDIAN_OPTIMUM,
}
"""The minimum of each paper's objective. The other methods do not correct for device speed or selection."""


@pytest.mark.parametrize("method", FIXED_POINTS)
def test_method_converges_to_minimum_of_its_objective(method):
    # With one local step, every delta is proportional to a gradient, so client drift does not move the fixed point.
    settings_overrides = {"fleet": {"wait_for": len(HETEROGENEOUS_DEVICES)}}
    fleet = create_quadratic_fleet(method, [], step_count=1, learning_rate=0.05, settings_overrides=settings_overrides)
    for index, (optimum, sample_count, job_duration_s) in enumerate(HETEROGENEOUS_DEVICES):
        fleet.add_device(str(index), make_samples_with_optimum(optimum, sample_count), job_duration_s)
    fleet.run(duration_s=600)
    assert measure_mean_weight(fleet, 40) == pytest.approx(FIXED_POINTS[method], abs=0.01)


@for_each_method
def test_builtin_parts_store_only_reserved_keys(method):
    run = create_quadratic_fleet(method, UNEQUAL_SPEED_DEVICES).run(duration_s=10.2).method_run
    mappings = [(run.builtin_notes, RUN_NOTE_KEYS), (run.builtin_arrays, ARRAY_KEYS), (run.tables, TABLE_KEYS)]
    mappings += [(device.builtin_notes, DEVICE_NOTE_KEYS) for device in run.fleet.devices.values()]
    assert [key for mapping, registry in mappings for key in mapping if key not in registry] == []
    assert not any([run.notes, run.memory, *(device.notes for device in run.fleet.devices.values())])


@for_each_method
def test_state_survives_restart(method, tmp_path):
    def snapshot_state(checkpoint):
        arrays = {name: array.tolist() for name, array in checkpoint.arrays.items()}
        arrays |= {name: vector.load_vector().tolist() for name, vector in checkpoint.per_device_vectors.items()}
        return json.dumps([arrays, checkpoint.state.builtin_notes], sort_keys=True), list(checkpoint.state.buffer)

    fleet = create_quadratic_fleet(method, UNEQUAL_SPEED_DEVICES, run_directory=tmp_path)
    for update_count in (1, 2, 7, 8, 15):
        run_until_update_count(fleet, update_count)
        expected_state = snapshot_state(fleet.core.create_checkpoint())
        device_notes = sorted(json.dumps(device.builtin_notes) for device in fleet.core.fleet.devices.values())
        stored_checkpoint = recover_checkpoint(fleet.store)
        assert snapshot_state(stored_checkpoint) == expected_state
        assert sorted(json.dumps(device.builtin_notes) for device in stored_checkpoint.devices) == device_notes
        fleet.restart_coordinator()
    stop_saving_checkpoints(fleet)
    assert has_converged(fleet)
    assert fleet.core.state.update_count == list(fleet.update_acks.values()).count(None)


@for_each_method
def test_method_converges_after_rollback(method):
    fleet = create_quadratic_fleet(method, UNEQUAL_SPEED_DEVICES).run(duration_s=10.2)
    roll_back_to_initial_weights(fleet)
    assert not [name for name in fleet.last_checkpoint.arrays if name.startswith("memory/")]
    assert not [name for name in fleet.last_checkpoint.per_device_vectors if name.startswith("tables/")]
    assert has_converged(fleet)


@for_each_method
def test_method_converges_after_reconnection_and_exclusion(method):
    membership = {"departs_after_seconds": 20, "departs_after_rounds": 3}
    fleet = create_quadratic_fleet(
        method, [*UNEQUAL_SPEED_DEVICES, (-2 * OPTIMUM, 1)], settings_overrides={"membership": membership}
    )
    fleet.run(duration_s=7.3)
    fleet.disconnect_device("3", send_last_will=False)
    fleet.disconnect_device("2")
    fleet.run(duration_s=10).reconnect_device("2")
    assert has_converged(fleet)
    devices = fleet.run(duration_s=60).core.fleet.devices.values()
    assert [device.name for device in devices if device.is_excluded] == ["3"]


@for_each_method
def test_method_converges_with_partial_jobs_partial_models_and_compression(method):
    layers = (TensorSpec(name="first.weight", shape=(2,)), TensorSpec(name="last.weight", shape=(2,)))
    sections = {"training": {"deadline_seconds": 1.5}, "compression": {"upload": "quantised", "download": "patch"}}
    fleet = create_quadratic_fleet(
        method,
        UNEQUAL_SPEED_DEVICES,
        settings_overrides=sections,
        spec=make_quadratic_spec().model_copy(update={"trainable": layers}),
    )
    add_limited_device(fleet, "small", make_samples_with_optimum(OPTIMUM), max_weights=2, job_duration_s=1.1)
    assert has_converged(fleet)
    devices = fleet.core.fleet.devices
    assert devices["2"].early_stop_reason
    assert devices["small"].update_count


@pytest.fixture(scope="module")
def mqtt_fleet(digits_template, tmp_path_factory):
    """Start a broker, and two agents that serve consecutive runs."""
    directory = tmp_path_factory.mktemp("real")
    project = shutil.copytree(digits_template, directory / "project")
    with ProcessGroup() as processes:
        _, endpoint = start_broker("mosquitto", directory, processes)
        overrides = {"broker.url": endpoint.url, "fleet.wait_for": 2, "stop.accuracy": 0.9, "stop.seconds": 60}
        for name in ("a", "b"):
            bundle = covey.enroll(project, name, directory / f"{name}.bundle", overrides=overrides)
            arguments = [BIN_DIRECTORY / "covey-agent", "run", bundle, "--data", project / "train.npz", "--stay"]
            processes.start_process(list(map(str, arguments)), directory / f"{name}.log")
        yield project, overrides


@needs_mosquitto
@for_each_method
def test_method_learns_digits_over_mqtt(method, mqtt_fleet, one_export):
    project, overrides = mqtt_fleet
    summary = covey.run(project, overrides=overrides | {"method.name": method}, fresh=True)
    assert summary.stopped_by == "accuracy"
    assert all(device.updates and not device.failures_in_a_row for device in summary.devices)


@pytest.mark.full
@pytest.mark.parametrize("device_count", [1, 100])
@for_each_method
def test_method_learns_digits_with_any_fleet_size(method, device_count, digits, one_export):
    overrides = {
        "method.name": method,
        "fleet.devices": device_count,
        "fleet.slowdown": [1, 2, 5],
        "stop.accuracy": 0.7,
    }
    assert covey.simulate(digits, overrides=overrides).stopped_by == "accuracy"
