"""The methods dual-distill, null-space and fedpr, in fleets whose data distribution changes."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from coordinator.methods.recipe import ClientUpdate
from covey.splits import DistributionShift
from edge_agent.storage.state_store import AgentStateStore
from fleet_protocol.disclosures import LAYER_INPUTS
from fleet_protocol.errors import CoveyError
from model_runtime import subspaces
from tests.coordinator.methods.digits_fleet import DigitsFleet, snapshot_method_state
from tests.coordinator.methods.fleet_operations import (
    add_limited_device,
    roll_back_to_initial_weights,
    stop_saving_checkpoints,
)
from tests.coordinator.methods.prompt_tuning_project import create_prompt_tuning_project
from tests.support.method_harness import collect_sent_jobs
from tests.support.processes import BIN_DIRECTORY, needs_fashion_mnist, needs_mosquitto, start_broker

INPUT_PERMUTATION = DistributionShift(permutation_seed=1)
DEVICE_NAMES = "012"
MAX_FORGETTING_RATIOS = {"null-space": 0.5, "dual-distill": 0.75}
"""Each method's largest allowed forgetting, as a fraction of the default method's."""


class ShiftingDataFleet(DigitsFleet):
    """Three devices whose inputs a test can permute. With `run_directory`, the agents also store their state."""

    def __init__(self, task, method, run_directory=None):
        shards = [task.get_shard(index, len(DEVICE_NAMES)) for index in range(len(DEVICE_NAMES))]
        super().__init__(task, {"name": method}, shards, run_directory)
        if run_directory:
            self.state_directory = run_directory / "agents"
            for name in DEVICE_NAMES:
                self.restart_agent(name)

    def permute_inputs(self, names=DEVICE_NAMES):
        """Permute the devices' inputs. Like a real agent, each device detects this when its next job starts."""
        for name in names:
            core, session_id, samples, job_duration_s = self.agents[name]
            self.agents[name] = (core, session_id, INPUT_PERMUTATION.apply(samples), job_duration_s)
            self.eras[name] += 1
        return self

    def restart_agent(self, name):
        self.client_states[name] = AgentStateStore(self.state_directory / name).load_client_state()
        self.add_device(name, self.agents[name][2])

    def compute_accuracies(self):
        """Return the accuracy on the old data and on the new data."""
        test_sets = self.task.test_samples, INPUT_PERMUTATION.apply(self.task.test_samples)
        return [self.task.model.evaluate(self.weights, test_set).accuracy for test_set in test_sets]

    def get_client_vectors(self, name):
        return self.client_states[name].get_run_vectors(self.core.state.run_id)

    def list_plans(self, name):
        return [job.plan for (device, _), job in collect_sent_jobs(self).items() if device == name]

    def _compute_step_seconds(self, job_duration_s, plan):
        return 0.05


def measure_forgetting(fleet):
    """Permute the inputs at version 20. Return the accuracy lost on the old data and the accuracy on the new data."""
    initial_accuracy, _ = fleet.run_until_version(20).compute_accuracies()
    assert initial_accuracy > 0.9
    old_data_accuracy, new_data_accuracy = fleet.permute_inputs().run_until_version(50).compute_accuracies()
    assert not fleet.core.state.rejected_update_count
    return SimpleNamespace(forgetting=initial_accuracy - old_data_accuracy, new_data_accuracy=new_data_accuracy)


@pytest.fixture(scope="module")
def baseline(task):
    """The result of the default method, which has no protection against forgetting."""
    return measure_forgetting(ShiftingDataFleet(task, "default"))


@pytest.mark.parametrize(("method", "max_accuracy_cost"), [("null-space", 0.03), ("dual-distill", 0.4)])
def test_method_forgets_less_and_learns_new_data(task, baseline, method, max_accuracy_cost):
    result = measure_forgetting(ShiftingDataFleet(task, method))
    assert baseline.forgetting > 0.3
    assert result.forgetting < MAX_FORGETTING_RATIOS[method] * baseline.forgetting
    assert result.new_data_accuracy > baseline.new_data_accuracy - max_accuracy_cost


@pytest.mark.parametrize("method", MAX_FORGETTING_RATIOS)
def test_protection_survives_coordinator_and_agent_restarts(task, baseline, method, tmp_path):
    fleet = ShiftingDataFleet(task, method, tmp_path)
    initial_accuracy, _ = fleet.run_until_version(20).compute_accuracies()
    fleet.permute_inputs()
    # Restart before any device detects the change, before the covariances are uploaded, and after the upload.
    for version in (20, 21, 25):
        method_state = snapshot_method_state(fleet.run_until_version(version))
        client_vectors = {name: fleet.get_client_vectors(name) for name in DEVICE_NAMES}
        fleet.restart_coordinator()
        assert snapshot_method_state(fleet) == method_state
        for name in DEVICE_NAMES:
            fleet.restart_agent(name)
            np.testing.assert_equal(fleet.get_client_vectors(name), client_vectors[name])
    assert all(client_vectors.values())
    stop_saving_checkpoints(fleet)
    old_data_accuracy, _ = fleet.run_until_version(50).compute_accuracies()
    assert initial_accuracy - old_data_accuracy < MAX_FORGETTING_RATIOS[method] * baseline.forgetting


@pytest.fixture(scope="module")
def null_space_plans(task):
    """The plans of a run in which the inputs of device "0" change, and then device "new" joins."""
    fleet = ShiftingDataFleet(task, "null-space").run_until_version(20)
    before_change = [plan for name in DEVICE_NAMES for plan in fleet.list_plans(name)]
    fleet.permute_inputs("0").run_until_version(25).add_device("new", task.train_samples)
    fleet.run_until_version(30)
    by_device = {name: fleet.list_plans(name) for name in fleet.agents}
    return SimpleNamespace(before_change=before_change, by_device=by_device)


def test_null_space_exchanges_no_vectors_before_data_changes(null_space_plans):
    assert not any(plan.returns or plan.attached for plan in null_space_plans.before_change)


def test_covariances_are_uploaded_once(null_space_plans):
    requested_vectors = [plan.returns for plan in null_space_plans.by_device["0"] if plan.returns]
    assert requested_vectors == [{LAYER_INPUTS: 2 * (65 * 66 // 2)}]  # Two layers have 64 inputs and a bias.


def test_bases_are_sent_only_to_changed_and_new_devices(null_space_plans):
    has_bases = [bool(null_space_plans.by_device[name][-1].attached) for name in ("0", "1", "new")]
    assert has_bases == [True, False, True]


def test_projection_raises_step_cost(null_space_plans):
    plans = null_space_plans.by_device
    assert plans["0"][-1].options["cost"] > plans["1"][-1].options["cost"] >= 1


def test_coordinator_projects_delta_trained_without_bases(task):
    fleet = ShiftingDataFleet(task, "null-space").run_until_version(20).permute_inputs("0").run_until_version(25)
    run = fleet.method_run
    combine = fleet.settings.build_recipe().combine
    delta = np.random.default_rng(0).standard_normal(run.weights.size, np.float32)

    def compute_direction(name):
        combine.fold(ClientUpdate(name, 0, 0, 1, 1, 1, 0.0, delta), 1.0, run)
        run.buffer = [SimpleNamespace(offset=0, weight=1.0)]
        return combine.direction(run)

    def compute_output_change(step):
        """Return the mean squared change that `step` causes in the first layer's outputs on the old data."""
        weight, bias = list(run.spec.get_tensor_views(step).values())[:2]
        return np.mean(((task.train_samples.x.reshape(-1, 64) / 8 - 1) @ weight.T + bias) ** 2)

    assert compute_direction("1") == pytest.approx(delta)
    # A random delta is isotropic, so the fraction that survives the projection equals `free_share`.
    assert compute_output_change(compute_direction("0")) / compute_output_change(delta) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("index", "value"), [(0, 2), (1, 1), (0, -1)])
def test_invalid_covariance_is_rejected(task, index, value):
    fleet = ShiftingDataFleet(task, "null-space")

    def get_rejection_reason(covariances):
        update = ClientUpdate("0", 0, 0, 1, 1, 1, 0.0, fleet.weights, returned={LAYER_INPUTS: covariances})
        return fleet.settings.build_recipe().admit(update, fleet.method_run)

    covariances = np.tile(subspaces.pack_lower_triangle(np.eye(65) / 65), 2)
    assert not get_rejection_reason(covariances)
    covariances[index] = value
    assert get_rejection_reason(covariances)


@pytest.mark.parametrize("method", MAX_FORGETTING_RATIOS)
def test_method_learns_after_rollback(task, method):
    fleet = ShiftingDataFleet(task, method).run_until_version(10).permute_inputs().run_until_version(15)
    persistent_keys = {name for name in fleet.method_run.builtin_arrays if name.startswith("lasting/")}
    assert bool(persistent_keys) == (method == "null-space")
    roll_back_to_initial_weights(fleet)
    assert fleet.method_run.builtin_arrays.keys() == persistent_keys
    _, new_data_accuracy = fleet.run_until_version(40).compute_accuracies()
    assert new_data_accuracy > 0.8


@pytest.mark.parametrize("method", MAX_FORGETTING_RATIOS)
def test_last_layer_device_participates(task, baseline, method):
    fleet = ShiftingDataFleet(task, method)
    add_limited_device(fleet, "small", task.train_samples.select_rows(slice(100)), max_weights=700)
    initial_accuracy, _ = fleet.run_until_version(20).compute_accuracies()
    old_data_accuracy, _ = fleet.permute_inputs([*DEVICE_NAMES, "small"]).run_until_version(50).compute_accuracies()
    assert initial_accuracy - old_data_accuracy < MAX_FORGETTING_RATIOS[method] * baseline.forgetting
    assert fleet.list_plans("small")[-1].first_tensor == 2
    assert fleet.core.fleet.devices["small"].update_count > 40


def test_fedpr_rejects_model_without_prompts(digits, one_export):
    with pytest.raises(CoveyError, match="this model has none"):
        covey.simulate(digits, overrides={"method.name": "fedpr"})


@pytest.mark.full
@needs_mosquitto
def test_fedpr_learns_over_mqtt_and_resumes_after_restarts(digits_template, tmp_path, children):
    project = create_prompt_tuning_project(digits_template, tmp_path / "project")
    _, endpoint = start_broker("mosquitto", tmp_path, children)
    overrides = {"broker.url": endpoint.url, "fleet.wait_for": 2, "method.name": "fedpr", "stop.accuracy": None}
    bundles = [covey.enroll(project, name, tmp_path / f"{name}.bundle", overrides=overrides) for name in "ab"]

    def interrupt_at_version_3(summary):
        if summary.versions >= 3:
            signal.raise_signal(signal.SIGINT)

    def run_with_new_agents(version_count, watch=None):
        arguments = ["--data", str(project / "train.npz")]
        agents = [
            children.start_process(
                [str(BIN_DIRECTORY / "covey-agent"), "run", str(bundle), *arguments], bundle.with_suffix(".log")
            )
            for bundle in bundles
        ]
        summary = covey.run(project, overrides=overrides | {"stop.versions": version_count}, watch=watch)
        for agent in agents:
            agent.kill()
            agent.wait()
        return summary

    interrupted = run_with_new_agents(None, interrupt_at_version_3)
    resumed = run_with_new_agents(interrupted.versions + 20)
    assert resumed.run == interrupted.run
    assert resumed.accuracy > 0.75
    for interrupted_device, resumed_device in zip(interrupted.devices, resumed.devices, strict=True):
        assert resumed_device.updates > interrupted_device.updates


@pytest.mark.full
@needs_fashion_mnist
@pytest.mark.parametrize("method", MAX_FORGETTING_RATIOS)
@pytest.mark.parametrize("model", ["model.py", "2nn.py"])
def test_method_learns_fashion_mnist_with_default_options(method, model, tmp_path):
    overrides = {"method.name": method, "model.file": model, "fleet.change": "noise", "fleet.changes_at_steps": 600}
    overrides |= {"stop.accuracy": None, "stop.steps": 2500, "fleet.devices": 4, "split.alpha": 10}
    summary = covey.simulate(covey.init(tmp_path / "project", "fashion-mnist"), overrides=overrides)
    assert summary.accuracy > 0.65
    assert not summary.refused
