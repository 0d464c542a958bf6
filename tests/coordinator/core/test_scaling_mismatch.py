"""A run neither ends nor deploys a model while a minority's feature scaling does not fit most devices' data."""

from dataclasses import replace

import numpy as np
import pytest

from coordinator.core.evaluation.scheduler import ServingOptions
from coordinator.core.events import DeviceRevoked
from edge_agent.core.events import DatasetLoaded
from edge_agent.data.preparation import is_trainable_range
from model_runtime.scaling import FeatureStatistics
from tests.coordinator.core.test_provisional_scaling import ScaledFleet
from tests.coordinator.core.test_quorum import TIMEOUT_S


class ReleasedAgentFleet(ScaledFleet):
    """A fleet whose agents omit `fits_scaling`, as those of release 0.1.0 do."""

    def deliver_to_agent(self, name, event):
        super().deliver_to_agent(name, replace(event, fits_scaling=None) if isinstance(event, DatasetLoaded) else event)


def start_majority(fleet, mean=30, **options):
    for name in "bc":
        fleet.start_device(name, mean, **{"allowed_disclosures": []} | options)
    return fleet


def start_mismatched_fleet(**options):
    return start_majority(ScaledFleet(**options).start_device("a", 0))


@pytest.mark.parametrize(
    ("means", "deviations", "expected"),
    [
        ([2.9, -2.9, 2.9], [1, 1, 1], True),
        ([3.1, -3.1, 3.1], [1, 1, 1], False),
        ([5, 0, 0], [1, 1, 1], True),  # The root mean square is 5 / sqrt(3) = 2.9.
        ([0, 0, 0], [9, 9, 9], True),
        ([0, 0, 0], [20, 1, 1], False),
        ([0, 0, 0], [0.1, 0.1, 1], False),
        ([0, 0, 0], [0.1, 1, 1], True),
        ([0, 0, 0], [0, 0, 1], True),
        ([0, 0, 0], [0, 0, 0], True),
    ],
)
def test_trainable_range_limits(means, deviations, expected):
    assert is_trainable_range(FeatureStatistics(100, np.array(means), np.square(deviations))) is expected


@pytest.mark.parametrize("options", [{}, {"allowed_disclosures": ["feature-sums"], "sample_count": 40}])
def test_mismatch_blocks_stop_rule_and_deployment(options):
    fleet = start_majority(ScaledFleet().start_device("a", 0), **options).run(duration_s=2 * TIMEOUT_S)
    assert fleet.stop_reason is None
    assert not fleet.served_models


def test_status_names_counts_and_remedies():
    waiting = start_mismatched_fleet().run(duration_s=30).get_summary().waiting
    for expected in ("2 of 3 devices", "--share feature-sums", "[data] test", "standardise = false"):
        assert expected in waiting


def test_suitable_minority_scaling_ends_run():
    fleet = start_majority(ScaledFleet().start_device("a", 0), mean=2).run(duration_s=30)
    assert (fleet.stop_reason, fleet.mean, fleet.core.state.initial_version) == ("versions", 0, 0)


def test_outlier_trains_under_majority_scaling():
    fleet = start_majority(
        ScaledFleet().start_device("a", 900, allowed_disclosures=[]), mean=0, allowed_disclosures=["feature-sums"]
    )
    assert fleet.run(duration_s=30).stop_reason == "versions"
    assert fleet.get_update_count("a") > 0


def test_devices_that_share_sums_never_block():
    fleet = ScaledFleet().start_device("a", 0).start_device("b", 900).start_device("c", 1800)
    assert fleet.run(duration_s=30).stop_reason == "versions"


@pytest.mark.parametrize("delay_s", [30, 2 * TIMEOUT_S])
def test_agents_restarted_with_sharing_replace_scaling(delay_s):
    fleet = start_mismatched_fleet().run(duration_s=delay_s)
    start_majority(fleet, allowed_disclosures=["feature-sums"]).run(duration_s=60)
    assert (fleet.stop_reason, fleet.mean) == ("versions", 20)
    assert len(fleet.served_models) == 3


def test_late_majority_reopens_final_scaling():
    fleet = ScaledFleet(versions=None).start_device("a", 0, job_duration_s=20).run(duration_s=TIMEOUT_S + 30)
    assert not fleet.core.state.is_scaling_provisional
    start_majority(fleet, allowed_disclosures=["feature-sums"]).run(duration_s=60)
    assert (fleet.mean, fleet.get_summary().waiting) == (20, None)


def test_mismatch_blocks_run_with_wait_for():
    fleet = start_mismatched_fleet(fleet_settings={"wait_for": 3}).run(duration_s=100)
    assert fleet.stop_reason is None
    start_majority(fleet, allowed_disclosures=["feature-sums"]).run(duration_s=60)
    assert (fleet.stop_reason, fleet.mean) == ("versions", 20)


def test_revocation_ends_wait():
    fleet = start_mismatched_fleet().run(duration_s=30)
    fleet.disconnect_device("c")
    fleet.deliver_to_coordinator(DeviceRevoked("c"))
    assert fleet.run(duration_s=60).stop_reason == "versions"


def test_test_set_scaling_never_blocks(monkeypatch):
    monkeypatch.setattr(
        ScaledFleet,
        "serving_options",
        ServingOptions(test_feature_statistics=FeatureStatistics(100, np.full(1, 7.0), np.ones(1))),
    )
    assert start_mismatched_fleet().run(duration_s=30).stop_reason == "versions"


def test_released_agents_train_and_block_nothing():
    fleet = start_majority(ReleasedAgentFleet().start_device("a", 0)).run(duration_s=30)
    assert fleet.stop_reason == "versions"
    assert fleet.get_update_count("b") > 0


@pytest.mark.parametrize("seed", range(6))
def test_wait_survives_message_loss_and_coordinator_restart(seed, tmp_path):
    fleet = start_mismatched_fleet(
        versions=30,
        drop_probability=0.15,
        duplicate_probability=0.2,
        max_delay_s=1.0,
        seed=seed,
        run_directory=tmp_path,
    )
    fleet.run(duration_s=100).restart_coordinator()
    assert fleet.run(duration_s=TIMEOUT_S).stop_reason is None
    start_majority(fleet, allowed_disclosures=["feature-sums"]).run(duration_s=TIMEOUT_S)
    assert (fleet.stop_reason, fleet.mean) == ("versions", 20)
