"""The forgetting metric, and collapse detection after the devices' data has changed."""

import math

import numpy as np
import pytest

from coordinator.core.events import RollBackModel
from coordinator.state.forgetting import ForgettingTracker
from tests.integration.test_control_commands import TEST_SET_SETTINGS, evaluate_next_version
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import make_samples_with_optimum

OLD_RECALLS = (0.9, 0.9, 0, 0)
NEW_RECALLS = (0.1, 0.1, 0.9, 0.9)


def compute_forgetting(*recall_history):
    tracker = ForgettingTracker()
    for recalls in recall_history:
        tracker = tracker.with_recalls(recalls)
    return tracker.forgetting


@pytest.fixture
def fleet(tmp_path):
    fleet = MemoryFleet(TEST_SET_SETTINGS, run_directory=tmp_path)
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    return fleet


@pytest.mark.parametrize(
    ("recall_history", "expected"),
    [
        pytest.param([OLD_RECALLS] * 2, None, id="too few scores"),
        # The peak of each old class is 0.9 + 0.9 - 1, and its recall falls to 0.1.
        pytest.param([OLD_RECALLS] * 3 + [NEW_RECALLS] * 3, 2 * 0.7 / 4, id="classes lost"),
        pytest.param([(0.9,) * 4] * 3 + [(0.4,) * 4] * 3, 0.5, id="a domain lost"),
        pytest.param([(1, 0, 0, 0)] * 9 + [(0.5,) * 4] * 3, 0, id="constant prediction"),
        pytest.param([(1, 1, 0.5, 0.5)] * 2 + [(0.6,) * 4] * 3, 0, id="a brief peak"),
        pytest.param([OLD_RECALLS] * 3 + [NEW_RECALLS] * 2, 0, id="a brief dip"),
        pytest.param([(0.95, 0.75, 0.9)] * 3 + [(0.8, 0.9, 0.9)] * 3, 0, id="a small trade"),
        pytest.param([OLD_RECALLS] * 3 + [NEW_RECALLS] * 3 + [(0.9,) * 4], 0, id="learnt again"),
        pytest.param([(1, 1, 1)] * 3 + [(None, 1, 0.5)] * 3, 0.5 / 2, id="class absent from every device"),
    ],
)
def test_only_sustained_drop_from_sustained_peak_is_forgetting(recall_history, expected):
    assert compute_forgetting(*recall_history) == expected


def test_forgetting_survives_restart_and_resets_on_rollback(fleet):
    for recalls in [OLD_RECALLS] * 3 + [NEW_RECALLS] * 3:
        evaluate_next_version(fleet, 0.5, 1.0, recalls)
        fleet.restart_coordinator()
    records = fleet.store.read_evaluations()
    assert [record.forgetting for record in records] == [None, None, 0, 0, 0, 0.35]
    fleet.deliver_to_coordinator(RollBackModel(np.zeros(1, np.float32), records[2]))
    assert fleet.core.state.served_evaluation.forgetting is None
    for _ in range(4):
        evaluate_next_version(fleet, 0.5, 1.0, OLD_RECALLS)
    assert fleet.core.state.served_evaluation.forgetting == 0


def test_drop_after_data_change_is_served_unless_not_finite(fleet):
    evaluate_next_version(fleet, 0.9, 0.3, (0.9, 0.9))
    fleet.core.fleet.devices["pi"].era = 1
    for accuracy in (0.9, 0.3, 0.1, 0.0):
        request = evaluate_next_version(fleet, accuracy, 5.0, (accuracy, accuracy))
        assert fleet.core.state.served_evaluation.version == request.version
    evaluate_next_version(fleet, 0.0, math.nan)
    assert fleet.core.state.served_evaluation.version == request.version


def test_only_sudden_drop_is_collapse_once_data_is_stable(fleet):
    evaluate_next_version(fleet, 0.9, 0.3)
    fleet.core.fleet.devices["pi"].era = 1
    # The data counts as stable after 50 updates. Each evaluation follows three updates, so 20 evaluations suffice.
    for accuracy in [0.9] * 20 + [0.6, 0.4, 0.3, 0.1]:
        evaluate_next_version(fleet, accuracy, 1.0)
    assert (fleet.core.state.served_evaluation.accuracy, fleet.core.state.last_evaluation.accuracy) == (0.3, 0.1)
