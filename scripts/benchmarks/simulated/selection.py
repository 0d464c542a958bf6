"""Compares learned device selection with random selection, for the same work on the devices."""

import itertools
import shutil
import statistics
import time
from collections.abc import Iterator

import covey
from coordinator.methods.selection.favor import SELECTOR_FILE
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.trials import get_cost_to_target

_TARGET_ACCURACY = 0.72
_STEP_COUNT = 3000
# Each method has the best of the learning rates 0.025, 0.05, 0.1 and 0.2, on seeds 0 to 2.
_METHODS = {
    "fedavg, at random": "fedavg:fraction=0.1",
    "favor, untrained": "favor",
    "favor": "favor",
    "favor, trained on digits": "favor",
    "default, 5 at a time": "default:concurrency=5:training.learning_rate=0.05",
}
_FLEET = {
    "model.file": "2nn.py",
    "fleet.devices": 50,
    "split.alpha": 0.1,
    "training.steps": 10,
    "training.learning_rate": 0.1,
    "stop.accuracy": _TARGET_ACCURACY,
}
_DIGITS_FLEET = {
    "fleet.devices": 40,
    "fleet.min_samples": 1,
    "split.alpha": 0.1,
    "training.steps": 10,
    "stop.accuracy": 0.88,
}
# With `stop.versions` set, a trial that reaches a plateau still runs all its steps.
_BUDGET = {
    "stop.accuracy": None,
    "stop.steps": _STEP_COUNT,
    "stop.versions": _STEP_COUNT,
    "evaluation.every_seconds": 0,
}


def measure_selection(context: SuiteContext) -> Iterator[Measurement]:
    project = context.create_project()
    digits_project = context.create_project("digits")
    for seed, label in itertools.product(context.seeds, context.select_cases(_METHODS)):
        (project / SELECTOR_FILE).unlink(missing_ok=True)
        if label == "favor":
            started_at = time.process_time()
            episodes = covey.train_selector(project, overrides=_FLEET | {"seed": seed}).episodes
            cpu_s = time.process_time() - started_at
            step_count = sum(episode.steps for episode in episodes)
            yield Measurement("Fashion-MNIST", {"CPU seconds": cpu_s, "Steps": step_count}, "Training the selector")
        elif label == "favor, trained on digits":
            shutil.copy(covey.train_selector(digits_project, overrides=_DIGITS_FLEET | {"seed": seed}).file, project)
        settings = _FLEET | _BUDGET | {"seed": seed}
        (trial,) = covey.compare(project, [_METHODS[label]], seeds=1, jobs=1, overrides=settings).trials
        # One round of skewed devices can move the accuracy by ten points, so the final accuracy is a mean.
        final_accuracies = [score.accuracy or 0 for score in trial.scores if score.steps > 0.8 * _STEP_COUNT]
        values = {
            "Steps to 72 %": get_cost_to_target(trial, _TARGET_ACCURACY, "steps"),
            "Accuracy over the last 600 steps, %": 100 * statistics.mean(final_accuracies),
        }
        yield Measurement(label, values, "Method")
