"""Control variates, and the vectors that are attached to a job."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import covey
from coordinator.methods.registry import PRESETS
from coordinator.methods.scaffold import CONTROL_VARIATES, compute_drift_correction
from coordinator.methods.synchronous import FedAvg
from edge_agent.core.events import CheckpointRestored, PendingUpdate, TrainingRequest
from edge_agent.core.state_machine import AgentCore
from edge_agent.storage import job_checkpoint
from edge_agent.training.job_runner import StepCallback, run_training_job
from fleet_protocol import tensors
from fleet_protocol.messages import Job, JobId
from fleet_protocol.plans import GRADIENT_CORRECTION_KEY, TrainingPlan
from tests.support.method_harness import AggregatorHarness, collect_sent_jobs, create_quadratic_fleet, make_vector
from tests.support.quadratic_model import FAKE_GRAPH, QuadraticTrainer, make_quadratic_spec, make_samples_with_optimum

CURVATURES = (1, 4)
OPTIMA = (0, 1)
"""The losses w^2 / 2 and 2 (w - 1)^2, whose mean has its minimum at 0.8."""


def simulate_job(harness, index):
    """Return the arguments of `add_update` for ten steps at a learning rate of 0.1."""
    attached = harness.recipe.attach(harness.devices[index], harness.run)
    correction = float(attached.get(GRADIENT_CORRECTION_KEY, [0])[0])
    initial_weight = float(harness.run.weights[0])
    weight = initial_weight
    for _ in range(10):
        weight -= 0.1 * (CURVATURES[index] * (weight - OPTIMA[index]) + correction)
    return {
        "device_index": index,
        "delta": weight - initial_weight,
        "step_count": 10,
        "learning_rate": 0.1,
        "attached": attached,
    }


def run_rounds(harness, round_count):
    for _ in range(round_count):
        for job in [simulate_job(harness, 0), simulate_job(harness, 1)]:
            harness.add_update(**job)
        harness.apply_server_step()
    return harness.run.weights[0]


def get_control_variates(harness):
    return [CONTROL_VARIATES.get_vector(device.name, harness.run)[0] for device in harness.devices]


def test_scaffold_converges_to_global_optimum():
    harness = AggregatorHarness("scaffold", sample_counts=(1, 1))
    assert run_rounds(harness, 1) == pytest.approx((1 - 0.6**10) / 2)
    assert get_control_variates(harness) == pytest.approx([0, -(1 - 0.6**10)])
    assert run_rounds(harness, 1) == pytest.approx(0.685221, abs=1e-5)
    assert run_rounds(harness, 50) == pytest.approx(0.8, abs=1e-5)
    # Each control variate converges to its device's gradient at the optimum.
    assert get_control_variates(harness) == pytest.approx([0.8, -0.8], abs=1e-5)


def test_fedavg_converges_to_biased_point():
    assert run_rounds(AggregatorHarness("fedavg", sample_counts=(1, 1)), 50) == pytest.approx(0.604126, abs=1e-5)


def test_update_frequency_does_not_bias_scaffold_async():
    harness = AggregatorHarness("scaffold-async", sample_counts=(1, 1), server_rate=0.5 * 2**0.5)
    jobs = {index: (0, simulate_job(harness, index)) for index in (0, 1)}
    for index in [0, 0, 0, 1] * 100:
        version, job = jobs[index]
        harness.add_update(**job, staleness=harness.run.version - version)
        harness.apply_server_step()
        jobs[index] = harness.run.version, simulate_job(harness, index)
    assert harness.run.weights == pytest.approx([0.8], abs=1e-5)


def test_corrections_sum_to_zero_over_members_that_train_each_weight():
    harness = AggregatorHarness("scaffold", sample_counts=(1, 3, 4, 9), initial_weights=[0, 0])
    for index, delta, offset in ((0, [1, 2], 0), (1, [5, 7], 0), (2, [0, 3], 1), (3, [8, 8], 0)):
        harness.add_update(index, delta, offset=offset)
    harness.devices[3].is_excluded = True
    harness.run.fleet.file(harness.devices[3])
    corrections = [
        compute_drift_correction(device, harness.run)[GRADIENT_CORRECTION_KEY] for device in harness.devices[:3]
    ]
    assert corrections[0][0] + 3 * corrections[1][0] == pytest.approx(0, abs=1e-6)
    assert corrections[0][1] + 3 * corrections[1][1] + 4 * corrections[2][1] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("training", [{}, {"momentum": 0.5}, {"deadline_seconds": 1.5}], ids=str)
def test_slow_devices_keep_their_weight_on_unreliable_link(training):
    network_faults = {"drop_probability": 0.05, "duplicate_probability": 0.1, "max_delay_s": 0.05}
    fleet = create_quadratic_fleet(
        "scaffold-async", [(0, 1), (0, 1), (1, 4), (1, 4)], settings_overrides={"training": training}, **network_faults
    )
    assert fleet.run(duration_s=250).weights == pytest.approx([0.5], abs=0.001)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"training": {"optimiser": "adam"}}, 'optimiser = "sgd"'),
        ({"compression": {"upload": "top-k"}}, "whole deltas"),
    ],
)
def test_settings_that_corrupt_control_variates_are_rejected(sections, message):
    with pytest.raises(covey.CoveyError, match=message):
        create_quadratic_fleet("scaffold", [(0, 1)], settings_overrides=sections)


def test_attachment_is_sent_after_coordinator_restart(tmp_path):
    fleet = create_quadratic_fleet("scaffold", [(0, 1), (1, 1)], run_directory=tmp_path)
    while not (job_keys := [key for key, job in collect_sent_jobs(fleet).items() if job.plan.attached]):
        fleet.process_next_event()
    fleet.restart_coordinator()
    fleet.run(duration_s=10)
    assert [fleet.update_acks[key] for key in job_keys] == [None, None]


def create_request(attachment_name):
    weights = tensors.encode_weights(make_vector([1, 1]))
    attached = tensors.encode_weights(make_vector([0, 2]))
    plan = TrainingPlan(steps=2, batch_size=1, learning_rate=0.5, attached={attachment_name: attached.ref})
    job = Job(id=JobId(run_id="a" * 12, number=1), version=0, graph=FAKE_GRAPH.ref, weights=weights.ref, plan=plan)
    return TrainingRequest(job, weights.data, attachments={attachment_name: attached.data})


@pytest.fixture
def corrected_job():
    """A finished job of two steps with a gradient correction, and the encoded checkpoint of each step."""

    class CheckpointingCallback(StepCallback):
        def on_step_end(self, step_count, get_progress):
            checkpoints.append(job_checkpoint.encode_job_checkpoint(replace(request, progress=get_progress())))

    checkpoints = []
    request = create_request(GRADIENT_CORRECTION_KEY)
    trainer = QuadraticTrainer(make_quadratic_spec(2))
    result = run_training_job(trainer, make_samples_with_optimum(0), request, CheckpointingCallback())
    return SimpleNamespace(job=request.job, trainer=trainer, result=result, checkpoints=checkpoints)


def test_correction_is_added_to_each_gradient(corrected_job):
    # The first weight goes from 1 to 0.5 to 0.25. The second, with a correction of 2, goes from 1 to -0.5 to -1.25.
    assert corrected_job.trainer.weights == pytest.approx([0.25, -1.25])


def test_result_reports_root_mean_square_of_losses(corrected_job):
    assert corrected_job.result.loss_rms == pytest.approx(((0.5**2 + 0.125**2) / 2) ** 0.5, rel=1e-3)


def test_restored_job_keeps_its_attachment_and_losses(corrected_job):
    checkpoint = job_checkpoint.decode_job_checkpoint(corrected_job.checkpoints[0])
    actions = AgentCore("b" * 12, 1, FAKE_GRAPH.ref.digest).handle_event(CheckpointRestored(checkpoint), 0)
    trainer = corrected_job.trainer
    assert run_training_job(trainer, make_samples_with_optimum(0), actions[-1], StepCallback()) == corrected_job.result


def test_pending_update_round_trips(corrected_job):
    content = job_checkpoint.encode_job_checkpoint(PendingUpdate(corrected_job.job, corrected_job.result))
    assert job_checkpoint.decode_job_checkpoint(content).result == corrected_job.result


def test_device_declines_unknown_attachment(monkeypatch):
    class UnknownAttachmentPreset(FedAvg):
        def recipe(self):
            return replace(super().recipe(), attach=lambda device, run: {"teacher": np.ones_like(run.weights)})

    monkeypatch.setitem(PRESETS, "unknown-attachment", UnknownAttachmentPreset)
    fleet = create_quadratic_fleet("unknown-attachment", [(0, 1)]).run(duration_s=5)
    assert "does not support teacher" in fleet.core.fleet.devices["0"].last_error
