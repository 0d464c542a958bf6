"""Measures how the default method is affected by churn, late joins, and classes that only slow devices hold."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coordinator.config.split_settings import SplitSettings
from covey.simulation.trial import TrialResult
from covey.splits import split_dataset
from model_runtime.data import Samples
from model_runtime.readers import read_samples
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.trials import (
    MIXED_FLEET,
    MODEL_FILES,
    get_seconds_to_target,
    run_trials,
    truncate_test_set,
)

_OFFLINE_SHARES = {"No churn": 0, "A third offline": 1 / 3}
_NEW_CLASSES = [5, 8]
_DEPARTURE_S = 20
_ARRIVAL_S = 280
_END_S = 400
_REFERENCE_VARIANT = "both (default)"
_RESTART_VARIANTS = {
    "neither": "default:membership.restart=false:membership.boost=false",
    "restart": "default:membership.boost=false",
    "boost": "default:membership.restart=false",
    "both, without averaging": "default:averaging=0",
    "both, at a constant rate": "default:training.schedule=constant",
    _REFERENCE_VARIANT: "default",
}
_SLOW_CLASSES = [1, 4, 7]
_SLOW_OWNER_METHODS = {
    "fedavg, 1,500 s": "fedavg:training.steps=30:stop.seconds=1500",
    "fedbuff, 150 s": "fedbuff:buffer_size=5",
    "default, 150 s": "default",
    "default, `short_job_exponent = 0`": "default:short_job_exponent=0",
}


def measure_churn(context: SuiteContext, model: str) -> Iterator[Measurement]:
    settings = MIXED_FLEET | {"model.file": MODEL_FILES[model], "evaluation.every_seconds": 0.5, "stop.seconds": 400}
    project = context.create_project()
    for label in context.select_cases(_OFFLINE_SHARES):
        overrides = settings | {"fleet.offline_share": _OFFLINE_SHARES[label]}
        for trial in run_trials(project, {label: "default"}, overrides, context.seeds):
            yield Measurement(label, {"Seconds to 80 %": get_seconds_to_target(trial)}, "Fleet")


def measure_arrival(context: SuiteContext, returning: bool) -> Iterator[Measurement]:
    """Measure a tenth device that joins late or, if `returning`, that reconnects after a long absence."""
    schedule = {"offline": [[_DEPARTURE_S, _ARRIVAL_S]]} if returning else {"joins_at": _ARRIVAL_S}
    settings = MIXED_FLEET | {
        "model.file": MODEL_FILES["2nn"],
        "fleet.devices": None,
        "fleet.group": [{"count": 9}, {"slowdown": 3, **schedule}],
        "stop.accuracy": None,
        "stop.seconds": _END_S,
        "evaluation.every_seconds": 1.9,
    }
    labels = [*context.select_cases(_RESTART_VARIANTS), _REFERENCE_VARIANT]
    methods = {label: _RESTART_VARIANTS[label] for label in labels}
    project = context.create_project()
    # Scoring the whole test set this often would cost more than the training.
    truncate_test_set(project, 4000)
    for seed in context.seeds:
        data_directory = _write_shards(project, seed, _split_for_newcomer(project, seed))
        trials = run_trials(project, methods, settings, range(seed, seed + 1), data_directory)
        curves = {trial.method: _get_recall_curves(trial) for trial in trials}
        # All variants share one target, so that none gains by converging to a lower recall.
        _, reference_recalls, _ = curves[_REFERENCE_VARIANT]
        target_recall = 0.9 * _compute_final_mean(reference_recalls)
        for label, (times_s, new_recalls, old_recalls) in curves.items():
            values = {
                "Seconds to the target": find_time_at_target(times_s, new_recalls, target_recall),
                "Recall on arrival, %": 100 * new_recalls[0],
                "Final recall, %": 100 * _compute_final_mean(new_recalls),
                "Old classes' dip, points": 100 * (_compute_final_mean(old_recalls) - old_recalls.min()),
            }
            yield Measurement(label, values, "Fast restart")


def measure_slow_owners(context: SuiteContext, model: str) -> Iterator[Measurement]:
    methods = {label: _SLOW_OWNER_METHODS[label] for label in context.select_cases(_SLOW_OWNER_METHODS)}
    settings = MIXED_FLEET | {"model.file": MODEL_FILES[model], "stop.accuracy": None, "stop.seconds": 150}
    project = context.create_project()
    for seed in context.seeds:
        data_directory = _write_shards(project, seed, _split_for_slow_owners(project, seed))
        for trial in run_trials(project, methods, settings, range(seed, seed + 1), data_directory):
            recalls = np.array([score.recalls for score in trial.scores])
            values = {
                "Recall on those classes, %": 100 * _compute_final_mean(recalls[:, _SLOW_CLASSES].mean(1)),
                "Accuracy, %": 100 * _compute_final_mean(recalls.mean(1)),
            }
            yield Measurement(trial.method, values, "Method")


def find_time_at_target(times_s: np.ndarray, values: np.ndarray, target: float) -> float:
    """Return the time of the first of two consecutive `values` at or above `target`, or `math.inf`."""
    is_reached = (values[:-1] >= target) & (values[1:] >= target)
    return times_s[is_reached.argmax()] if is_reached.any() else math.inf


def _split_for_newcomer(project: Path, seed: int) -> list[list[Samples]]:
    """Return ten shards. The last holds only `_NEW_CLASSES`, which no other has, and is of the others' mean size."""
    common, exclusive = _separate_classes(project, _NEW_CLASSES)
    shards = _split_by_dirichlet(common, 9, 0.3, seed)
    rows = np.random.default_rng(seed).permutation(len(exclusive))[: len(common) // 9]
    return [*shards, [Samples(exclusive.x[rows], exclusive.y[rows])]]


def _split_for_slow_owners(project: Path, seed: int) -> list[list[Samples]]:
    """Return 30 shards. Only every third one, which goes to a slowest device, includes `_SLOW_CLASSES`."""
    common, exclusive = _separate_classes(project, _SLOW_CLASSES)
    shards = _split_by_dirichlet(common, 30, 0.1, seed)
    for shard, exclusive_shard in zip(shards[2::3], _split_by_dirichlet(exclusive, 10, 0.1, seed), strict=True):
        shard.extend(exclusive_shard)
    return shards


def _separate_classes(project: Path, classes: list[int]) -> tuple[Samples, Samples]:
    """Return the training samples outside `classes`, and those in `classes`."""
    samples = read_samples(project / "train.npz")
    is_listed = np.isin(samples.y, classes)
    return Samples(samples.x[~is_listed], samples.y[~is_listed]), Samples(samples.x[is_listed], samples.y[is_listed])


def _split_by_dirichlet(samples: Samples, shard_count: int, alpha: float, seed: int) -> list[list[Samples]]:
    split = split_dataset(samples, shard_count, SplitSettings(kind="dirichlet", alpha=alpha), seed)
    return [[shard.load_samples()] for shard in split.shards]


def _write_shards(project: Path, seed: int, shards: list[list[Samples]]) -> Path:
    data_directory = project / f"devices-{seed}"
    data_directory.mkdir()
    for index, parts in enumerate(shards):
        x = np.concatenate([part.x for part in parts])
        y = np.concatenate([part.y for part in parts])
        np.savez(data_directory / f"device-{index}.npz", x=x, y=y)
    return data_directory


def _get_recall_curves(trial: TrialResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the seconds since the arrival, and the mean recalls of the new and of the old classes at those times."""
    scores = [score for score in trial.scores if score.seconds >= _ARRIVAL_S]
    recalls = np.array([score.recalls for score in scores])
    times_s = np.array([score.seconds - _ARRIVAL_S for score in scores])
    return times_s, recalls[:, _NEW_CLASSES].mean(1), np.delete(recalls, _NEW_CLASSES, 1).mean(1)


def _compute_final_mean(curve: np.ndarray) -> float:
    return float(curve[-8:].mean())
