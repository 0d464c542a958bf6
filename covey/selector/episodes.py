"""Runs one simulated episode with an epsilon-greedy selection policy, and records a transition for each round."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coordinator.config.settings import EvaluationSettings, Settings, StopSettings
from coordinator.methods.recipe import Recipe, RunContext
from coordinator.methods.selection.favor import Favor, PolicyRoundSelection
from coordinator.methods.selection.network import SelectorNetwork
from covey.simulation.trial import TrialResult, TrialSetup, run_trial
from model_runtime.data import Array

_REWARD_BASE = 64
_MAX_SLOTS_PER_ROUND = 16


def compute_reward(accuracy: float, target_accuracy: float) -> float:
    """Return a reward that is negative below `target_accuracy`, so that every additional round has a cost."""
    return float(_REWARD_BASE ** (accuracy - target_accuracy) - 1)


@dataclass(frozen=True)
class SelectionRound:
    """The observations of one round. Each of its selection slots is one choice of a device among candidates."""

    candidate_features: list[Array]
    """One array per selection slot, with a row of features per candidate. The selected candidate is the first row."""
    state_features: tuple[float, float, float]
    """The state before the round: the rewards of the current and the best accuracy, and log(1 + version)."""


@dataclass(frozen=True)
class SelectionTransition:
    round: SelectionRound
    reward: float
    next_round: SelectionRound | None
    """`None` if this round reached the target accuracy."""


class EpsilonGreedyPolicy:
    """Selects a random candidate with probability `exploration_rate`, and otherwise the highest-scoring one."""

    def __init__(self, selector: SelectorNetwork, exploration_rate: float, rng: random.Random) -> None:
        self._selector = selector
        self._exploration_rate = exploration_rate
        self._rng = rng
        self._features_by_version: dict[int, list[Array]] = defaultdict(list)

    def __call__(self, features: Array, run: RunContext) -> int:
        is_exploring = self._rng.random() < self._exploration_rate
        row = self._rng.randrange(len(features)) if is_exploring else self._selector.select_best_index(features)
        self._features_by_version[run.version].append(np.roll(features, -row, axis=0))
        return row

    def build_transitions(
        self, accuracy_by_version: dict[int, float], target_accuracy: float, target_version: int | None
    ) -> list[SelectionTransition]:
        """Return the episode's transitions. `target_version` is the version that reached the target, if any."""
        rounds = {}
        best_accuracy = 0.0
        for version, accuracy in sorted(accuracy_by_version.items()):
            best_accuracy = max(best_accuracy, accuracy)
            if (slot_features := self._features_by_version.get(version)) and (
                target_version is None or version < target_version
            ):
                sampled_features = (
                    slot_features
                    if len(slot_features) <= _MAX_SLOTS_PER_ROUND
                    else self._rng.sample(slot_features, _MAX_SLOTS_PER_ROUND)
                )
                state_features = (
                    compute_reward(accuracy, target_accuracy),
                    compute_reward(best_accuracy, target_accuracy),
                    float(np.log1p(version)),
                )
                rounds[version] = SelectionRound(sampled_features, state_features)
        # The last round of a truncated episode is dropped: its successor is unknown, so it is not terminal.
        return [
            SelectionTransition(
                selection_round,
                compute_reward(accuracy_by_version[version + 1], target_accuracy),
                rounds.get(version + 1),
            )
            for version, selection_round in rounds.items()
            if version + 1 in rounds or version + 1 == target_version
        ]


class _ExplorationSettings(Settings):
    _policy: EpsilonGreedyPolicy

    def build_recipe(self) -> Recipe:
        recipe = super().build_recipe()
        assert isinstance(recipe.select, PolicyRoundSelection)
        return replace(recipe, select=replace(recipe.select, policy=self._policy), notices=())


def run_episode(
    setup: TrialSetup, policy: EpsilonGreedyPolicy, target_accuracy: float, max_round_count: int
) -> tuple[TrialResult, list[SelectionTransition]]:
    """Run one episode. Every version is evaluated on `setup.test_set`, which must be the reward set."""
    assert setup.test_set is not None
    settings = setup.fleet.settings
    changes: dict[str, Any] = {
        "stop": StopSettings(accuracy=target_accuracy, versions=max_round_count),
        "evaluation": EvaluationSettings(every_seconds=0),
        # `CoordinatorCore` requests central evaluation only if `test` is set. The simulator never opens the path.
        "data": settings.data.model_copy(update={"test": setup.test_set.source}),
    }
    episode_settings = _ExplorationSettings.model_construct(**(dict(settings) | changes))
    episode_settings.__pydantic_private__ = {**(settings.__pydantic_private__ or {}), "_policy": policy}
    trial = run_trial("favor", episode_settings, Favor, setup)
    accuracies = {score.version: score.accuracy or 0.0 for score in trial.scores}
    target_score = trial.find_first_score_at_target(target_accuracy)
    return trial, policy.build_transitions(accuracies, target_accuracy, target_score.version if target_score else None)
