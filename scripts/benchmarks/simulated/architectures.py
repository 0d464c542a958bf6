"""Compares nine devices of three architectures, each with a skewed shard of Fashion-MNIST, with local training."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coordinator.state.checkpoint import CANDIDATE_KEY
from covey.simulation.simulator import Simulator
from edge_agent.training.client_state import LOCAL_MODEL_KEY
from model_runtime.data import Samples
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import open_simulator, parse_method
from scripts.benchmarks.simulated.trials import truncate_test_set

_DEVICE_COUNT = 9
_SAMPLES_PER_DEVICE = 600
_PUBLIC_SAMPLE_COUNT = 2000
_TEST_SAMPLE_COUNT = 5000
_GRADIENTS_PER_DEVICE = 4000
_RARE_FRACTION = 0.05
"""A class or domain is rare on a device if it makes up at most this fraction of its samples."""
_DOMAIN_COUNT = 3
"""The domains are the images rotated by 0, 90 and 180 degrees."""
# The method `alone` (local training only) uses the optimiser with which it scored best.
_METHODS = {
    "classes": ("alone:training.optimiser=adam", "mutual-kl", "mutual-kl:strength=0.1", "fccl"),
    "domains": ("alone", "mutual-kl", "fccl"),
}
_MODEL_SOURCE = """from torch import nn


class Model(nn.Sequential):
    def forward(self, pixels):
        return super().forward((pixels - 72.9) / 90.0)


def build():
    return Model({layers})
"""
# These have 25,450 and 2,098 weights, and LeNet has 44,426.
_SMALLER_MODELS = {
    "dense.py": "nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)",
    "tiny.py": "nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(200, 10)",
}
_SETTINGS = {
    "model.smaller": list(_SMALLER_MODELS),
    "data.public": "public.npz",
    "stop.accuracy": None,
    "training.learning_rate": None,
    "evaluation.every_seconds": 1e6,
    "fleet.step_seconds": 0.01,
    "fleet.group": [{"count": _DEVICE_COUNT // 3, "max_weights": limit} for limit in (50_000, 30_000, 5_000)],
}


def measure_architectures(context: SuiteContext, skew: str, methods: tuple[str, ...]) -> Iterator[Measurement]:
    project = _create_project(context, skew)
    test_set = Samples(**np.load(project / "test.npz"))
    test_sets = [test_set]
    if skew == "domains":
        test_sets = [Samples(_rotate_images(test_set.x, domain), test_set.y) for domain in range(_DOMAIN_COUNT)]
    columns = (f"Rare {skew}, %", "Own mix, %", "Even mix, %", "Global model, %")
    for method, seed in itertools.product(context.select_cases(methods or _METHODS[skew]), context.seeds):
        data_directory = _write_domain_shards(project, seed) if skew == "domains" else None
        with open_simulator(project, {**_SETTINGS, "seed": seed, **parse_method(method)}, data_directory) as simulator:
            while simulator.worker.gradient_count < _DEVICE_COUNT * _GRADIENTS_PER_DEVICE:
                simulator.run_next_event()
            device_scores = [_score_device(simulator, name, test_sets) for name in list(simulator.worker.client_states)]
            accuracies = [*np.nanmean(device_scores, axis=0), _score_global_model(simulator, test_sets)]
        values = {column: 100 * accuracy for column, accuracy in zip(columns, accuracies, strict=True)}
        yield Measurement(method, values, "Method")


def _create_project(context: SuiteContext, skew: str) -> Path:
    """Return a project whose training, public and test sets are disjoint. The public set has no labels."""
    project = context.create_project()
    for name, layers in _SMALLER_MODELS.items():
        (project / name).write_text(_MODEL_SOURCE.format(layers=layers))
    arrays = dict(np.load(project / "train.npz"))
    training_rows = slice(_DEVICE_COUNT * _SAMPLES_PER_DEVICE)
    np.savez(project / "train.npz", x=arrays["x"][training_rows], y=arrays["y"][training_rows])
    public_images = arrays["x"][-_PUBLIC_SAMPLE_COUNT:]
    if skew == "domains":
        public_images = _rotate_images(public_images, np.arange(_PUBLIC_SAMPLE_COUNT) % _DOMAIN_COUNT)
    np.savez(project / "public.npz", x=public_images)
    truncate_test_set(project, _TEST_SAMPLE_COUNT)
    return project


def _score_global_model(simulator: Simulator, test_sets: list[Samples]) -> float:
    model = simulator.worker.get_local_model("")
    weights = simulator.core.create_checkpoint().arrays[CANDIDATE_KEY]
    return statistics.mean(model.evaluate(weights, test_set).accuracy or 0.0 for test_set in test_sets)


def _score_device(simulator: Simulator, name: str, test_sets: list[Samples]) -> tuple[float, float, float]:
    """Return the local model's accuracy on rare classes or domains, on its own distribution, and on a uniform one."""
    worker = simulator.worker
    weights = worker.client_states[name].get_run_vectors(simulator.core.state.run_id)[LOCAL_MODEL_KEY]
    scores = [worker.get_local_model(name).evaluate(weights, test_set) for test_set in test_sets]
    if len(test_sets) > 1:
        accuracies = np.array([score.accuracy for score in scores], float)
        fractions = _get_domain_fractions(int(name))
    else:
        accuracies = np.array(scores[0].recalls, float)
        training_set = worker.get_prepared_dataset(name, None).split.training
        fractions = np.bincount(training_set.y[:], minlength=len(accuracies)) / len(training_set)
    return accuracies[fractions <= _RARE_FRACTION].mean(), accuracies @ fractions, accuracies.mean()


def _write_domain_shards(project: Path, seed: int) -> Path:
    """Write one file for each device, so that each architecture has one device in each domain."""
    data_directory = project / "domain-shards"
    data_directory.mkdir(exist_ok=True)
    arrays = dict(np.load(project / "train.npz"))
    rng = np.random.default_rng(seed)
    for index, rows in enumerate(rng.permutation(len(arrays["x"])).reshape(_DEVICE_COUNT, -1)):
        domains = rng.choice(_DOMAIN_COUNT, len(rows), p=_get_domain_fractions(index))
        np.savez(data_directory / f"{index}.npz", x=_rotate_images(arrays["x"][rows], domains), y=arrays["y"][rows])
    return data_directory


def _get_domain_fractions(device_index: int) -> np.ndarray:
    fractions = np.full(_DOMAIN_COUNT, _RARE_FRACTION)
    fractions[device_index % _DOMAIN_COUNT] = 1 - (_DOMAIN_COUNT - 1) * _RARE_FRACTION
    return fractions


def _rotate_images(images: np.ndarray, quarter_turns: np.ndarray | int) -> np.ndarray:
    turn_counts = np.broadcast_to(quarter_turns, len(images))
    rotated_images = [np.rot90(image, count, (1, 2)) for image, count in zip(images, turn_counts, strict=True)]
    return np.stack(rotated_images)
