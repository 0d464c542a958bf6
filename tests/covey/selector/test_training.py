"""Tests of the reward, the double Q-learning target, and training of `favor`'s selection network."""

import json
import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import covey
from coordinator.methods.selection.favor import SELECTOR_FILE
from coordinator.methods.selection.features import FEATURE_DESCRIPTIONS
from coordinator.project import Project
from covey import selector
from covey.cli import cli
from covey.fleet.cast import build_fleet
from covey.selector.double_dqn import DISCOUNT_FACTOR, DoubleDqnTrainer, compute_double_q_targets
from covey.selector.episodes import EpsilonGreedyPolicy, SelectionRound, SelectionTransition, compute_reward
from covey.selector.reward_set import split_reward_set
from covey.simulation import comparison
from tests.coordinator.methods.test_favor import create_network

SKEWED_FLEET_OVERRIDES = {"fleet.devices": 20, "split.kind": "classes", "training.steps": 10, "stop.accuracy": 0.85}


@pytest.fixture
def cached_export(one_export, monkeypatch):
    monkeypatch.setattr(selector, "export_model", comparison.export_model)


def test_reward_is_zero_at_target_and_negative_below():
    assert compute_reward(0.9, target_accuracy=0.9) == 0
    assert compute_reward(0.4, target_accuracy=0.9) == pytest.approx(-0.875)  # 1 / sqrt(64) - 1
    assert all(compute_reward(accuracy / 100, target_accuracy=0.9) < 0 for accuracy in range(90))


def test_online_network_selects_and_target_network_evaluates():
    # Two slots with three and two candidates, and a third slot that is padding. The second round is terminal.
    valid_mask = torch.tensor([[[1, 1, 1], [1, 1, 0], [0, 0, 0]]] * 2, dtype=torch.bool)
    online_q_values = torch.tensor([[[1.0, 5, 2], [4, 3, 9], [9, 9, 9]]] * 2)
    target_q_values = torch.tensor([[[0.0, -3, -1], [-2, 0, 7], [7, 7, 7]]] * 2)
    targets = compute_double_q_targets(
        torch.tensor([-0.5, 0.1]), torch.tensor([True, False]), online_q_values, target_q_values, valid_mask
    )
    assert targets.tolist() == pytest.approx([-0.5 + DISCOUNT_FACTOR * (-3 - 2) / 2, 0.1])


@pytest.mark.parametrize("target_version", [3, None])
def test_transitions_use_next_accuracy_and_are_terminal_only_at_target(target_version):
    policy = EpsilonGreedyPolicy(create_network("sample count"), 0, random.Random(0))
    features = np.eye(len(FEATURE_DESCRIPTIONS))[[2, 0, 1]]
    assert [policy(features, SimpleNamespace(version=version)) for version in (1, 2, 3)] == [1] * 3
    transitions = policy.build_transitions({0: 0.1, 1: 0.2, 2: 2 / 3, 3: 1.0, 4: 1.0}, 1.0, target_version)
    assert [transition.reward for transition in transitions] == pytest.approx(
        [-0.75, 0]
    )  # 64^(-1/3) - 1, and then the target
    assert transitions[0].next_round is transitions[1].round
    assert (transitions[1].next_round is None) == bool(target_version)
    assert transitions[0].round.candidate_features[0][0].tolist() == features[1].tolist()


def test_trainer_learns_rewarded_feature():
    rng = np.random.default_rng(0)
    trainer = DoubleDqnTrainer(seed=0)
    candidate_sets = rng.normal(size=(300, 4, len(FEATURE_DESCRIPTIONS))).astype(np.float32)
    trainer.train_on_transitions(
        [
            SelectionTransition(SelectionRound([candidates], (0.0, 0.0, 0.0)), -0.2 * float(candidates[0, 3]), None)
            for candidates in candidate_sets
        ]
    )
    unseen = rng.normal(size=(200, len(FEATURE_DESCRIPTIONS)))
    assert np.corrcoef(trainer.export_selector().compute_scores(unseen), -unseen[:, 3])[0, 1] > 0.95


def test_reward_set_is_held_out_from_training_data(digits):
    def get_image_set(samples):
        return {image.tobytes() for image in samples.load_into_memory().x}

    project = Project.load(digits)
    fleet, reward_set = split_reward_set(project, build_fleet(project))
    training_images = set().union(*(get_image_set(device.data.load_samples()) for device in fleet.devices))
    assert training_images.isdisjoint(get_image_set(reward_set))
    assert training_images | get_image_set(reward_set) == get_image_set(project.read(digits / "train.npz"))
    assert len(reward_set) == pytest.approx(1437 / 10, rel=0.2)


def test_public_set_is_used_as_reward_set(digits):
    samples = Project.load(digits).read(digits / "train.npz")
    np.savez(digits / "public.npz", x=samples.x[:7], y=samples.y[:7])
    project = Project.load(digits, {"data.public": "public.npz"})
    assert len(split_reward_set(project, build_fleet(project))[1]) == 7


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"stop.accuracy": None}, r"Set \[stop\] accuracy"),
        ({"method.fraction": 1}, "nothing to select"),
        ({"fleet.devices": 1}, "nothing to select"),
        ({"data.public": "test.npz"}, "would be the test set"),
        ({"stop.accuracy": 0.001}, "nothing to learn from"),
    ],
)
def test_invalid_configuration_fails_without_writing_selector(overrides, error_pattern, digits, cached_export):
    with pytest.raises(covey.CoveyError, match=error_pattern):
        covey.train_selector(digits, episodes=1, rounds=5, overrides=overrides)
    assert not (digits / SELECTOR_FILE).exists()


def test_command_is_deterministic_and_needs_no_test_set(digits, cached_export):
    def run_training():
        arguments = [
            "train-selector",
            str(digits),
            "--episodes=2",
            "--rounds=6",
            "--set=method.fraction=0.25",
            "--json",
        ]
        result = CliRunner().invoke(cli, [*arguments, "--set=data.test="], catch_exceptions=False)
        return json.loads(result.stdout), (digits / SELECTOR_FILE).read_bytes()

    with (digits / "covey.toml").open("a") as file:
        file.write('\n[method]\nname = "fedbuff"\nbuffer_size = 3\n')
    (digits / "test.npz").unlink()
    document, content = run_training()
    assert [(episode["rounds"], episode["exploration"]) for episode in document["episodes"]] == [
        (6, 1),
        (6, pytest.approx(0.2)),
    ]
    assert run_training() == (document, content)


def test_trained_selector_beats_random_selection_on_unseen_splits(digits, cached_export):
    covey.train_selector(digits, episodes=10, rounds=40, overrides=SKEWED_FLEET_OVERRIDES | {"method.fraction": 0.2})
    budget = {"seed": 200, "stop.accuracy": None, "stop.steps": 1600, "evaluation.every_seconds": 0}
    methods = ["favor:fraction=0.2", "fedavg:fraction=0.2"]
    trials = covey.compare(digits, methods, jobs=1, overrides=SKEWED_FLEET_OVERRIDES | budget).trials
    favor_accuracy, random_accuracy = (
        statistics.mean(score.accuracy for trial in trials if trial.method == method for score in trial.scores[-10:])
        for method in methods
    )
    assert favor_accuracy > random_accuracy + 0.02


@pytest.mark.full
def test_network_selects_emulated_devices(digits, one_export):
    (digits / SELECTOR_FILE).write_bytes(create_network("sample count").to_bytes())
    overrides = {"method.name": "favor", "fleet.devices": 3, "stop.accuracy": None, "stop.versions": 6}
    devices = sorted(covey.emulate(digits, overrides=overrides).devices, key=lambda device: device.samples)
    assert [device.updates for device in devices] == [1, 1, 6]
