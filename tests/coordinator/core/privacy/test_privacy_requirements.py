"""The privacy requirements that a device enforces, and the privacy settings that are rejected."""

import numpy as np
import pytest

import covey
from coordinator.project import read_settings
from covey.flashing.service_config import AgentServiceConfig
from edge_agent.core.events import TrainingCompleted, TrainingRequest
from edge_agent.training.job_runner import StepCallback, run_training_job
from edge_agent.training.privacy_enforcer import PrivacyEnforcer
from edge_agent.training.privacy_requirements import PrivacyRequirements
from fleet_protocol import keys, masking, tensors
from fleet_protocol.bundle import read_bundle
from fleet_protocol.errors import CoveyError
from fleet_protocol.messages import DatasetStats, Envelope, EvaluationResult, HeldOutScore, Job, JobId, StatusMessage
from fleet_protocol.plans import PrivacyParameters, TrainingPlan
from fleet_protocol.privacy_accounting import compute_noise_multiplier
from tests.support.file_corruption import ALL_CORRUPTIONS, delete_file
from tests.support.quadratic_model import QuadraticTrainer, make_quadratic_spec, make_samples_with_optimum

KEY, OTHER_KEY = (masking.derive_encapsulation_public_key(masking.generate_encapsulation_key()) for _ in range(2))
NOISE_REQUIREMENTS = PrivacyRequirements(["noise"], epsilon=4, delta=1e-5)


def run_job(requirements, state_directory, number=1, run="0", optimum=1, name="a", **protection):
    """Run one job in a newly started agent. Return its update, or the reason why it declined the job."""
    weights = tensors.encode_weights(np.zeros(1, np.float32))
    protection = PrivacyParameters(clip_norm=1, **protection) if protection else None
    plan = TrainingPlan(steps=3, batch_size=1, learning_rate=0.5, protection=protection)
    job = Job(id=JobId(run_id=run * 12, number=number), version=0, graph=weights.ref, weights=weights.ref, plan=plan)
    request = TrainingRequest(job, weights.data)
    enforcer = PrivacyEnforcer(name, keys.generate_private_key(), requirements, state_directory)
    result = run_training_job(
        QuadraticTrainer(make_quadratic_spec()),
        make_samples_with_optimum(optimum),
        request,
        StepCallback(),
        privacy_enforcer=enforcer,
    )
    return result if isinstance(result, TrainingCompleted) else result.reason


def test_required_masking_accepts_only_pinned_keyholder(tmp_path):
    requirements = PrivacyRequirements(["masking"], KEY)
    assert "requires masking" in run_job(requirements, tmp_path)
    assert "requires masking" in run_job(requirements, tmp_path, noise_multiplier=5)
    assert "not the one that it has pinned" in run_job(requirements, tmp_path, keyholder_public_key=OTHER_KEY)
    update = run_job(requirements, tmp_path, keyholder_public_key=KEY)
    assert (update.encapsulated_seed.keyholder_public_key, update.loss, update.loss_rms) == (KEY, 0, None)


def test_first_keyholder_key_is_pinned_unless_configured(tmp_path):
    assert run_job(PrivacyRequirements(), tmp_path, keyholder_public_key=KEY).encapsulated_seed
    assert "pinned" in run_job(PrivacyRequirements(), tmp_path, keyholder_public_key=OTHER_KEY)
    assert run_job(
        PrivacyRequirements(keyholder_key=OTHER_KEY), tmp_path, keyholder_public_key=OTHER_KEY
    ).encapsulated_seed


@pytest.mark.parametrize("corrupt_file", ALL_CORRUPTIONS)
def test_corrupt_pinned_key_never_silently_admits_another_keyholder(corrupt_file, tmp_path, caplog):
    assert run_job(PrivacyRequirements(), tmp_path, keyholder_public_key=KEY).encapsulated_seed
    for name in ("keyholder.v1", "keyholder-copy.v1", "keyholder.v1"):
        corrupt_file(tmp_path / name)
        assert "pinned" in run_job(PrivacyRequirements(), tmp_path, keyholder_public_key=OTHER_KEY)
        assert run_job(PrivacyRequirements(), tmp_path, keyholder_public_key=KEY).encapsulated_seed
    for path in tmp_path.glob("keyholder*"):
        corrupt_file(path)
    result = run_job(PrivacyRequirements(), tmp_path, keyholder_public_key=OTHER_KEY)
    # If both copies are deleted, the device is indistinguishable from a new one.
    assert f"trusts {OTHER_KEY}" in caplog.text if corrupt_file is delete_file else "storage is corrupt" in result
    assert run_job(PrivacyRequirements(keyholder_key=KEY), tmp_path, keyholder_public_key=KEY).encapsulated_seed


def test_device_budget_persists_across_restarts_and_runs(tmp_path):
    noise_multiplier = compute_noise_multiplier(4, 3, 1e-5)
    assert "requires local noise" in run_job(NOISE_REQUIREMENTS, tmp_path)
    assert "requires local noise" in run_job(NOISE_REQUIREMENTS, tmp_path, keyholder_public_key=KEY)
    assert "exceed its own budget" in run_job(NOISE_REQUIREMENTS, tmp_path, noise_multiplier=noise_multiplier / 2)
    assert all(
        isinstance(run_job(NOISE_REQUIREMENTS, tmp_path, run=run, noise_multiplier=noise_multiplier), TrainingCompleted)
        for run in "123"
    )
    assert "exceed its own budget of epsilon 4" in run_job(
        NOISE_REQUIREMENTS, tmp_path, run="4", noise_multiplier=noise_multiplier
    )


def test_job_is_never_noised_twice(tmp_path):
    assert isinstance(run_job(PrivacyRequirements(), tmp_path, noise_multiplier=50), TrainingCompleted)
    assert "never noises one twice" in run_job(PrivacyRequirements(), tmp_path, noise_multiplier=50)
    assert isinstance(run_job(PrivacyRequirements(), tmp_path, name="renamed", noise_multiplier=50), TrainingCompleted)


def test_unusable_ledger_declines_job(tmp_path):
    assert isinstance(run_job(PrivacyRequirements(), tmp_path, noise_multiplier=50), TrainingCompleted)
    for path in tmp_path.glob("ledger*"):
        path.write_bytes(path.read_bytes()[:-3])
    assert "ledger is corrupt" in run_job(NOISE_REQUIREMENTS, tmp_path, number=2, noise_multiplier=50)
    assert "cannot write its privacy ledger" in run_job(NOISE_REQUIREMENTS, tmp_path / "gone", noise_multiplier=50)


def test_divergence_is_not_reported_under_local_noise(tmp_path):
    assert run_job(NOISE_REQUIREMENTS, tmp_path, optimum=np.inf, noise_multiplier=50).step_count == 3


def test_device_with_requirements_redacts_scores():
    envelope = Envelope(
        messages=(EvaluationResult(weights_digest="0" * 64, is_served=True, score=HeldOutScore(version=1, samples=9)),)
    )
    assert PrivacyEnforcer(requirements=NOISE_REQUIREMENTS).redact_envelope(envelope).messages[0].score is None


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"required_protections": ["masking"]}, "needs --keyholder"),
        ({"required_protections": ["noise"], "epsilon": 1}, "must be used together"),
        ({"epsilon": 1, "delta": 1e-5}, "must be used together"),
        ({"required_protections": ["noise"], "epsilon": float("nan"), "delta": 1e-5}, "--epsilon is nan"),
        ({"keyholder_key": "short"}, "44 characters"),
        ({"required_protections": ["secrecy"]}, "takes masking or noise"),
    ],
)
def test_ineffective_requirements_are_rejected(options, expected_error):
    with pytest.raises(CoveyError, match=expected_error):
        PrivacyRequirements(**options)


def test_flash_writes_requirements_to_environment_file():
    environment = (
        AgentServiceConfig(privacy_requirements=PrivacyRequirements(["noise", "masking"], KEY, 4, 1e-5))
        .build_environment_files()["given.env"]
        .decode()
    )
    assert environment.split("\n")[:4] == [
        'COVEY_REQUIRE="masking noise"',
        f'COVEY_KEYHOLDER="{KEY}"',
        'COVEY_EPSILON="4"',
        'COVEY_DELTA="1e-05"',
    ]


def test_flash_rejects_disclosure_that_conflicts_with_requirements():
    with pytest.raises(CoveyError, match="would reveal what --require protects"):
        AgentServiceConfig(privacy_requirements=NOISE_REQUIREMENTS, disclosures=["class-scores"])


@pytest.mark.parametrize("setting", [{"privacy.masking": True}, {"privacy.epsilon": 3}, {"privacy.clip": 1}], ids=str)
def test_privacy_setting_selects_private_method(setting, digits):
    assert read_settings(digits, setting).method.name == "private"
    assert read_settings(digits, {"privacy.masking": False}).method.name == "default"


@pytest.mark.parametrize(
    ("setting", "expected_error"),
    [
        ({"method.name": "default"}, "individual, unclipped updates"),
        ({"method.name": "sageflow"}, "individual, unclipped updates"),
        ({"method.buffer_size": 2}, "greater than or equal to 3"),
        ({"method.weigh": "parts.py:part"}, "could single a device out"),
        ({"method.select": "parts.py:part"}, "could single a device out"),
        ({"compression.upload": "top-k"}, "cannot be masked"),
        ({"data.held_out": 0.2}, "carry no noise"),
        ({"data.standardise": True}, "without noise"),
        ({"privacy.epsilon": None, "privacy.local": True}, "set epsilon too"),
        ({"privacy.epsilon": None, "privacy.delta": 1e-5}, "set epsilon too"),
    ],
    ids=str,
)
def test_setting_that_voids_guarantee_is_rejected(setting, expected_error, digits):
    (digits / "parts.py").write_text("def part(*arguments):\n    return 1\n")
    with pytest.raises(CoveyError, match=expected_error):
        read_settings(digits, {"privacy.epsilon": 3} | setting)


def test_device_with_requirements_redacts_exact_counts():
    def redact_status(sample_count, **fields):
        status = StatusMessage(
            sample_count=sample_count,
            phase="idle",
            dataset_stats=DatasetStats(skipped={"unknown labels": 174}),
            **fields,
        )
        return (
            PrivacyEnforcer(requirements=NOISE_REQUIREMENTS).redact_envelope(Envelope(messages=(status,))).messages[0]
        )

    assert [redact_status(count).sample_count for count in (1, 256, 281, 512)] == [256, 256, 512, 512]
    assert redact_status(281).dataset_stats is None
    assert (
        redact_status(0, unavailable_reason="log.csv, line 7").unavailable_reason
        == "its data cannot be used; its log says why"
    )


def test_device_with_privacy_requirements_does_not_report_scaling_fit():
    envelope = Envelope(messages=(StatusMessage(sample_count=100, phase="idle", fits_scaling=False),))
    assert PrivacyEnforcer(requirements=NOISE_REQUIREMENTS).redact_envelope(envelope).messages[0].fits_scaling is None


def test_pending_update_is_resumed_only_if_it_meets_requirements(tmp_path):
    weights = tensors.encode_weights(np.zeros(1, np.float32))

    def can_resume(requirements, **protection):
        plan = TrainingPlan(
            steps=1, batch_size=1, learning_rate=1, protection=PrivacyParameters(clip_norm=1, **protection)
        )
        job = Job(id=JobId(run_id="0" * 12, number=1), version=0, graph=weights.ref, weights=weights.ref, plan=plan)
        return PrivacyEnforcer("a", None, requirements, tmp_path).can_resume(job)

    assert can_resume(PrivacyRequirements(["masking"], KEY), keyholder_public_key=KEY)
    assert not can_resume(PrivacyRequirements(["masking"], KEY), keyholder_public_key=OTHER_KEY)
    assert can_resume(NOISE_REQUIREMENTS, noise_multiplier=50)
    run_job(PrivacyRequirements(), tmp_path, noise_multiplier=1e-3)
    assert not can_resume(NOISE_REQUIREMENTS, noise_multiplier=1e-3)


def test_agent_rejects_keyholder_bundle(digits):
    bundle = digits / "holder.bundle"
    covey.enroll_keyholder(digits, bundle)
    with pytest.raises(CoveyError, match="is the key holder's bundle"):
        read_bundle(bundle)
