"""Tests masking and privacy budgets with the installed coordinator, key holder and agents on a real broker."""

import json
import re
import shutil
import sys
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

import covey
from coordinator.broker import find_free_port
from coordinator.core.events import DeviceFrameReceived
from coordinator.core.state_machine import CoordinatorCore
from coordinator.dashboard.prometheus_metrics import render_prometheus_metrics
from coordinator.dashboard.run_records import RunRecords
from coordinator.dashboard.snapshot import build_dashboard_snapshot
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace
from covey.keyholder.store import KeyholderStore
from fleet_protocol import masking, secure_random
from fleet_protocol.messages import Envelope, EvaluationResult, FeatureMoments, KeyholderResponse, UpdateMessage
from fleet_protocol.privacy_accounting import compute_epsilon, compute_noise_multiplier
from fleet_protocol.topics import KEYHOLDER_NAME
from fleet_protocol.transfer import Chunk
from scripts.benchmarks.harness import COORDINATOR, FleetHarness
from tests.support.processes import (
    BIN_DIRECTORY,
    build_set_arguments,
    needs_mosquitto,
    run_command,
    run_failing_command,
    run_json_command,
)

pytestmark = needs_mosquitto

BATCH_NORM_MODEL_SOURCE = """\
from torch import nn


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
"""
AGENT_ONLY_COVEY_SOURCE = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "rich", "coordinator", "scipy"]))
from covey.__main__ import main
main()
"""
MASKED_SETTINGS = {"privacy.masking": "true", "stop.accuracy": "", "fleet.wait_for": 3}
MASKED_OPTIONS = build_set_arguments(privacy__masking="true", stop__accuracy=0.9)
DEVICE_NAMES = ("a", "b", "c")


class MaskingHarness(FleetHarness):
    """Sets up masking as the manual describes: each operator uses only what the others' commands print."""

    @property
    def keyholder_bundle_path(self):
        return self.work_directory / "keyholder.bundle"

    def start_keyholder_and_agents(self, **options_by_device):
        self.start_broker()
        broker_options = build_set_arguments(**self.get_broker_settings(None))
        run_json_command("enroll", self.project, "--keyholder", "-o", self.keyholder_bundle_path, *broker_options)
        public_key = run_json_command("keyholder", "show", self.keyholder_bundle_path)["key"]
        self.start_process(KEYHOLDER_NAME, BIN_DIRECTORY / "covey", "keyholder", "run", self.keyholder_bundle_path)
        for name in DEVICE_NAMES:
            self.start_agent(name, "--require=masking", "--keyholder", public_key, *options_by_device.get(name, ()))
        self.fingerprints = {name: self._wait_for_fingerprint(name) for name in DEVICE_NAMES}

    def _wait_for_fingerprint(self, name):
        return self.wait_until(lambda: re.search(rf"this is {name} (\w{{32}})", self.read_log(name)))[1]

    def approve_devices(self):
        arguments = [argument for pair in self.fingerprints.items() for argument in pair]
        assert run_command("keyholder", "approve", self.keyholder_bundle_path, *arguments).returncode == 0


class RecordedMaskedRun(NamedTuple):
    harness: MaskingHarness
    summary: covey.RunSummary
    events: list[DeviceFrameReceived]
    """Every frame that the coordinator received."""
    doctor_output: str
    """The output of `covey-agent doctor` on device `a`."""

    @property
    def payloads(self):
        return {event.frame.digest: bytes(event.frame.data) for event in self.events if isinstance(event.frame, Chunk)}

    def list_messages(self, message_type):
        envelopes = [event.frame for event in self.events if isinstance(event.frame, Envelope)]
        return [message for envelope in envelopes for message in envelope.messages if isinstance(message, message_type)]

    def list_uploaded_updates(self):
        payloads = self.payloads
        return [update for update in self.list_messages(UpdateMessage) if update.payload.digest in payloads]

    def read_decapsulation_key(self):
        with KeyholderStore(self.harness.work_directory / "keyholder.bundle.state/book.v1") as store:
            return store.decapsulation_key


@pytest.fixture(scope="module")
def masked_run(digits_template, tmp_path_factory):
    directory = tmp_path_factory.mktemp("masked")
    project = shutil.copytree(digits_template, directory / "project")
    events = []
    handle_event = CoordinatorCore.handle_event

    def record_and_handle_event(core, event, now):
        if isinstance(event, DeviceFrameReceived):
            events.append(event)
        return handle_event(core, event, now)

    with ProcessGroup() as process_group, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(CoordinatorCore, "handle_event", record_and_handle_event)
        harness = MaskingHarness(project, directory, process_group)
        harness.start_keyholder_and_agents()
        harness.approve_devices()
        overrides = harness.get_broker_settings(None) | {"privacy.masking": True, "stop.accuracy": 0.9}
        summary = covey.run(project, overrides=overrides)
        options = ["--data", project / "train.npz", "--state", harness.get_state_directory("a")]
        doctor_output = run_command("doctor", directory / "a.bundle", *options, program="covey-agent").stdout
    return RecordedMaskedRun(harness, summary, events, doctor_output)


def test_masked_run_reaches_target_accuracy(masked_run):
    assert masked_run.summary.stopped_by == "accuracy"
    assert masked_run.summary.masked
    assert masked_run.summary.epsilon is None


def test_doctor_shows_device_fingerprint(masked_run):
    assert masked_run.harness.fingerprints["a"] in masked_run.doctor_output


def test_devices_upload_no_payload_except_updates(masked_run):
    device_frames = [event.frame for event in masked_run.events if event.device_name != KEYHOLDER_NAME]
    uploaded_digests = {frame.digest for frame in device_frames if isinstance(frame, Chunk)}
    assert len(uploaded_digests) >= 6
    assert uploaded_digests == {update.payload.digest for update in masked_run.list_uploaded_updates()}


def test_devices_report_no_loss_score_or_feature_moments(masked_run):
    updates = masked_run.list_messages(UpdateMessage)
    assert updates
    assert not any(update.loss or update.loss_rms for update in updates)
    assert not any(result.score for result in masked_run.list_messages(EvaluationResult))
    assert not any(moments.values for moments in masked_run.list_messages(FeatureMoments))


def test_project_directory_does_not_contain_decapsulation_key(masked_run):
    decapsulation_key = masked_run.read_decapsulation_key().encode()
    for path in masked_run.harness.project.rglob("*"):
        assert not path.is_file() or decapsulation_key not in path.read_bytes(), path


def test_masked_update_is_uniform_noise_without_decapsulation_key(masked_run):
    payloads = masked_run.payloads
    updates = masked_run.list_uploaded_updates()[:6]
    element_count = updates[0].encapsulated_seed.element_count
    masked_vectors = [
        masking.decode_masked_vector(payloads[update.payload.digest], element_count) for update in updates
    ]
    mask_sums = [
        masking.decode_masked_vector(payloads[response.mask_sum_ref.digest], element_count)
        for response in masked_run.list_messages(KeyholderResponse)
        if response.mask_sum_ref and response.mask_sum_ref.digest in payloads
    ]
    assert mask_sums
    decapsulation_key = masked_run.read_decapsulation_key()
    for update, masked_vector in zip(updates, masked_vectors, strict=True):
        mask = np.zeros_like(masked_vector)
        secure_random.add_mask(mask, masking.decapsulate_seed(update.encapsulated_seed, decapsulation_key))
        plain_update = masking.decode_fixed_point(masked_vector - mask, 4)
        assert 0.01 < np.linalg.norm(plain_update) <= 4
        # The coordinator can compute the vector itself, and its difference from another update or a sum of masks.
        candidates = [masked_vector]
        candidates += [masked_vector - other for other in masked_vectors if (other != masked_vector).any()]
        candidates += [8 * masked_vector - mask_sum for mask_sum in mask_sums]
        for candidate in candidates:
            values = candidate.view(np.int32) / 2**31
            assert values.std() == pytest.approx(3**-0.5, rel=0.05)  # This is the deviation of U(-1, 1).
            assert abs(np.corrcoef(values, plain_update)[0, 1]) < 6 / element_count**0.5


@pytest.mark.full
def test_privacy_budget_is_enforced_across_kills_and_runs(digits, tmp_path, children):
    harness = MaskingHarness(digits, tmp_path, children)
    harness.start_keyholder_and_agents(a=["--require=noise", "--epsilon=8", "--delta=1e-5", "--step-seconds=0.01"])
    budget = {"privacy.epsilon": 8, "privacy.delta": 1e-5, "privacy.local": "true", "privacy.releases": 30}
    settings = MASKED_SETTINGS | budget

    # Nothing is spent before the key holder approves the devices.
    harness.start_coordinator(settings)
    unapproved = harness.wait_for_status(lambda run: "3 await `covey keyholder approve`" in (run.waiting or ""))
    assert (unapproved.updates, unapproved.epsilon) == (0, 0)
    harness.approve_devices()
    harness.wait_for_status(lambda run: run.versions >= 2)

    # A release that awaits the key holder is already charged.
    harness.kill(KEYHOLDER_NAME)
    stalled = harness.wait_for_status(lambda run: "key holder does not answer" in (run.waiting or ""))
    assert "waiting: the key holder does not answer" in run_command("status", digits).stdout
    harness.kill(COORDINATOR)
    release_count = stalled.versions + 1
    assert stalled.updates == 3 * release_count
    noise_multiplier = compute_noise_multiplier(8, 30, 1e-5)
    assert stalled.epsilon == pytest.approx(compute_epsilon(noise_multiplier, release_count, 1e-5))

    # The run resumes only with the same budget, and stops when that is spent.
    options_without_budget = build_set_arguments(**harness.get_broker_settings(None), **MASKED_SETTINGS)
    assert "[privacy] has changed" in run_failing_command("run", digits, *options_without_budget)
    harness.restart(KEYHOLDER_NAME)
    harness.restart(COORDINATOR)
    assert harness.wait_for_exit(COORDINATOR) == 0
    finished = run_json_command("status", digits)
    assert (finished["stopped_by"], finished["versions"], finished["updates"]) == ("budget", 30, 90)
    assert 7.999 < finished["epsilon"] <= 8
    assert "Spent the privacy budget" in harness.read_log(COORDINATOR)

    # A new run does not reset the budget.
    harness.start_coordinator(settings, "--fresh")
    assert harness.wait_for_exit(COORDINATOR) == 0
    second_run = covey.status(digits)
    assert (second_run.stopped_by, second_run.updates) == ("budget", 0)

    # The devices enforce their own requirements against a larger budget, and against a run without masking.
    harness.start_coordinator(settings | {"privacy.epsilon": 30}, "--fresh")
    harness.wait_for_status(lambda run: run.devices and "exceed its own budget" in (run.devices[0].problem or ""))
    harness.stop(COORDINATOR)
    harness.start_coordinator({"stop.accuracy": ""}, "--fresh")

    def have_all_devices_declined(run):
        problems = [device.problem or "" for device in run.devices]
        return run.method == "default" and sum("requires masking" in problem for problem in problems) == 3

    assert harness.wait_for_status(have_all_devices_declined).updates == 0


@pytest.mark.full
def test_keyholder_connects_over_tls_without_coordinator_libraries(digits, tmp_path, children):
    broker_settings = {"broker.address": "127.0.0.1", "broker.port": find_free_port()}
    bundle_path = covey.enroll_keyholder(digits, tmp_path / "keyholder.bundle", overrides=broker_settings)
    assert json.loads(bundle_path.read_text())["broker"]["url"].startswith("mqtts://")
    harness = FleetHarness(digits, tmp_path, children)
    arguments = ["keyholder", "run", bundle_path]
    harness.start_process(KEYHOLDER_NAME, sys.executable, "-c", AGENT_ONLY_COVEY_SOURCE, *arguments, "--minimum=4")
    harness.start_coordinator(MASKED_SETTINGS | broker_settings)
    harness.wait_for_status(lambda run: run.waiting == "a release needs 4 devices; 0 can take part")
    assert "already running" in run_failing_command(*arguments)


def test_masking_does_not_change_simulated_model(digits, tmp_path):
    (digits / "model.py").write_text(BATCH_NORM_MODEL_SOURCE)
    overrides = {"method.name": "private", "stop.accuracy": None, "stop.versions": 6, "fleet.slowdown": [1, 2.3]}

    def simulate_and_export(is_masked):
        summary = covey.simulate(digits, overrides=overrides | {"privacy.masking": is_masked})
        assert summary.masked == is_masked
        assert summary.accuracy > 0.6
        return load_file(covey.export(digits, tmp_path / "model.safetensors"))

    unmasked_tensors = simulate_and_export(is_masked=False)
    masked_tensors = simulate_and_export(is_masked=True)
    for name, unmasked_tensor in unmasked_tensors.items():
        np.testing.assert_allclose(masked_tensors[name], unmasked_tensor, atol=5e-3, rtol=5e-3)


@pytest.mark.full
@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("is_masked", [False, True])
def test_batch_norm_trains_in_each_privacy_mode(is_masked, is_local, digits, tmp_path):
    (digits / "model.py").write_text(BATCH_NORM_MODEL_SOURCE)
    overrides = {"privacy.masking": is_masked, "privacy.local": is_local, "privacy.epsilon": 1000 if is_local else 50}
    summary = covey.simulate(digits, overrides=overrides | {"fleet.devices": 50, "stop.accuracy": None})
    assert summary.stopped_by == "budget"
    assert summary.epsilon <= summary.budget
    assert summary.accuracy > 0.4
    assert all(evaluation.loss is not None for evaluation in covey.history(digits))
    variances = load_file(covey.export(digits, tmp_path / "model.safetensors"))["2.running_var"]
    assert np.isfinite(variances).all()
    assert (variances > 0).all()
    assert (variances != 1).any()


@pytest.mark.full
def test_emulate_starts_keyholder(digits):
    summary = run_json_command("emulate", digits, *MASKED_OPTIONS, *build_set_arguments(fleet__devices=4))
    assert summary["stopped_by"] == "accuracy"


@pytest.mark.full
def test_compare_starts_keyholder(digits):
    result = run_json_command("compare", digits, "--methods=private,private:privacy.masking=true", "--seeds=1")
    assert [method["reached"] for method in result["methods"]] == [1, 1]


@pytest.mark.full
def test_check_estimates_traffic_of_masked_run(digits):
    options = build_set_arguments(privacy__epsilon=2, method__buffer_size=50)
    assert run_json_command("check", digits, *MASKED_OPTIONS, *options)["traffic"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("option", "expected_cause"),
    [("--set=fleet.devices=2", "3 different devices"), ("--engine=compose", "needs a key holder")],
)
def test_emulate_rejects_fleet_that_cannot_mask(digits, option, expected_cause):
    assert expected_cause in run_failing_command("emulate", digits, *MASKED_OPTIONS, option)


def test_spent_epsilon_appears_in_status_metrics_and_dashboard(digits):
    summary = covey.simulate(digits, overrides={"privacy.epsilon": 2, "privacy.releases": 3})
    assert run_json_command("status", digits)["epsilon"] == summary.epsilon == pytest.approx(2)
    assert "epsilon 2 of 2 at delta 1e-05" in run_command("status", digits).stdout
    with Workspace(digits).open_run() as store:
        records = RunRecords.from_store(store, is_running=False)
    assert f"covey_privacy_epsilon {summary.epsilon}" in render_prometheus_metrics(records).decode()
    dashboard_run = build_dashboard_snapshot(records)["run"]
    assert (dashboard_run["epsilon"], dashboard_run["stopped_by"]) == (summary.epsilon, "budget")
