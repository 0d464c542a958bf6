"""Tests a data configuration that arrives during a job."""

import numpy as np
import pytest

from edge_agent.core.events import DatasetLoaded, DiscardJob, LoadDataset, ShutdownRequested, TrainingRequest
from edge_agent.core.state_machine import AgentCore
from fleet_protocol import tensors
from fleet_protocol.events import Connected
from fleet_protocol.messages import DataConfigNotice, Envelope, Job, JobId
from fleet_protocol.plans import TrainingPlan
from fleet_protocol.transfer import Blob
from tests.support.quadratic_model import FAKE_GRAPH

SESSION_ID = "a" * 12
WEIGHTS = tensors.encode_weights(np.zeros(1, np.float32))
DATA_CONFIG = Blob.from_bytes(b"a data configuration")
PLAN = TrainingPlan(steps=1, batch_size=1, learning_rate=1)
JOB = Job(id=JobId(run_id=SESSION_ID, number=1), version=0, graph=FAKE_GRAPH.ref, weights=WEIGHTS.ref, plan=PLAN)


def deliver_message(core, message):
    return core.handle_event(Envelope(session_id=SESSION_ID, messages=(message,)), 0)


@pytest.fixture
def interrupted_core():
    core = AgentCore(SESSION_ID, 1, FAKE_GRAPH.ref.digest)
    core.handle_event(Connected(), 0)
    deliver_message(core, JOB)
    assert isinstance(core.handle_event(WEIGHTS.get_chunks()[0], 0)[0], TrainingRequest)
    deliver_message(core, DataConfigNotice(data_config_ref=DATA_CONFIG.ref))
    assert core.handle_event(DATA_CONFIG.get_chunks()[0], 0) == [DiscardJob(), LoadDataset(DATA_CONFIG)]
    core.handle_event(DatasetLoaded(1, DATA_CONFIG.ref.short_digest), 0)
    return core


def test_job_restarts_when_offered_again(interrupted_core):
    assert deliver_message(interrupted_core, JOB) == [TrainingRequest(JOB, WEIGHTS.data)]


def test_shutdown_after_interruption_has_no_active_job(interrupted_core):
    interrupted_core.handle_event(ShutdownRequested(), 0)
    assert not interrupted_core.has_active_job
