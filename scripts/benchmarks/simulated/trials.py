"""Runs trials through `covey.compare`, and extracts metrics from them."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import covey
from covey.simulation.trial import TrialResult

MODEL_FILES = {"2nn": "2nn.py", "lenet": "model.py"}
MIXED_FLEET = {
    "fleet.devices": 30,
    "fleet.slowdown": [1, 3, 10],
    "fleet.step_seconds": 1 / 30,
    "fleet.latency_ms": 150,
    "split.alpha": 0.1,
}


def run_trials(
    project: Path,
    methods: Mapping[str, str],
    settings: Mapping[str, object],
    seeds: range,
    data_directory: Path | None = None,
) -> list[TrialResult]:
    """Run each `covey compare` specification in `methods` on `seeds`. A trial's `method` is its key in `methods`."""
    if not methods:
        return []
    overrides = {**settings, "seed": seeds.start}
    comparison = covey.compare(
        project, list(methods.values()), seeds=len(seeds), data_dir=data_directory, overrides=overrides
    )
    return [
        trial.model_copy(update={"method": label})
        for label, specification in methods.items()
        for trial in comparison.trials
        if trial.method == specification
    ]


def get_cost_to_target(trial: TrialResult, target_accuracy: float, *fields: str) -> float:
    """Return the sum of `fields` at the first of two consecutive scores at `target_accuracy`, or `math.inf`."""
    score = trial.find_first_score_at_target(target_accuracy)
    return sum(getattr(score, name) for name in fields) if score else math.inf


def get_seconds_to_target(trial: TrialResult, target_accuracy: float = 0.8) -> float:
    return get_cost_to_target(trial, target_accuracy, "seconds")


def get_megabytes_to_target(trial: TrialResult, target_accuracy: float = 0.8) -> float:
    return get_cost_to_target(trial, target_accuracy, "bytes_up", "bytes_down") / 1e6


def get_best_accuracy(trial: TrialResult) -> float:
    """Return the highest accuracy in percent, which does not penalise a method whose scores oscillate."""
    return 100 * max(score.accuracy or 0 for score in trial.scores)


def get_final_accuracy(trial: TrialResult) -> float:
    """Return the last accuracy, in percent."""
    return 100 * (trial.last_score.accuracy or 0)


def truncate_test_set(project: Path, sample_count: int) -> None:
    arrays = dict(np.load(project / "test.npz"))
    np.savez(project / "test.npz", x=arrays["x"][:sample_count], y=arrays["y"][:sample_count])


def copy_project_file(name: str, project: Path) -> None:
    shutil.copy(Path(__file__).with_name("project_files") / name, project)
