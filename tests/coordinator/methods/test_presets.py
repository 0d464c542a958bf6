"""The basic presets, checked against values derived by hand."""

from dataclasses import replace

import numpy as np
import pytest

from coordinator.core.aggregation.aggregator import Aggregator
from coordinator.methods.pacing import BufferSizeTrigger
from coordinator.methods.recipe import ClientUpdate, admit_all_updates
from coordinator.methods.registry import FedAsync, FedAvg, FedAvgM, FedBuff
from coordinator.state.checkpoint import Checkpoint
from coordinator.state.fleet import Device, Fleet
from fleet_protocol import tensors
from fleet_protocol.errors import CoveyError
from model_runtime.spec import TensorSpec
from tests.support.memory_fleet import MemoryFleet
from tests.support.method_harness import collect_sent_jobs, make_vector
from tests.support.quadratic_model import make_quadratic_spec, make_samples_with_optimum

NO_STATISTICS = np.zeros(0, np.float32)


def create_aggregator(preset, weights=(0,), statistics=()):
    fleet = Fleet([Device(name="0", sample_count=1, is_online=True)])
    checkpoint = Checkpoint.from_initial_weights("0" * 12, make_vector(weights))
    return Aggregator(
        preset.recipe(), make_quadratic_spec(statistics=statistics), fleet, checkpoint, batch_size=32, seed=0
    )


def create_update(delta, staleness=0, sample_count=1, base_version=0):
    return ClientUpdate("0", base_version, staleness, 1, 1, sample_count, 0.0, make_vector(delta))


def test_fedavg_weights_by_sample_count():
    aggregator = create_aggregator(FedAvg())
    aggregator.add_update(create_update(1, sample_count=100), NO_STATISTICS)
    aggregator.add_update(create_update(3, sample_count=300), NO_STATISTICS)
    assert aggregator.step_if_ready()
    assert aggregator.run.weights == [2.5]  # (100 * 1 + 300 * 3) / 400


@pytest.mark.parametrize(
    ("staleness_function", "staleness", "expected"),
    [
        ("constant", 6, 0.6),
        ("polynomial", 6, 0.6 / 7**0.5),
        ("hinge", 4, 0.6),
        ("hinge", 5, 0.6 / 11),
        ("hinge", 6, 0.6 / 21),
    ],
)
def test_fedasync_discounts_staleness(staleness_function, staleness, expected):
    recipe = FedAsync(staleness=staleness_function).recipe()
    assert recipe.weigh(create_update(1, staleness), None) == pytest.approx(expected)


def test_fedavgm_accumulates_momentum():
    aggregator = create_aggregator(FedAvgM(momentum=0.5, server_rate=2))
    for _ in range(2):
        aggregator.add_update(create_update(1), NO_STATISTICS)
        aggregator.step_if_ready()
    assert aggregator.run.weights == [5]  # 2 * 1 + 2 * (0.5 + 1)


def test_fedasync_interpolates_models_not_deltas():
    aggregator = create_aggregator(FedAsync(staleness="constant"), weights=[2])
    aggregator.version_store.versions[-1] = tensors.encode_weights(make_vector(0))
    aggregator.add_update(create_update(1, base_version=-1), NO_STATISTICS)
    aggregator.step_if_ready()
    assert aggregator.run.weights == pytest.approx([1.4])  # 0.4 * 2 + 0.6 * (0 + 1); adding the delta would give 2.6


def test_fedasync_rejects_update_with_evicted_base():
    assert "no longer kept" in create_aggregator(FedAsync()).add_update(create_update(1, base_version=7), NO_STATISTICS)


def test_fedbuff_waits_for_full_buffer_and_divides_by_its_size():
    aggregator = create_aggregator(FedBuff(buffer_size=2))
    aggregator.add_update(create_update(1), NO_STATISTICS)
    assert not aggregator.step_if_ready()
    aggregator.add_update(create_update(2, staleness=3), NO_STATISTICS)
    assert aggregator.step_if_ready()
    assert aggregator.run.weights == [1.0]  # (1 + 2 / sqrt(4)) / 2


def test_statistics_are_interpolated_without_server_rate():
    variance = (TensorSpec(name="bn.running_var", shape=(1,)),)
    aggregator = create_aggregator(FedBuff(buffer_size=1, server_rate=10), weights=[0, 1], statistics=variance)
    aggregator.add_update(create_update(1, staleness=3), make_vector(0.2))
    aggregator.step_if_ready()
    # A `server_rate` of 10 would have made the variance negative.
    assert aggregator.candidate_weights == pytest.approx([5, 0.6])


def test_round_selection_conflicts_with_buffer_size_trigger():
    with pytest.raises(CoveyError, match="set ready to is_round_complete, or select to FixedConcurrency"):
        replace(FedAvg().recipe(), ready=BufferSizeTrigger(10))


def test_model_interpolation_requires_base_version_check():
    with pytest.raises(CoveyError, match="admit must be reject_if_base_evicted"):
        replace(FedAsync().recipe(), admit=admit_all_updates)


def test_fedbuff_favours_fast_devices_in_proportion_to_update_rate():
    settings = {"method": {"name": "fedbuff", "buffer_size": 2, "exponent": 0}, "fleet": {"wait_for": 4}}
    fleet = MemoryFleet(settings | {"training": {"steps": 1, "learning_rate": 0.01}})
    for name, optimum, job_duration_s in (("a", 0, 1), ("b", 0, 1), ("c", 1, 4), ("d", 1, 4)):
        fleet.add_device(name, make_samples_with_optimum(optimum), job_duration_s)
    assert fleet.run(duration_s=800).weights == pytest.approx([0.2], abs=0.02)  # One update in five has the optimum 1.


@pytest.fixture(scope="module")
def fedavg_jobs():
    """The jobs of 20 rounds of fedavg, in which 30% of ten devices with 70 samples each are selected."""
    fleet = MemoryFleet({"method": {"name": "fedavg", "fraction": 0.3}, "stop": {"versions": 20}})
    for index in range(10):
        fleet.add_device(f"pi-{index}", make_samples_with_optimum(1.0, sample_count=70), job_duration_s=1 + index)
    return collect_sent_jobs(fleet.run())


def test_fedavg_samples_its_fraction_each_round(fedavg_jobs):
    assert sorted(job.version for job in fedavg_jobs.values()) == sorted(list(range(20)) * 3)
    assert len({name for name, _ in fedavg_jobs}) == 10


def test_fedavg_job_is_one_epoch_by_default(fedavg_jobs):
    assert {job.plan.steps for job in fedavg_jobs.values()} == {3}  # The batches have 32, 32 and 6 samples.
