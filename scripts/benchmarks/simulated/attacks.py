"""Measures each method's accuracy loss due to Byzantine devices, on a model small enough for a hundred trials."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import numpy as np

from coordinator.config.fleet_settings import FaultMode
from model_runtime.readers import read_samples
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import run_simulation
from scripts.benchmarks.simulated.trials import MIXED_FLEET

_SMALL_MODEL_SOURCE = """\
from torch import nn


def build():
    return nn.Sequential(nn.Linear(196, 48), nn.ReLU(), nn.Linear(48, 10))
"""
_SAMPLE_COUNTS = {"train": 20_000, "test": 4000}
_FLEET = MIXED_FLEET | {"fleet.devices": 10, "split.alpha": 0.3, "stop.accuracy": None}
_SYNCHRONOUS = {"training.steps": 30, "stop.seconds": 500, "evaluation.every_seconds": 20}
# Each baseline's learning rate is the best of five, from 0.05 to 0.8, in an honest fleet on seed 0.
_METHODS: dict[str, dict[str, object]] = {
    "default": {"stop.seconds": 100, "evaluation.every_seconds": 4.9},
    "sageflow": {"training.learning_rate": 0.4, "stop.seconds": 150, "evaluation.every_seconds": 6},
    "median": {**_SYNCHRONOUS, "training.learning_rate": 0.2},
    "trimmed-mean": {**_SYNCHRONOUS, "training.learning_rate": 0.2},
    "fedavg": {**_SYNCHRONOUS, "training.learning_rate": 0.4},
}
_HONEST = "none"
_MODES_FOR_ALL_METHODS = ("wrong-base", "many-samples", "stale-base", "scaled", "sign-flip", "label-flip", "worst")


def measure_one_attacker(context: SuiteContext, model: str) -> Iterator[Measurement]:
    fault_modes = context.select_cases(get_args(FaultMode))
    project = _create_project(context, model)
    for seed in context.seeds:
        settings = {"model.file": f"{model}.py", "fleet.misbehaving_share": 0.1, "seed": seed}
        honest_accuracy = _run_attack(project, "default", _HONEST, settings)
        yield Measurement(_HONEST, {"Accuracy, %": honest_accuracy}, "Behaviour")
        for fault_mode in fault_modes:
            accuracy = _run_attack(project, "default", fault_mode, settings)
            values = {"Accuracy, %": accuracy, "Cost, points": honest_accuracy - accuracy}
            yield Measurement(fault_mode, values, "Behaviour")


def measure_two_attackers(context: SuiteContext, model: str) -> Iterator[Measurement]:
    fault_modes = context.select_cases([_HONEST, *_MODES_FOR_ALL_METHODS])
    project = _create_project(context, model)
    for fault_mode, method, seed in itertools.product(fault_modes, _METHODS, context.seeds):
        settings = {"model.file": f"{model}.py", "fleet.misbehaving_share": 0.2, "seed": seed}
        accuracy = _run_attack(project, method, fault_mode, settings)
        yield Measurement(fault_mode, {method: accuracy}, "Accuracy in %, by behaviour")


def _run_attack(project: Path, method: str, fault_mode: str, settings: dict[str, object]) -> float:
    """Return the mean accuracy of the last three evaluations, in percent, so that an early peak does not count."""
    attack = {"method.name": method, "fleet.misbehaves": [] if fault_mode == _HONEST else fault_mode}
    simulator = run_simulation(project, _FLEET | _METHODS[method] | attack | settings)
    scores = simulator.core.create_checkpoint().evaluations
    return statistics.mean(100 * (score.accuracy or 0) for score in scores[-3:])


def _create_project(context: SuiteContext, model: str) -> Path:
    """Return a Fashion-MNIST project. For the model `small`, it holds a subset at 14 by 14 pixels."""
    project = context.create_project()
    if model == "small":
        for name, sample_count in _SAMPLE_COUNTS.items():
            samples = read_samples(project / f"{name}.npz").select_rows(slice(sample_count))
            pixel_blocks = np.reshape(samples.x, (sample_count, 14, 2, 14, 2))
            pixels = pixel_blocks.mean((2, 4), np.float32).reshape(sample_count, -1)
            np.savez(project / f"{name}.npz", x=(pixels - 73) / 80, y=samples.y)
        (project / "small.py").write_text(_SMALL_MODEL_SOURCE)
    return project
