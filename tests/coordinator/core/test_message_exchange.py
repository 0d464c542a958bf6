"""`CoordinatorCore` and `AgentCore` together, under message loss, disconnections and restarts."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.core.aggregation.version_store import MAX_RECENT_VERSION_COUNT
from coordinator.core.events import VersionEvaluated
from coordinator.state.summary import RunLabel, summarise_run
from coordinator.storage.blob_store import MAX_ROLLBACK_POINT_COUNT
from fleet_protocol.messages import Job, JobPhase
from fleet_protocol.mqtt_connection import KEEPALIVE_S
from tests.support.memory_fleet import MemoryFleet
from tests.support.quadratic_model import FAKE_GRAPH, make_samples_with_optimum

# At this learning rate the gradient is nearly constant, so every update adds 0.001 and the weights count the updates.
COUNTING_SETTINGS = {
    "method": {"name": "fedbuff", "buffer_size": 2, "server_rate": 2, "exponent": 0},
    "training": {"steps": 1, "learning_rate": 1e-9},
}
DISTANT_SAMPLES = make_samples_with_optimum(1e6)


def assert_updates_counted_once(fleet):
    accepted_count = sum(rejection_reason is None for rejection_reason in fleet.update_acks.values())
    assert fleet.core.state.update_count == accepted_count
    assert fleet.weights[0] * 1000 == pytest.approx(accepted_count - len(fleet.last_checkpoint.state.buffer), abs=0.01)


@given(
    seed=st.integers(0, 2**32),
    drop_probability=st.floats(0, 0.4),
    duplicate_probability=st.floats(0, 0.5),
    max_delay_s=st.floats(0, 5),
)
def test_update_counts_once_under_loss_duplication_and_reordering(
    seed, drop_probability, duplicate_probability, max_delay_s
):
    settings = COUNTING_SETTINGS | {"stop": {"versions": 6}}
    fleet = MemoryFleet(
        settings,
        weight_count=40_000,
        drop_probability=drop_probability,
        duplicate_probability=duplicate_probability,
        max_delay_s=max_delay_s,
        seed=seed,
    )
    for name, job_duration_s in (("a", 0.5), ("b", 3), ("c", 20)):
        fleet.add_device(name, DISTANT_SAMPLES, job_duration_s)
    assert fleet.run().core.state.stop_reason == "versions"
    assert_updates_counted_once(fleet)


@pytest.mark.parametrize("method", ["fedavg", "fedasync", "default"])
@given(seed=st.integers(0, 2**32))
def test_run_ends_under_device_churn(method, seed):
    fleet = MemoryFleet(
        {"method": {"name": method}, "stop": {"versions": 25}}, drop_probability=0.2, max_delay_s=1, seed=seed
    )
    for _ in range(12):
        name = fleet.rng.choice("abc")
        if name in fleet.disconnected_devices:
            fleet.reconnect_device(name)
        elif name in fleet.agents and fleet.rng.random() < 0.5:
            fleet.disconnect_device(name, send_last_will=fleet.rng.random() < 0.5)
        else:
            fleet.add_device(name, make_samples_with_optimum(1.0), job_duration_s=fleet.rng.uniform(0.5, 8))
        fleet.run(duration_s=fleet.rng.uniform(0, 6))
    fleet.reconnect_device(name)
    assert fleet.run(duration_s=5000).core.state.stop_reason == "versions"


@pytest.mark.parametrize("seed", range(8))
def test_acknowledged_updates_survive_coordinator_restart(tmp_path, seed):
    settings = COUNTING_SETTINGS | {"stop": {"versions": 12}}
    fleet = MemoryFleet(
        settings,
        weight_count=20_000,
        drop_probability=0.1,
        duplicate_probability=0.2,
        max_delay_s=0.3,
        seed=seed,
        run_directory=tmp_path,
    )
    for name in "abc":
        fleet.add_device(name, DISTANT_SAMPLES)
    while not fleet.core.state.stop_reason:
        fleet.run(duration_s=fleet.rng.uniform(0.1, 3))
        fleet.restart_coordinator()
    assert_updates_counted_once(fleet)


def test_synchronous_round_survives_restart(tmp_path):
    settings = {"method": {"name": "fedavg"}, "training": {"learning_rate": 1}, "stop": {"versions": 1}}
    fleet = MemoryFleet(settings, run_directory=tmp_path)
    fleet.add_device("fast", make_samples_with_optimum(1.0), job_duration_s=1)
    fleet.add_device("slow", make_samples_with_optimum(3.0, sample_count=3), job_duration_s=9)
    fleet.run(duration_s=5).restart_coordinator()
    assert fleet.run().weights == [2.5]


def test_status_reports_devices_missing_for_first_job():
    fleet = MemoryFleet({"fleet": {"wait_for": 3}})
    wait_reasons = []
    for name in "abc":
        fleet.add_device(name, make_samples_with_optimum(1.0))
        state = fleet.run(duration_s=2).core.state
        wait_reasons.append(summarise_run(RunLabel(1, "fleet", "default"), state, (), is_running=True).waiting)
    assert wait_reasons == [
        "[fleet] wait_for needs 2 more to connect",
        "[fleet] wait_for needs 1 more to connect",
        None,
    ]


def test_only_synchronous_method_waits_for_slow_device():
    update_counts = {}
    for method in ("fedbuff", "fedavg"):
        fleet = MemoryFleet({"method": {"name": method}})
        fleet.add_device("fast", make_samples_with_optimum(1.0), job_duration_s=1)
        fleet.add_device("slow", make_samples_with_optimum(1.0), job_duration_s=300)
        fleet.run(duration_s=400)
        update_counts[method] = {name: device.update_count for name, device in fleet.core.fleet.devices.items()}
    assert update_counts == {"fedbuff": {"fast": 399, "slow": 1}, "fedavg": {"fast": 2, "slow": 1}}


@pytest.mark.parametrize(("send_last_will", "timeout_s"), [(True, 0.1), (False, 40)])
def test_round_completes_without_disconnected_device(send_last_will, timeout_s):
    fleet = MemoryFleet({"method": {"name": "fedavg"}})
    fleet.add_device("steady", make_samples_with_optimum(1.0), job_duration_s=1)
    fleet.add_device("dropped", make_samples_with_optimum(1.0), job_duration_s=100)
    fleet.run(duration_s=5).disconnect_device("dropped", send_last_will=send_last_will)
    assert fleet.run(duration_s=timeout_s).core.state.version >= 1
    fleet.run(duration_s=100).reconnect_device("dropped")
    assert "round closed" in fleet.run(duration_s=5).update_acks["dropped", 1]


@pytest.mark.parametrize("send_last_will", [True, False])
def test_agent_recovers_from_connection_reset_in_every_phase(send_last_will):
    phases = set()
    for event_count in range(30):
        fleet = MemoryFleet(COUNTING_SETTINGS | {"stop": {"versions": 2}}, weight_count=40_000, max_delay_s=0.1)
        fleet.add_device("pi", DISTANT_SAMPLES)
        for _ in range(event_count):
            fleet.process_next_event()
        phases.add(fleet.agents["pi"][0].phase)
        fleet.disconnect_device("pi", send_last_will=send_last_will)
        fleet.run(duration_s=3).reconnect_device("pi")
        assert fleet.run(duration_s=60).core.state.stop_reason == "versions"
        assert_updates_counted_once(fleet)
    assert phases == set(JobPhase)


def test_device_stays_online_during_long_job():
    fleet = MemoryFleet({"method": {"name": "fedavg"}})
    fleet.add_device("pi", make_samples_with_optimum(1.0), job_duration_s=10 * KEEPALIVE_S)
    assert fleet.run(duration_s=10 * KEEPALIVE_S + 1).update_acks["pi", 1] is None
    assert fleet.log_messages == ["pi joined with 1 samples"]


def test_device_that_declines_jobs_still_gets_patches():
    method = {"name": "fedbuff", "buffer_size": 1}
    compression = {"download": "patch"}
    fleet = MemoryFleet({"method": method, "compression": compression}, weight_count=1000)
    fleet.add_device("steady", make_samples_with_optimum(1.0), job_duration_s=0.7)
    fleet.add_device("diverging", make_samples_with_optimum(1e38), job_duration_s=1)
    jobs = [job for name, job in fleet.run(duration_s=15).sent_messages if name == "diverging" and isinstance(job, Job)]
    assert len(jobs) > 3 and all(
        job.patch.base_digest == previous_job.weights.digest for previous_job, job in itertools.pairwise(jobs)
    )


def test_update_trained_offline_is_accepted():
    fleet = MemoryFleet({})
    fleet.add_device("steady", make_samples_with_optimum(1.0), job_duration_s=1)
    fleet.add_device("roaming", make_samples_with_optimum(1.0), job_duration_s=10)
    fleet.run(duration_s=5).disconnect_device("roaming")
    fleet.run(duration_s=200).reconnect_device("roaming")
    assert fleet.run(duration_s=1).update_acks["roaming", 1] is None
    assert fleet.core.fleet.devices["roaming"].staleness > 100


def test_restarted_agent_gets_latest_version():
    fleet = MemoryFleet({})
    fleet.add_device("steady", make_samples_with_optimum(1.0), job_duration_s=1)
    fleet.add_device("rebooted", make_samples_with_optimum(1.0), job_duration_s=100)
    fleet.run(duration_s=50.2).add_device("rebooted", make_samples_with_optimum(1.0), job_duration_s=100)
    fleet.run(duration_s=0.1)
    assert fleet.agents["rebooted"][0].phase is JobPhase.TRAINING
    assert fleet.core.fleet.devices["rebooted"].job.version == fleet.core.state.version


def test_graph_and_unchanged_weights_are_sent_once():
    fleet = MemoryFleet({"method": {"name": "fedbuff", "buffer_size": 10}, "stop": {"versions": 1}}, weight_count=1000)
    initial_ref = fleet.last_checkpoint.versions[0].ref
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    assert fleet.run().core.state.update_count == 10
    assert fleet.chunk_bytes[FAKE_GRAPH.ref.digest] == FAKE_GRAPH.ref.size_bytes
    assert fleet.chunk_bytes[initial_ref.digest] == initial_ref.size_bytes


def test_stored_versions_are_bounded(tmp_path):
    fleet = MemoryFleet({"method": {"name": "fedasync"}, "training": {"learning_rate": 1e-4}}, run_directory=tmp_path)
    for index in range(4):
        fleet.add_device(f"pi-{index}", make_samples_with_optimum(index), job_duration_s=1 + index)
    fleet.run(duration_s=2).disconnect_device("pi-3")
    assert fleet.run(duration_s=100).core.state.version > 5 * MAX_RECENT_VERSION_COUNT
    assert len(fleet.last_checkpoint.versions) <= 4
    assert len(list((tmp_path / "weights").iterdir())) <= 2 * (MAX_ROLLBACK_POINT_COUNT + 4)


def test_diverging_device_is_reported_and_backed_off():
    fleet = MemoryFleet({"training": {"learning_rate": 1e6}})
    fleet.add_device("pi", make_samples_with_optimum(1.0), job_duration_s=0.01)
    device = fleet.run(duration_s=120).core.fleet.devices["pi"]
    assert "lower [training] learning_rate" in device.last_error
    assert 3 < device.job_count < 12
    assert fleet.core.state.version == 0


def test_slow_evaluation_does_not_block_training():
    fleet = MemoryFleet({"data": {"test": "test.npz"}, "stop": {"accuracy": 0.9}, "training": {"steps": 1}})
    fleet.add_device("pi", make_samples_with_optimum(1.0))
    assert fleet.run(duration_s=20).core.state.version == 19
    fleet.deliver_to_coordinator(VersionEvaluated(0, 0.1, 2.0))
    fleet.run(duration_s=10).deliver_to_coordinator(VersionEvaluated(19, 0.95, 0.2))
    state = fleet.core.state
    assert [request.version for request in fleet.evaluations] == [0, 19]
    assert (state.stop_reason, state.version) == ("accuracy", 29)
    assert (state.served_evaluation.version, state.served_evaluation.accuracy) == (19, 0.95)
    assert np.array_equal(fleet.last_checkpoint.arrays["served"], fleet.evaluations[1].weights)


def test_time_limit_counts_from_first_job_and_awaits_last_evaluation():
    fleet = MemoryFleet({"data": {"test": "test.npz"}, "stop": {"seconds": 10.5}})
    fleet.run(duration_s=100).add_device("pi", make_samples_with_optimum(1.0))
    fleet.run(duration_s=50).deliver_to_coordinator(VersionEvaluated(0, 0.1, 2.0))
    assert fleet.core.state.stop_reason is None
    fleet.deliver_to_coordinator(VersionEvaluated(10, 0.5, 1.0))
    state = fleet.core.state
    assert (state.stop_reason, state.elapsed_s, state.served_evaluation.version) == ("seconds", 10.5, 10)
    while fleet.process_next_event(deadline=fleet.now):
        pass
    assert fleet.finished_devices == {"pi"}
