"""Tests the state that a procedure retains on the device, and what it may return besides its update."""

import numpy as np
import pytest

from edge_agent.core.events import TrainingFailed, TrainingRequest
from edge_agent.storage.state_store import AgentStateStore
from edge_agent.training.client_state import LOCAL_MODEL_KEY, ClientState
from edge_agent.training.job_runner import StepCallback, run_training_job
from fleet_protocol import codecs, tensors
from fleet_protocol.messages import Job, JobId
from fleet_protocol.plans import START_WEIGHTS_KEY, TrainingPlan
from model_runtime.data import Samples
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_quadratic_spec, make_samples_with_optimum

ZERO_WEIGHTS = tensors.encode_weights(np.zeros(1, np.float32))


def make_request(run_id="a" * 12, rollback_epoch=0, vectors=None, **plan):
    blobs = {name: tensors.encode_weights(np.float32(values)) for name, values in (vectors or {}).items()}
    refs = {name: blob.ref for name, blob in blobs.items()}
    plan = TrainingPlan(steps=1, batch_size=1, learning_rate=0.5, attached=refs, **plan)
    job = Job(
        id=JobId(run_id=run_id, number=1),
        version=0,
        graph=FAKE_GRAPH.ref,
        weights=ZERO_WEIGHTS.ref,
        rollback_epoch=rollback_epoch,
        plan=plan,
    )
    return TrainingRequest(job, ZERO_WEIGHTS.data, attachments={name: blob.data for name, blob in blobs.items()})


def run_job(request, client_state=None, disclosures=()):
    """Run one step, which moves the weight halfway to the optimum of 8."""
    return run_training_job(
        QuadraticTrainer(make_quadratic_spec()),
        make_samples_with_optimum(8),
        request,
        StepCallback(),
        client_state,
        disclosures,
    )


def train_local_model(client_state, **job):
    """Train the local model for one job, check that the update is empty, and return the saved weight."""
    request = make_request(architecture=0, **job)
    result = run_job(request, client_state)
    assert [part.size for part in codecs.decode_update(result.payload.data, (), 0, None)] == [0, 0]
    return client_state.get_job_vectors(request.job)[LOCAL_MODEL_KEY][0]


def test_local_model_persists_across_jobs_and_restart(tmp_path):
    client_state = AgentStateStore(tmp_path).load_client_state()
    assert [train_local_model(client_state), train_local_model(client_state)] == [4, 6]
    assert train_local_model(AgentStateStore(tmp_path).load_client_state()) == 7


@pytest.mark.parametrize("job_changes", [{"run_id": "b" * 12}, {"rollback_epoch": 1}])
def test_new_run_or_rollback_resets_local_model(job_changes):
    client_state = ClientState()
    assert [train_local_model(client_state), train_local_model(client_state, **job_changes)] == [4, 4]


def test_zero_write_budget_saves_only_first_and_final_state(tmp_path):
    client_state = AgentStateStore(tmp_path, write_budget_mb=0).load_client_state()
    assert [train_local_model(client_state), train_local_model(client_state)] == [4, 6]
    assert AgentStateStore(tmp_path).load_client_state().get_run_vectors("a" * 12)[LOCAL_MODEL_KEY] == 4
    client_state.flush()
    assert AgentStateStore(tmp_path).load_client_state().get_run_vectors("a" * 12)[LOCAL_MODEL_KEY] == 6


def test_corrupt_file_resets_client_state(tmp_path):
    train_local_model(AgentStateStore(tmp_path).load_client_state())
    (tmp_path / "kept.v1").write_bytes((tmp_path / "kept.v1").read_bytes()[:-1] + b"?")
    assert train_local_model(AgentStateStore(tmp_path).load_client_state()) == 4


def test_delta_is_relative_to_start_weights():
    result = run_job(make_request(vectors={START_WEIGHTS_KEY: [6]}))
    assert codecs.decode_update(result.payload.data, (1,), 0, None)[0] == 1


def test_job_is_declined_without_consent_for_disclosure():
    result = run_job(make_request(returns={"class-counts": 2}), disclosures=("feature-sums",))
    assert result == TrainingFailed(result.job_id, "the method needs --share class-counts")


def test_class_counts_include_every_label():
    spec = make_quadratic_spec()
    request = make_request(returns={"class-counts": 4})
    spec = spec.model_copy(update={"data": spec.data.model_copy(update={"target_type": "int64", "class_count": 4})})
    samples = Samples(np.zeros(601), np.arange(601) % 3)
    result = run_training_job(
        QuadraticTrainer(spec), samples, request, StepCallback(), allowed_disclosures=["class-counts"]
    )
    assert codecs.decode_update(result.payload.data, (1,), 4, None)[1].tolist() == [201, 200, 200, 0]


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({"options": {"unknown": 1}}, "does not support unknown"),
        ({"returns": {"secrets": 1}}, "gives no secrets"),
        ({"procedure": "..client_state"}, "lacks the procedure"),
    ],
)
def test_job_with_unsupported_plan_is_declined(plan, reason):
    assert reason in run_job(make_request(**plan)).reason
