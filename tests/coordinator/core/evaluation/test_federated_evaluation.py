"""Evaluation on the devices' held-out samples, deployment of the served model, and the fleet's feature scaling."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.core.evaluation.metric_aggregation import aggregate_scores
from coordinator.core.events import CoordinatorShutdownRequested, RollBackModel
from fleet_protocol import tensors
from fleet_protocol.messages import FeatureMoments, HeldOutScore, Job
from model_runtime.data import Samples
from model_runtime.scaling import FeatureStatistics
from tests.support.evaluation_fleet import EvaluationFleet
from tests.support.quadratic_model import make_samples_with_optimum

STANDARDISE_SETTINGS = {"data": {"standardise": True}, "stop": {"versions": 3}}


def get_served_weights(fleet, name):
    return tensors.view_weights(fleet.served_models[name].weights.data)


def create_three_device_fleet(settings, **options):
    fleet = EvaluationFleet(settings | {"fleet": {"wait_for": 3}}, **options)
    for name in "abc":
        fleet.add_device(name, make_samples_with_optimum(2.0, 100))
    return fleet


def test_mean_weights_samples_and_worst_tenth_weights_devices():
    scores = [HeldOutScore(version=1, samples=50, loss=1, accuracy=1) for _ in range(9)]
    scores += [HeldOutScore(version=1, samples=100, loss=3, accuracy=0.5, classes=((40, 50), (10, 50), (0, 0)))]
    scores += [HeldOutScore(version=1, samples=10, loss=1, accuracy=0, classes=((0, 0), (0, 10), (0, 0)))]
    aggregated = aggregate_scores(scores, class_count=3)
    assert (aggregated.accuracy, aggregated.loss) == (500 / 560, 760 / 560)
    assert (aggregated.worst_tenth, aggregated.worst_tenth_loss) == (0.25, 2)  # Two of eleven devices.
    assert aggregated.recalls == (0.8, round(10 / 60, 4), None)


def test_run_stops_on_held_out_accuracy():
    fleet = create_three_device_fleet({"stop": {"accuracy": 0.99}}).run()
    state = fleet.core.state
    assert state.stop_reason == "accuracy"
    assert state.served_evaluation.accuracy == pytest.approx(
        math.exp(-((fleet.last_checkpoint.arrays["served"][0] - 2) ** 2))
    )
    assert state.held_out_metrics.devices == 3
    assert state.held_out_metrics.samples + 3 * fleet.core.fleet.devices["a"].sample_count == 300


def test_every_device_gets_final_model():
    fleet = create_three_device_fleet({"stop": {"accuracy": 0.99}}).run()
    for name in "abc":
        assert fleet.served_models[name].snapshot.is_final
        assert get_served_weights(fleet, name) == fleet.last_checkpoint.arrays["served"]


@pytest.mark.parametrize("seed", range(25))
def test_run_reaches_target_under_network_faults_and_restarts(seed, tmp_path):
    settings = {"stop": {"accuracy": 0.99}, "data": {"standardise": seed % 2 == 0}}
    fleet = create_three_device_fleet(
        settings, drop_probability=0.15, duplicate_probability=0.2, max_delay_s=1.0, seed=seed, run_directory=tmp_path
    )
    for _ in range(3):
        fleet.run(duration_s=fleet.rng.uniform(0, 10))
        if fleet.rng.random() < 0.5:
            fleet.restart_coordinator()
        else:
            fleet.add_device("b", make_samples_with_optimum(2.0, 100))
    assert fleet.run(duration_s=2000).core.state.stop_reason == "accuracy"
    assert any(
        get_served_weights(fleet, name) == fleet.last_checkpoint.arrays["served"] for name in fleet.served_models
    )


def test_slow_evaluator_blocks_neither_training_nor_end_of_run():
    fleet = EvaluationFleet({"stop": {"accuracy": 0.99}, "fleet": {"wait_for": 3}})
    for name, duration_s in (("a", 0.1), ("b", 0.1), ("slow", 10_000)):
        fleet.add_device(name, make_samples_with_optimum(2.0, 100), evaluation_duration_s=duration_s)
    assert fleet.run(duration_s=600).core.state.stop_reason == "accuracy"
    assert fleet.core.state.held_out_metrics.devices == 2
    assert "slow does not answer, and may lack the final model" in fleet.log_messages


def test_final_evaluation_waits_for_slow_device():
    fleet = (
        EvaluationFleet({"stop": {"versions": 5}})
        .add_device("slow", make_samples_with_optimum(2.0, 100), evaluation_duration_s=60)
        .run()
    )
    assert fleet.core.state.held_out_metrics.version == fleet.served_models["slow"].snapshot.version == 5


def test_final_evaluation_resumes_after_coordinator_restart(tmp_path):
    fleet = EvaluationFleet({"stop": {"versions": 5}}, run_directory=tmp_path).add_device(
        "pi", make_samples_with_optimum(2.0, 100), evaluation_duration_s=8
    )
    assert fleet.run(duration_s=7).core.state.version == 5
    fleet.disconnect_device("pi", send_last_will=False)
    fleet.restart_coordinator()
    fleet.run(duration_s=4).reconnect_device("pi")
    assert fleet.run().core.state.held_out_metrics.version == fleet.served_models["pi"].snapshot.version == 5


def test_run_ends_if_only_device_never_returns_score():
    fleet = EvaluationFleet({"stop": {"versions": 5}}).add_device(
        "slow", make_samples_with_optimum(2.0, 100), evaluation_duration_s=10_000
    )
    assert fleet.run(duration_s=600).core.state.stop_reason == "versions"
    assert fleet.core.state.served_evaluation.version == 5


def test_partial_score_does_not_stop_run():
    fleet = EvaluationFleet({"stop": {"accuracy": 0.99}, "fleet": {"wait_for": 2}})
    fleet.add_device("small", make_samples_with_optimum(2.0, 100)).add_device(
        "large", make_samples_with_optimum(-2.0, 1000)
    ).run(duration_s=3)
    fleet.disconnect_device("large")
    assert fleet.run(duration_s=50).core.state.served_evaluation.accuracy > 0.99
    assert fleet.core.state.stop_reason is None


def test_new_device_with_harder_data_is_not_a_collapse():
    fleet = EvaluationFleet({}).add_device("first", make_samples_with_optimum(2.0, 100)).run(duration_s=60)
    fleet.add_device("second", make_samples_with_optimum(0.0, 1000)).run(duration_s=4)
    assert fleet.core.state.served_evaluation.accuracy < 0.4
    assert not [message for message in fleet.log_messages if "collapsed" in message]


def test_device_without_held_out_samples_gets_served_model():
    fleet = EvaluationFleet({"stop": {"versions": 4}}).add_device("tiny", make_samples_with_optimum(2.0, 1)).run()
    assert (fleet.core.state.served_evaluation.version, fleet.core.state.served_evaluation.accuracy) == (4, None)
    assert fleet.served_models["tiny"].snapshot.version == 4


def test_new_run_replaces_better_model_only_when_final():
    served_models = create_three_device_fleet({"stop": {"accuracy": 0.99}}).run().served_models
    earlier_snapshot = served_models["a"].snapshot
    later_fleet = create_three_device_fleet(
        {"training": {"learning_rate": 1e-4, "steps": 2}, "stop": {"seconds": 100}}, served_models=served_models
    )
    assert later_fleet.run(duration_s=90).served_models["a"].snapshot == earlier_snapshot
    assert later_fleet.run().served_models["a"].snapshot.run_id == later_fleet.core.state.run_id


def test_rollback_and_shutdown_deploy_immediately():
    fleet = create_three_device_fleet({}).run(duration_s=100)
    fleet.deliver_to_coordinator(RollBackModel(np.array([0.5], np.float32), fleet.core.state.served_evaluation))
    assert get_served_weights(fleet.run(duration_s=0.5), "a") == 0.5
    fleet.run(duration_s=4).deliver_to_coordinator(CoordinatorShutdownRequested())
    assert fleet.run(duration_s=0.5).served_models["a"].snapshot.version == fleet.core.state.served_evaluation.version
    assert get_served_weights(fleet, "a") != 0.5


def test_scaling_uses_only_sharing_devices_with_enough_samples():
    fleet = EvaluationFleet(STANDARDISE_SETTINGS)
    for name, x, disclosures in (
        ("low", np.full(100, 10.0), ["feature-sums"]),
        ("high", np.full(100, 30.0), ["feature-sums"]),
        ("private", np.full(100, 1000.0), ["class-scores"]),
        ("few", np.full(49, 1000.0), ["feature-sums"]),
    ):
        fleet.add_device(name, Samples(x, np.ones(len(x))), allowed_disclosures=disclosures)
    scaling = fleet.run().core.state.scaling
    assert (scaling.mean, scaling.std) == ((20,), (10,))
    assert fleet.prepared_datasets["private"].split.training.get_batch(slice(1), fleet.spec.data)[0] == 98


def test_training_waits_until_a_device_shares_feature_sums():
    fleet = (
        EvaluationFleet(STANDARDISE_SETTINGS)
        .add_device("private", make_samples_with_optimum(1.0, 100), allowed_disclosures=[])
        .run(duration_s=100)
    )
    assert fleet.prepared_datasets["private"].status.feature_moments == FeatureMoments()
    assert not [message for _, message in fleet.sent_messages if isinstance(message, Job)]
    assert len([message for message in fleet.log_messages if "--share feature-sums" in message]) == 1
    assert fleet.add_device("open", make_samples_with_optimum(1.0, 100)).run().core.state.stop_reason == "versions"


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.sampled_from([0, 1e5]))
def test_merged_statistics_equal_those_of_all_samples(counts, offset):
    batches = [
        np.random.default_rng(row_count).normal(offset + row_count, 1, (row_count, 3, 4)).astype(np.float32)
        for row_count in counts
    ]
    aggregated = FeatureStatistics.from_parts(map(FeatureStatistics.from_batch, batches))
    all_features = np.concatenate(batches).astype(np.float64)
    np.testing.assert_allclose(aggregated.mean, all_features.mean((0, 2)))
    np.testing.assert_allclose(aggregated.variance, all_features.var((0, 2)), rtol=1e-6)


def test_constant_feature_has_unit_scale():
    assert FeatureStatistics.from_batch(np.full((60, 1), 1013.25, np.float32)).to_scaling().std == (1,)


def test_routine_deployment_waits_for_open_job():
    fleet = (
        EvaluationFleet({})
        .add_device("fast", make_samples_with_optimum(2.0, 100))
        .add_device("slow", make_samples_with_optimum(2.0, 100), job_duration_s=100)
    )
    assert set(fleet.run(duration_s=90).served_models) == {"fast"}
    assert set(fleet.run(duration_s=20).served_models) == {"fast", "slow"}
