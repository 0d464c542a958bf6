"""Compares a model for each group of devices with one global model, under concept shift and at equal compute."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import run_simulation

_DEVICE_COUNT = 20
_STEP_COUNT = 12_000
_ADAPT_STEP_COUNT = 100
_FLEET = {
    "model.file": "2nn.py",
    "fleet.devices": _DEVICE_COUNT,
    "fleet.slowdown": [1, 2, 5],
    "split.samples_per_device": 500,
    "data.held_out": 0.2,
    "stop.accuracy": None,
    "stop.steps": _STEP_COUNT,
    "evaluation.every_seconds": 1e6,  # Only the last version is scored.
}
_SPLITS: dict[str, dict[str, object]] = {
    "Labels permuted": {"split.kind": "iid", "split.concept_shift": "labels", "split.groups": 4},
    "Images rotated": {"split.kind": "iid", "split.concept_shift": "rotation", "split.groups": 4},
    "Labels permuted and skewed": {"split.concept_shift": "labels", "split.groups": 4},
    "Labels skewed, no groups": {},
}
_SPECIALISTS = {"method.name": "specialists"}
_ADAPTATION = {"method.adapt_steps": _ADAPT_STEP_COUNT, "stop.steps": _STEP_COUNT - _DEVICE_COUNT * _ADAPT_STEP_COUNT}
_METHODS: dict[str, dict[str, object]] = {
    "default": {},
    "alone": {"method.name": "alone"},
    "finetune": {"method.name": "finetune", **_ADAPTATION},
    "specialists": {**_SPECIALISTS},
    "specialists:adapt_steps=100": {**_SPECIALISTS, **_ADAPTATION},
}
_OPTIONS: dict[str, dict[str, object]] = {
    "none": {},
    "matrix": {"method.matrix": True},
    "variates": {"method.variates": True},
    "distil": {"method.distil": True},
}


class _GroupScores(NamedTuple):
    """The accuracies are in percent, on the devices' held-out samples."""

    personal_accuracy: float
    global_accuracy: float
    group_count: int


def measure_groups(context: SuiteContext) -> Iterator[Measurement]:
    project = context.create_project()
    for label, method, seed in itertools.product(context.select_cases(_SPLITS), _METHODS, context.seeds):
        scores = _score_run(project, {"seed": seed, **_SPLITS[label], **_METHODS[method]})
        values = {method: scores.personal_accuracy}
        if method == "specialists":
            values["Groups found"] = scores.group_count
        yield Measurement(label, values, "Accuracy in %, by split")


def measure_group_options(context: SuiteContext) -> Iterator[Measurement]:
    project = context.create_project()
    for label, seed in itertools.product(context.select_cases(_OPTIONS), context.seeds):
        scores = _score_run(project, {"seed": seed, **_SPLITS["Images rotated"], **_SPECIALISTS, **_OPTIONS[label]})
        values = {"Group's model, %": scores.personal_accuracy, "Global model, %": scores.global_accuracy}
        yield Measurement(label, values, "Option")


def _score_run(project: Path, settings: dict[str, object]) -> _GroupScores:
    core = run_simulation(project, _FLEET | settings).core
    metrics = core.state.held_out_metrics
    personal_metrics = metrics.personal or metrics
    groups = {
        device.builtin_notes["group"] for device in core.fleet.devices.values() if "group" in device.builtin_notes
    }
    return _GroupScores(100 * (personal_metrics.accuracy or 0), 100 * (metrics.accuracy or 0), len(groups))
