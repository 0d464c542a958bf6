"""Tests job checkpoints: resuming from them, recovering from corruption, and the write budget."""

import errno
import queue
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from edge_agent import worker
from edge_agent.config.options import AgentOptions
from edge_agent.core.events import PendingUpdate, TrainingCompleted, TrainingProgress, TrainingRequest
from edge_agent.data.dataset_watcher import DatasetWatcher
from edge_agent.storage import state_store
from edge_agent.storage.served_model_store import ServedModelStore
from edge_agent.storage.state_store import AgentStateStore, WriteBudget
from edge_agent.system.hardware_sensors import HardwareSensors
from edge_agent.training.job_runner import StepCallback, run_training_job
from edge_agent.training.procedures import LOADED_PROCEDURES, TrainingProcedure
from fleet_protocol import tensors
from fleet_protocol.codecs import compress_graph
from fleet_protocol.messages import Job, JobId
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob
from model_runtime.data import Samples
from tests.support.file_corruption import BASIC_CORRUPTIONS
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_quadratic_spec

SAMPLES = Samples(np.zeros(50), np.arange(50.0))


def make_request(size=3):
    weights = tensors.encode_weights(np.zeros(size, np.float32))
    job = Job(
        id=JobId(run_id="a" * 12, number=1),
        version=0,
        graph=FAKE_GRAPH.ref,
        weights=weights.ref,
        plan=TrainingPlan(steps=20, proximal=0.5, batch_size=4, learning_rate=0.1),
    )
    return TrainingRequest(job, weights.data)


def make_checkpoint(step_count, size=3):
    return replace(make_request(size), progress=TrainingProgress(step_count, 1.0, 1.0, np.ones(size, np.float32)))


def test_resumed_job_matches_uninterrupted_job(tmp_path):
    class SaveAtStepSeven(StepCallback):
        def on_step_end(self, step_count, get_progress):
            if step_count == 7:
                AgentStateStore(tmp_path).save_job_checkpoint(replace(make_request(), progress=get_progress()))

    uninterrupted_result = run_training_job(
        QuadraticTrainer(make_quadratic_spec(3)), SAMPLES, make_request(), SaveAtStepSeven(1.0)
    )
    checkpoint = AgentStateStore(tmp_path).load_job_checkpoint()
    assert checkpoint.completed_step_count == 7
    assert (
        run_training_job(QuadraticTrainer(make_quadratic_spec(3)), SAMPLES, checkpoint, StepCallback(1.0))
        == uninterrupted_result
    )


@pytest.mark.parametrize("corrupt", BASIC_CORRUPTIONS)
def test_corrupt_checkpoint_falls_back_to_previous_with_warning(corrupt, tmp_path, caplog):
    store = AgentStateStore(tmp_path)
    request = make_checkpoint(5)
    store.save_job_checkpoint(request)
    store.save_job_checkpoint(PendingUpdate(request.job, TrainingCompleted(request.job.id, 20, 1.0, 1.0, FAKE_GRAPH)))
    assert AgentStateStore(tmp_path).load_job_checkpoint().result.payload == FAKE_GRAPH
    assert not caplog.text
    corrupt(tmp_path / "work.v1")
    assert AgentStateStore(tmp_path).load_job_checkpoint().completed_step_count == 5
    assert "any work after step 5 of its job is lost" in caplog.text


@pytest.mark.parametrize("corrupt", BASIC_CORRUPTIONS)
def test_corrupt_previous_checkpoint_or_graph_loses_no_progress(corrupt, tmp_path):
    store = AgentStateStore(tmp_path)
    store.save_graph(FAKE_GRAPH)
    for step_count in (5, 9):
        store.save_job_checkpoint(make_checkpoint(step_count))
    assert store.compute_graph_digest() == FAKE_GRAPH.ref.digest
    for name in ("earlier.v1", "graph.v1"):
        corrupt(tmp_path / name)
    assert AgentStateStore(tmp_path).load_job_checkpoint().completed_step_count == 9
    assert AgentStateStore(tmp_path).compute_graph_digest() != FAKE_GRAPH.ref.digest


def test_job_without_valid_checkpoint_is_reported_lost(tmp_path, caplog):
    AgentStateStore(tmp_path).save_job_checkpoint(make_checkpoint(5))
    BASIC_CORRUPTIONS[0](tmp_path / "work.v1")
    assert AgentStateStore(tmp_path).load_job_checkpoint() is None
    assert "the progress of its job is lost" in caplog.text


def test_full_disk_is_logged_once_and_not_fatal(tmp_path, monkeypatch, caplog):
    def raise_disk_full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = AgentStateStore(tmp_path)
    store.save_job_checkpoint(make_checkpoint(5))
    monkeypatch.setattr(state_store, "write_atomically", raise_disk_full)
    store.save_graph(FAKE_GRAPH)
    for step_count in (6, 7):
        store.save_job_checkpoint(make_checkpoint(step_count))
    assert store.load_graph() == FAKE_GRAPH.data
    assert caplog.text.count("No space left") == 1
    assert AgentStateStore(tmp_path).load_job_checkpoint().completed_step_count == 5


@pytest.mark.parametrize("size", [100, 50_000, 1_250_000])
def test_checkpoints_stay_within_hourly_budget_and_leave_reserve_for_update(size, tmp_path, monkeypatch):
    now = 0
    writes = []
    request = make_checkpoint(5, size)
    encoded = state_store.job_checkpoint.encode_job_checkpoint(request)
    monkeypatch.setattr(state_store, "WriteBudget", partial(WriteBudget, clock=lambda: now))
    monkeypatch.setattr(state_store.job_checkpoint, "encode_job_checkpoint", lambda _: encoded)
    monkeypatch.setattr(state_store, "write_atomically", lambda path, content: writes.append((now, len(content))))
    store = AgentStateStore(tmp_path)
    for now in range(0, 3 * 3600, int(worker.CHECKPOINT_INTERVAL_S)):  # noqa: B007
        store.save_job_checkpoint(request)
    hourly_bytes = [
        sum(size for written_at, size in writes if start <= written_at < start + 3600) for start in range(0, 7200, 600)
    ]
    assert min(hourly_bytes) > 0
    assert max(hourly_bytes) <= state_store.DEFAULT_WRITE_BUDGET_MB * 1e6
    write_count = len(writes)
    store.save_job_checkpoint(
        PendingUpdate(
            request.job,
            TrainingCompleted(request.job.id, 20, 1.0, 1.0, tensors.encode_weights(request.progress.weights)),
        )
    )
    assert len(writes) == write_count + 1


def test_worker_reports_trainer_exception_and_runs_next_job(tmp_path, monkeypatch):
    def raise_overflow(*_):
        raise OverflowError("a secret sample")

    monkeypatch.setitem(LOADED_PROCEDURES, "failing", TrainingProcedure(raise_overflow))
    monkeypatch.setattr(worker, "load_trainer", lambda *_: (QuadraticTrainer(make_quadratic_spec(3)), False))
    results = queue.Queue()
    request = make_request()
    store = AgentStateStore(tmp_path)
    store.save_graph(Blob.from_bytes(compress_graph(FAKE_GRAPH.data)))
    np.savez(tmp_path / "data.npz", x=SAMPLES.x, y=SAMPLES.y)
    (watcher := DatasetWatcher(tmp_path / "data.npz", AgentOptions(), b"")).reload_if_due()
    training_worker = worker.TrainingWorker(
        watcher,
        store,
        ServedModelStore(tmp_path),
        HardwareSensors(sysfs_root=tmp_path),
        results.put,
        AgentOptions(),
        run_training_job,
    )
    plan = request.job.plan.model_copy(update={"procedure": "failing"})
    training_worker.start_job(
        replace(request, job=request.job.model_copy(update={"plan": plan})), privacy_enforcer=None
    )
    failure = results.get(timeout=60)
    assert "OverflowError" in failure.reason
    assert "secret" not in failure.reason
    assert "secret" in failure.detail
    training_worker.start_job(request, privacy_enforcer=None)
    assert results.get(timeout=60).step_count == 20
    training_worker.close()
