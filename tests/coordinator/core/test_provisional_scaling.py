"""Training starts with the first devices' feature scaling, and restarts when later devices change that scaling."""

import numpy as np
import pytest

from coordinator.core.evaluation.scheduler import ServingOptions
from coordinator.core.events import DeviceRevoked
from edge_agent.core.events import EvaluateModel, TrainingRequest
from fleet_protocol import tensors
from model_runtime.data import Samples
from model_runtime.scaling import FeatureStatistics
from tests.coordinator.core.test_quorum import TIMEOUT_S, EnrolledFleet


class ScaledFleet(EnrolledFleet):
    """Records the mean of the feature scaling that a device used for each job and each snapshot."""

    def __init__(self, versions=10, fleet_settings=None, **options):
        self.job_means = []
        self.snapshot_means = []
        stop = {"versions": versions} if versions else {}
        super().__init__({"data": {"standardise": True}, "stop": stop, "fleet": fleet_settings or {}}, **options)

    def start_device(self, name, mean, sample_count=100, **options):
        """Add a device whose only feature has this `mean` and a standard deviation of 1."""
        x = mean + np.resize([-1.0, 1.0], sample_count)
        return self.add_device(name, Samples(x, np.ones(sample_count)), **options)

    @property
    def mean(self):
        return self.core.state.scaling.mean[0]

    def _perform_action(self, name, action):
        if isinstance(action, TrainingRequest):
            self.job_means.append((action.job, self.prepared_datasets[name].split.training.scaling.mean[0]))
        elif isinstance(action, EvaluateModel):
            self.snapshot_means.append((action.snapshot, self.prepared_datasets[name].split.training.scaling.mean[0]))
        return super()._perform_action(name, action)


def test_first_device_trains_immediately():
    assert ScaledFleet().start_device("a", 0).run(duration_s=5).get_update_count("a") > 0


def test_late_majority_gets_fleet_scaling_and_whole_run():
    fleet = ScaledFleet().start_device("a", 0).run(duration_s=100).start_device("b", 30).start_device("c", 60).run()
    state = fleet.core.state
    assert (fleet.mean, state.stop_reason) == (30, "versions")
    assert state.version - state.initial_version >= 10


def test_new_scaling_restarts_from_initial_weights(tmp_path):
    fleet = ScaledFleet(run_directory=tmp_path).start_device("a", 0).run(duration_s=100).start_device("b", 30)
    while fleet.mean == 0:
        fleet.process_next_event()
    state, weights = fleet.store.read_served_model()
    assert (state.scaling.mean, weights, fleet.weights) == ((15,), [0], [0])
    assert [point.evaluation.version for point in fleet.store.read_manifest().rollback_points] == [
        state.initial_version
    ]


def test_first_quorum_replaces_similar_minority_scaling():
    assert ScaledFleet().start_device("a", 0).run(duration_s=50).start_device("b", 0.5).run().mean == 0.25


@pytest.mark.parametrize(("late_mean", "expected_mean"), [(0.75, 0), (90, 30)])
def test_device_after_quorum_changes_scaling_only_materially(late_mean, expected_mean):
    fleet = ScaledFleet(versions=None).start_device("a", 0).start_device("b", 0).run(duration_s=20)
    fleet.start_device("c", late_mean).run(duration_s=20)
    assert fleet.mean == expected_mean
    assert fleet.get_update_count("c") > 0


def test_timeout_finalizes_scaling_and_deletes_sums():
    fleet = ScaledFleet(versions=None).start_device("a", 0, job_duration_s=20).run(duration_s=TIMEOUT_S + 30)
    fleet.start_device("b", 30).run(duration_s=10)
    assert (fleet.mean, fleet.core.fleet.devices["a"].feature_moments) == (0, None)
    assert fleet.get_update_count("b") > 0


def test_sums_of_absent_device_survive_restart(tmp_path):
    fleet = ScaledFleet(run_directory=tmp_path).start_device("a", 0).run(duration_s=20)
    fleet.disconnect_device("a")
    fleet.restart_coordinator()
    assert fleet.start_device("b", 30).run(duration_s=10).mean == 15


def test_revocation_removes_sums():
    fleet = (
        ScaledFleet(versions=None).start_device("a", 0).start_device("b", 0).start_device("c", 900).run(duration_s=9)
    )
    fleet.disconnect_device("c")
    fleet.deliver_to_coordinator(DeviceRevoked("c"))
    assert fleet.run(duration_s=5).mean == 0


@pytest.mark.parametrize("options", [{"allowed_disclosures": []}, {"sample_count": 40}])
def test_device_without_sums_trains_and_restarts_nothing(options):
    fleet = ScaledFleet().start_device("a", 0).run(duration_s=50).start_device("b", 30, **options).run(duration_s=50)
    assert (fleet.stop_reason, fleet.mean, fleet.core.state.initial_version) == ("versions", 0, 0)
    assert fleet.get_update_count("b") > 0


@pytest.mark.parametrize("delay_s", [30, 2 * TIMEOUT_S])
def test_majority_whose_data_grows_later_replaces_scaling(delay_s):
    fleet = ScaledFleet(versions=None).start_device("a", 0, job_duration_s=20)
    for name in "bc":
        fleet.start_device(name, 30, sample_count=40, job_duration_s=20)
    assert fleet.run(duration_s=delay_s).mean == 0
    for name in "bc":
        fleet.start_device(name, 30, job_duration_s=20)
    assert fleet.run(duration_s=60).mean == 20


def test_device_keeps_its_model_until_restarted_run_has_caught_up():
    fleet = (
        ScaledFleet(versions=None).start_device("a", 0).run(duration_s=100).start_device("b", 30).run(duration_s=400)
    )
    initial_version = fleet.core.state.initial_version
    served_versions = [snapshot.version for snapshot, mean in fleet.snapshot_means if snapshot.is_served and mean == 15]
    assert initial_version > 50
    assert min(served_versions) >= 2 * initial_version


def test_test_set_gives_scaling_when_most_devices_share_no_sums(monkeypatch):
    monkeypatch.setattr(
        ScaledFleet,
        "serving_options",
        ServingOptions(test_feature_statistics=FeatureStatistics(100, np.full(1, 7.0), np.ones(1))),
    )
    fleet = (
        ScaledFleet()
        .start_device("a", 0)
        .start_device("b", 9, allowed_disclosures=[])
        .start_device("c", 9, allowed_disclosures=[])
    )
    assert fleet.run().mean == 7


@pytest.mark.parametrize("seed", range(12))
def test_weights_and_scaling_stay_paired_under_faults(seed, tmp_path):
    fleet = ScaledFleet(
        versions=30,
        drop_probability=0.15,
        duplicate_probability=0.2,
        max_delay_s=1.0,
        seed=seed,
        run_directory=tmp_path,
    )
    fleet.start_device("a", 0).run(duration_s=fleet.rng.uniform(20, 60)).start_device("b", 30)
    fleet.run(duration_s=fleet.rng.uniform(0, 8)).restart_coordinator()
    state = fleet.run(duration_s=2 * TIMEOUT_S).core.state
    assert (state.stop_reason, fleet.mean) == ("versions", 15)
    for message, mean in (*fleet.job_means, *fleet.snapshot_means):
        assert message.version < state.initial_version if mean == 0 else message.version >= state.initial_version
    assert any(
        tensors.view_weights(served_model.weights.data) == fleet.last_checkpoint.arrays["served"]
        for served_model in fleet.served_models.values()
    )
