"""Tests that everything a device sends is computed from at least `min_samples` samples, whatever the job requests."""

import numpy as np
import pytest

from edge_agent.config.options import AgentOptions
from edge_agent.core.events import TrainingFailed, TrainingRequest
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.data.preparation import prepare_dataset
from edge_agent.training.job_runner import StepCallback, run_training_job
from fleet_protocol import tensors
from fleet_protocol.disclosures import DISCLOSURE_NAMES
from fleet_protocol.messages import Job, JobId
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.reasons import Reason, decode_reason
from model_runtime.data import Samples
from model_runtime.data_config import DataConfig
from model_runtime.readers.file_samples import SkipReason
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_quadratic_spec

SPEC = make_quadratic_spec(1)
WEIGHTS = tensors.encode_weights(np.zeros(1, np.float32))


def make_samples(count):
    values = np.arange(count, dtype=np.float32).reshape(-1, 1)
    return Samples(values, values.copy())


class RecordingTrainer(QuadraticTrainer):
    def __init__(self):
        super().__init__(SPEC)
        self.batches = []

    def compute_gradient(self, x, y, rng):
        self.batches.append(set(y.ravel().tolist()))
        return super().compute_gradient(x, y, rng)


def run_job(sample_count, step_callback=None, **plan):
    """Return the result of a job under a minimum of 16, and the samples of each of its batches."""
    plan = TrainingPlan(learning_rate=0.1, **plan)
    job = Job(id=JobId(run_id="a" * 12, number=1), version=0, graph=FAKE_GRAPH.ref, weights=WEIGHTS.ref, plan=plan)
    trainer = RecordingTrainer()
    result = run_training_job(
        trainer,
        make_samples(sample_count),
        TrainingRequest(job, WEIGHTS.data),
        step_callback or StepCallback(1),
        min_samples=16,
    )
    return result, trainer.batches


def test_device_waits_for_its_minimum_and_then_starts(tmp_path):
    watcher = DatasetWatcher(tmp_path, AgentOptions(), b"")
    np.savez(tmp_path / "a.npz", x=np.arange(15), y=np.zeros(15))
    status = watcher.reload_if_due().status
    assert status.sample_count == 0
    assert decode_reason(status.unavailable_reason) is Reason.TOO_FEW_SAMPLES
    assert "15, and its --min-samples is 16" in status.unavailable_reason
    np.savez(tmp_path / "b.npz", x=[15], y=[0])
    watcher.next_reload_at = 0
    assert watcher.reload_if_due().status.sample_count == 16


def test_large_held_out_fraction_cannot_leave_too_few_training_samples():
    assert prepare_dataset(make_samples(300), DataConfig(held_out_fraction=0.99), None, DISCLOSURE_NAMES).split is None


def test_few_held_out_samples_are_neither_scored_nor_trained_on():
    dataset = prepare_dataset(make_samples(300), DataConfig(held_out_fraction=0.02), None, DISCLOSURE_NAMES)
    assert (dataset.split.held_out, dataset.status.dataset_stats.held_out) == (None, 0)
    held_out_count = 300 - dataset.status.sample_count
    assert dataset.status.dataset_stats.skipped == {SkipReason.TOO_FEW_HELD_OUT: held_out_count}


def test_feature_moments_respect_raised_minimum():
    data_config = DataConfig(data_spec=SPEC.data, standardise=True)
    dataset = prepare_dataset(make_samples(60), data_config, None, DISCLOSURE_NAMES, min_samples=61)
    assert dataset.status.feature_moments.sample_count == 0


@pytest.mark.parametrize(
    "plan",
    [{"steps": 1, "batch_size": 1}, {"steps": 3, "batch_size": 2}, {"steps": 99, "batch_size": 1, "deadline_s": 1}],
)
def test_short_job_uses_the_minimum(plan):
    result, batches = run_job(100, **plan)
    assert result.step_count == len(batches)
    assert 16 <= len(set().union(*batches)) <= 18


def test_small_batches_are_kept_in_a_job_that_is_long_enough():
    _, batches = run_job(100, steps=8, batch_size=2)
    assert list(map(len, batches)) == [2] * 8


def test_last_batch_of_an_epoch_has_the_minimum():
    _, batches = run_job(33, steps=2, batch_size=32)
    assert list(map(len, batches)) == [32, 16]
    assert len(set().union(*batches)) == 33


def test_job_stopped_below_the_minimum_gives_no_update():
    class InterruptingCallback(StepCallback):
        def on_step_end(self, step_count, get_progress):
            return "it is too hot"

    result, _ = run_job(100, InterruptingCallback(), steps=99, batch_size=4)
    assert isinstance(result, TrainingFailed)
    assert result.reason == "it is too hot before it had used 16 samples (--min-samples)"
