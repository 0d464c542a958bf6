"""Trains the device selection network of the method `favor` in the simulator."""

import logging
import random
import tempfile
from pathlib import Path

from coordinator.methods.selection.favor import SELECTOR_FILE, Favor, PolicyRoundSelection
from coordinator.project import Project, SettingOverrides, read_settings
from coordinator.server.launcher import validate_evaluation_settings
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import Workspace, export_model
from covey.fleet.cast import Cast, build_fleet
from covey.selector.episodes import EpsilonGreedyPolicy, run_episode
from covey.selector.reward_set import split_reward_set
from covey.simulation.trial import TrialResult, TrialSetup
from fleet_protocol.data_model import DataModel
from fleet_protocol.errors import CoveyError
from fleet_protocol.filesystem import write_atomically

logger = logging.getLogger("covey")

_MIN_EXPLORATION_RATE = 0.2


class EpisodeSummary(DataModel):
    exploration: float
    """The probability of selecting a random device instead of the network's choice."""
    rounds: int
    steps: int
    """The total training steps of all simulated devices."""
    accuracy: float
    """The final accuracy on the reward set, which is the public set or is held out from the training data."""
    reached: bool
    """Whether the episode reached the target accuracy."""


class SelectorTrainingResult(DataModel):
    file: Path
    target: float
    episodes: list[EpisodeSummary]


def train_selector(
    folder: str | Path,
    data_dir: str | Path | None = None,
    *,
    episodes: int = 30,
    rounds: int = 100,
    overrides: SettingOverrides | None = None,
) -> SelectorTrainingResult:
    """Simulate `favor` `episodes` times, train the selection network on those runs, and save it in the project.

    Each episode splits the data with a new seed, and ends at `[stop] accuracy` or after `rounds` rounds.
    """
    if episodes < 1 or rounds < 3:
        raise CoveyError(f"episodes is {episodes} and rounds is {rounds}; expected at least 1 episode and 3 rounds.")
    project = _load_favor_project(Path(folder), overrides or {})
    if not (target_accuracy := project.settings.stop.accuracy):
        raise CoveyError(
            "Training a selector needs a target accuracy.", hint="Set [stop] accuracy to a reachable value."
        )
    fleet = build_fleet(project, data_dir)
    _validate_selection(fleet)
    export_files = _export_model_files(project, fleet)
    from covey.selector.double_dqn import DoubleDqnTrainer  # Imports torch, which is slow.

    trainer = DoubleDqnTrainer(project.settings.seed)
    rng = random.Random(project.settings.seed)
    summaries = []
    for episode_index in range(episodes):
        exploration_rate = 1 - (1 - _MIN_EXPLORATION_RATE) * episode_index / max(1, episodes - 1)
        episode_project = Project(project.directory, project.settings.model_copy(update={"seed": rng.getrandbits(32)}))
        fleet, reward_set = split_reward_set(project, build_fleet(episode_project, data_dir))
        policy = EpsilonGreedyPolicy(trainer.export_selector(), exploration_rate, rng)
        trial, transitions = run_episode(TrialSetup(fleet, export_files, reward_set), policy, target_accuracy, rounds)
        if trial.problem:
            raise CoveyError(f"Episode {episode_index + 1} failed: {trial.problem}")
        trainer.train_on_transitions(transitions)
        episode = _summarize_episode(trial, target_accuracy, exploration_rate)
        summaries.append(episode)
        logger.info(
            "episode %d of %d: %.1f%% after %d rounds",
            episode_index + 1,
            episodes,
            100 * episode.accuracy,
            episode.rounds,
        )
    if not trainer.replay_buffer:
        raise CoveyError(
            "There was nothing to learn from: no round had a choice of devices before the target was reached.",
            hint="Lower [method] fraction, or raise [stop] accuracy.",
        )
    path = project.path(SELECTOR_FILE)
    write_atomically(path, trainer.export_selector().to_bytes())
    return SelectorTrainingResult(file=path, target=target_accuracy, episodes=summaries)


def _load_favor_project(project_directory: Path, overrides: SettingOverrides) -> Project:
    """Load the project with the method `favor`, dropping another method's options, which `favor` would reject."""
    other_overrides = {key: value for key, value in overrides.items() if not key.startswith("method.")}
    method_settings = read_settings(project_directory, other_overrides).method
    unsupported_keys = (
        ()
        if method_settings.name == "favor"
        else (method_settings.model_extra or {}).keys() - Favor.model_fields.keys()
    )
    return Project.load(
        project_directory, {**{f"method.{key}": None for key in unsupported_keys}, **overrides, "method.name": "favor"}
    )


def _validate_selection(fleet: Cast) -> None:
    select = fleet.settings.build_recipe().select
    device_count = len(fleet.devices)
    if not isinstance(select, PolicyRoundSelection):
        raise CoveyError(
            "method.select names a custom part, so no selector would be used.", hint="Remove that setting."
        )
    if device_count == 1 or round(select.fraction * device_count) == device_count:
        raise CoveyError(
            f"All {device_count} devices would train in every round, so there is nothing to select.",
            hint="Lower [method] fraction, or configure a larger fleet.",
        )


def _export_model_files(project: Project, fleet: Cast) -> dict[str, bytes]:
    project = Project(project.directory, fleet.settings)
    with tempfile.TemporaryDirectory(prefix="covey-") as export_directory, ProcessGroup() as process_group:
        model = export_model(project, fleet.sample_data_path, Path(export_directory), process_group)
        if not model.spec.data.class_count:
            raise CoveyError(
                "A selector is rewarded for accuracy, but this model is not known to be a classifier.",
                hint="If it is one, set [model] classes; otherwise choose another method.",
            )
        validate_evaluation_settings(project.settings, model, split_reward_set(project, fleet)[1])
        Workspace(project.directory).cache_export(Path(export_directory))
        return {path.name: path.read_bytes() for path in Path(export_directory).iterdir()}


def _summarize_episode(trial: TrialResult, target_accuracy: float, exploration_rate: float) -> EpisodeSummary:
    last_score = trial.scores[-1]
    return EpisodeSummary(
        exploration=exploration_rate,
        rounds=last_score.version,
        steps=last_score.steps,
        accuracy=last_score.accuracy or 0.0,
        reached=trial.find_first_score_at_target(target_accuracy) is not None,
    )
