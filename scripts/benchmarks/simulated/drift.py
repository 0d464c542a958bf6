"""Compares the methods against client drift, under label skew with long jobs and at equal compute."""

import itertools
import statistics
from collections.abc import Iterator

from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import run_simulation

_DEVICE_COUNT = 20
_STEPS_PER_JOB = 50
_ROUND_COUNT = 20
_FLEET = {
    "model.file": "2nn.py",
    "fleet.devices": _DEVICE_COUNT,
    "split.alpha": 0.1,
    "split.samples_per_device": 500,
    "training.steps": _STEPS_PER_JOB,
    "stop.accuracy": None,
    "stop.steps": _DEVICE_COUNT * _STEPS_PER_JOB * _ROUND_COUNT,
    "evaluation.every_seconds": 0,
}
_METHODS = ("fedavg", "scaffold", "feddc", "fedftg")


def measure_drift(context: SuiteContext) -> Iterator[Measurement]:
    project = context.create_project()
    for method, seed in itertools.product(context.select_cases(_METHODS), context.seeds):
        core = run_simulation(project, _FLEET | {"method.name": method, "seed": seed}).core
        accuracies = [100 * (score.accuracy or 0) for score in core.create_checkpoint().evaluations if score.version]
        if len(accuracies) != _ROUND_COUNT:
            raise RuntimeError(f"{method} scored {len(accuracies)} versions on seed {seed}; expected {_ROUND_COUNT}.")
        values = {
            "After 5 rounds, %": accuracies[4],
            "Mean of the last 3 rounds, %": statistics.mean(accuracies[-3:]),
            "MB down": core.state.bytes_down / 1e6,
        }
        yield Measurement(method, values, "Method")
