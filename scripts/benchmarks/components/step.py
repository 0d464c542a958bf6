"""Times the agent's training step against eager torch, on one thread."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from coordinator.export import ExportedModel, ExportRequest
from coordinator.export.exporter import export_model
from edge_agent.training.procedures import generate_shuffled_batches, run_supervised_steps
from fleet_protocol.plans import TrainingPlan
from model_runtime.data import Samples
from model_runtime.graph_trainer import GraphTrainer
from scripts.benchmarks.components import step_models
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import COVEY, Comparison, Measurement
from scripts.benchmarks.timing import measure_cpu_s

# The models of each suite, with the minimum speedup over torch for those that have a target.
_MIN_RATIOS: dict[str, dict[str, float | None]] = {
    "step": {"2nn": 2, "lenet": 2} | dict.fromkeys(("fedavg-cnn", "cnn-1d", "depthwise-cnn", "transformer"), 0.8),
    "step-others": dict.fromkeys(("gru", "residual-cnn", "digits", "table", "sensors", "spoken-digits")),
}
_MIN_MEAN_RATIO = 1.3
# A model that has memorised its data has denormal gradients, which are slow, so there are many samples.
_SAMPLE_COUNT = 8192
_STEPS_PER_ALTERNATION = 5
_OPTIMISERS: dict[str, dict[str, object]] = {
    "sgd": {"learning_rate": 0.05},
    "momentum": {"learning_rate": 0.01, "momentum": 0.9},
    "adam": {"learning_rate": 0.001, "optimiser": "adam"},
}


def measure_steps(
    context: SuiteContext, model_set: str, seconds: float, batch_size: int, optimiser: str
) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    plan = TrainingPlan(steps=10**9, batch_size=batch_size, **_OPTIMISERS[optimiser])
    min_ratios = _MIN_RATIOS[model_set]
    rows = []
    for name in context.select_cases(min_ratios):
        with context.create_directory(name) as export_directory:
            model = _export_named_model(name, batch_size, export_directory)
        samples = _generate_random_samples(model)
        step_iterators = {"torch": _run_torch_steps(name, samples, plan), COVEY: _run_covey_steps(model, samples, plan)}
        rows.append(_time_steps(step_iterators, seconds))
        yield Measurement(name, rows[-1], "A step, CPU ms", Comparison(baseline="torch", min_ratio=min_ratios[name]))
    means = {column: statistics.geometric_mean(row[column] for row in rows) for column in rows[0]}
    has_target = model_set == "step" and len(rows) == len(min_ratios)
    comparison = Comparison(baseline="torch", min_ratio=_MIN_MEAN_RATIO if has_target else None)
    yield Measurement("Geometric mean", means, "A step, CPU ms", comparison)


def _export_named_model(name: str, batch_size: int, export_directory: Path) -> ExportedModel:
    build, input_shape = step_models.MODELS[name]
    linear_layers = [layer for layer in build().modules() if isinstance(layer, nn.Linear)]
    class_count = linear_layers[-1].out_features
    model_file = export_directory / "model.py"
    model_file.write_text(f"import runpy\nbuild = runpy.run_path({step_models.__file__!r})['MODELS'][{name!r}][0]\n")
    request = ExportRequest(
        model_file=model_file, seed=0, batch_size=batch_size, input_shape=input_shape, class_count=class_count
    )
    export_model(request, export_directory)
    return ExportedModel(export_directory)


def _generate_random_samples(model: ExportedModel) -> Samples:
    rng = np.random.default_rng(0)
    data_spec = model.spec.data
    x = rng.random((_SAMPLE_COUNT, *data_spec.input_shape), np.float32) * (data_spec.vocabulary_size or 1)
    return Samples(x.astype(data_spec.input_type), rng.integers(0, data_spec.class_count, _SAMPLE_COUNT))


def _run_covey_steps(model: ExportedModel, samples: Samples, plan: TrainingPlan) -> Iterator[object]:
    trainer = GraphTrainer(model.train_graph)
    trainer.weights[:] = model.initial_weights
    return run_supervised_steps(trainer, samples, plan)


def _run_torch_steps(name: str, samples: Samples, plan: TrainingPlan) -> Iterator[object]:
    """Yield after each step. Batches are sliced from arrays, which is faster than a `DataLoader`."""
    torch.manual_seed(0)
    build, _ = step_models.MODELS[name]
    module = build()
    if plan.optimiser == "adam":
        optimiser = torch.optim.Adam(module.parameters(), plan.learning_rate)
    else:
        optimiser = torch.optim.SGD(module.parameters(), plan.learning_rate, plan.momentum)
    for rows in generate_shuffled_batches(len(samples), plan.batch_size, np.random.default_rng(0)):
        optimiser.zero_grad()
        x = torch.from_numpy(samples.x[rows])
        y = torch.from_numpy(samples.y[rows])
        nn.functional.cross_entropy(module(x), y).backward()
        yield optimiser.step()


def _time_steps(step_iterators: dict[str, Iterator[object]], duration_s: float) -> dict[str, float]:
    """Return each iterator's median thread CPU time per step, in ms. They alternate, so all run under equal load."""
    step_times_s: dict[str, list[float]] = {name: [] for name in step_iterators}
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        for name, step_iterator in step_iterators.items():
            take_step = partial(next, step_iterator)
            step_times_s[name] += [measure_cpu_s(take_step, time.thread_time) for _ in range(_STEPS_PER_ALTERNATION)]
    return {name: 1000 * statistics.median(times_s) for name, times_s in step_times_s.items()}
