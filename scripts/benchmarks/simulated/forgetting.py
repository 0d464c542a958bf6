"""Measures catastrophic forgetting when eight devices' data changes mid-run, with and without mitigation."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from coordinator.project import Project
from coordinator.state.checkpoint import CANDIDATE_KEY
from covey.fleet.cast import build_fleet
from covey.simulation.simulator import Simulator
from model_runtime.data import Samples
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import open_simulator, parse_method

_DEVICE_COUNT = 8
_STEP_S = 0.03
_GRADIENTS_PER_PHASE = {"digits": 4000, "2nn": 4000, "prompts": 1500}
"""The whole fleet computes this many gradients before the change, and as many after it."""
_PRETRAINING_STEP_COUNT = 600
_PREVIOUS_TEACHER_ONLY = "dual-distill:received_weight=0"
_LEARNING_RATE_VARIANTS = [
    f"{method}:training.learning_rate={rate}" for rate in (0.015, 0.15) for method in ("default", "null-space")
]
# The methods for each model and each kind of data change.
_METHODS = {
    "digits": {
        "permute": [
            "default",
            "null-space",
            "null-space:ratio=10",
            "dual-distill",
            _PREVIOUS_TEACHER_ONLY,
            *_LEARNING_RATE_VARIANTS,
        ],
        "rotation": ["default", "null-space", _PREVIOUS_TEACHER_ONLY],
        "classes": ["default", "null-space", _PREVIOUS_TEACHER_ONLY],
    },
    "2nn": {
        "permute": ["default", "null-space", "null-space:free_share=0.02"],
        "rotation": ["default", "null-space", "null-space:free_share=0.02"],
    },
    "prompts": {"rotation": ["default", "fedpr"]},
}


def measure_forgetting(context: SuiteContext, model: str) -> Iterator[Measurement]:
    cases = {
        f"{change}, {method}": (change, method) for change, methods in _METHODS[model].items() for method in methods
    }
    labels = context.select_cases(cases)
    project = context.create_project("fashion-mnist" if model == "2nn" else "digits")
    if model == "2nn":
        shutil.copy(project / "2nn.py", project / "model.py")
    elif model == "prompts":
        from scripts.benchmarks.simulated.prompted_model import use_prompted_model  # This imports torch.

        use_prompted_model(project, _PRETRAINING_STEP_COUNT)
    for seed, label in itertools.product(context.seeds, labels):
        change, method = cases[label]
        yield Measurement(label, _run_phases(project, method, change, seed, _GRADIENTS_PER_PHASE[model]), "Accuracy, %")


def _run_phases(project_directory: Path, method: str, change: str, seed: int, gradient_count: int) -> dict[str, float]:
    """Return test accuracies before and after the data change. Half of the devices change 10 % later."""
    change_time_s = gradient_count * _STEP_S / _DEVICE_COUNT
    settings = {
        "seed": seed,
        "stop.accuracy": None,
        "evaluation.every_seconds": 1e6,
        "fleet.step_seconds": _STEP_S,
        "fleet.change": change,
        "fleet.group": [{"count": _DEVICE_COUNT // 2, "changes_at": factor * change_time_s} for factor in (1.0, 1.1)],
        **parse_method(method),
    }
    project = Project.load(project_directory, settings)
    fleet = build_fleet(project)
    test_set = project.read(project_directory / "test.npz")
    old_test_set = fleet.in_phase(test_set, 0)
    new_test_set = fleet.in_phase(test_set, 1)
    with open_simulator(project_directory, settings) as simulator:
        while not simulator.worker.current_phases:
            simulator.run_next_event()
        accuracy_before = _evaluate_candidate(simulator, old_test_set)
        while simulator.worker.gradient_count < 2 * gradient_count:
            simulator.run_next_event()
        accuracy_after = _evaluate_candidate(simulator, old_test_set)
        return {
            "Old data, before": accuracy_before,
            "Old data, at the end": accuracy_after,
            "Forgotten": accuracy_before - accuracy_after,
            "New data": _evaluate_candidate(simulator, new_test_set),
        }


def _evaluate_candidate(simulator: Simulator, samples: Samples) -> float:
    weights = simulator.core.create_checkpoint().arrays[CANDIDATE_KEY]
    return 100 * (simulator.worker.get_local_model("").evaluate(weights, samples).accuracy or 0.0)
