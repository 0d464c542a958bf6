"""Compares personal models with the global model and with local training, at equal compute."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from coordinator.core.evaluation.metric_aggregation import aggregate_scores
from coordinator.state.checkpoint import AggregatedMetrics, AggregatedPersonalMetrics
from covey.simulation.simulator import Simulator
from edge_agent.core.events import EvaluateModel
from fleet_protocol import tensors
from fleet_protocol.messages import HeldOutScore
from fleet_protocol.transfer import Blob
from model_runtime.data_config import DataConfig
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import open_simulator, run_until_stopped

_GRADIENT_BUDGET = 8_000
"""The number of gradients that the whole fleet computes, including one adaptation on each device."""
_ADAPT_STEP_COUNT = 30
_HELD_OUT_FRACTION = 0.2
_DEVICE_COUNTS = {"fashion-mnist": 40, "sensors": 10}
_SKEWED_FLEET = {
    "model.file": "2nn.py",
    "data.test": None,
    "split.alpha": 0.1,
    "split.samples_per_device": 100,
    "fleet.min_samples": 1,
    "fleet.devices": _DEVICE_COUNTS["fashion-mnist"],
}


@dataclass(frozen=True)
class _PersonalCase:
    method: str
    steps_per_round: int
    """The steps per device. A run ends only between rounds, so `_GRADIENT_BUDGET` is rounded to whole rounds."""
    gradients_per_step: int = 1
    options: dict[str, object] = field(default_factory=dict)
    adapt_step_count: int = _ADAPT_STEP_COUNT


_CASES = {
    "default": _PersonalCase("default", 20, adapt_step_count=0),
    "alone": _PersonalCase("alone", 30, adapt_step_count=0),
    "finetune": _PersonalCase("finetune", 20),
    "per-fedavg": _PersonalCase("per-fedavg", 20, 2),
    "per-fedavg, Hessian-free": _PersonalCase("per-fedavg", 20, 4, {"method.order": "hessian-free"}),
    "fedmeta-maml": _PersonalCase("fedmeta-maml", 1, 4),
    "fedmeta-maml, first-order": _PersonalCase(
        "fedmeta-maml", 1, 2, {"method.order": "first-order", "training.steps": 4}
    ),
    "fedmeta-sgd": _PersonalCase("fedmeta-sgd", 1, 4),
    "meta-backward": _PersonalCase("meta-backward", 55),
}


def measure_personal(context: SuiteContext, task: str) -> Iterator[Measurement]:
    project = context.create_project(task)
    data_directory = project / "logs" if task == "sensors" else None
    for seed, label in itertools.product(context.seeds, context.select_cases(_CASES)):
        case = _CASES[label]
        with open_simulator(project, _build_settings(task, case) | {"seed": seed}, data_directory) as simulator:
            yield from _score_run(label, simulator, _DEVICE_COUNTS[task] * case.adapt_step_count)


def _build_settings(task: str, case: _PersonalCase) -> dict[str, object]:
    training_gradient_count = _GRADIENT_BUDGET - _DEVICE_COUNTS[task] * case.adapt_step_count
    fleet_steps_per_round = _DEVICE_COUNTS[task] * case.steps_per_round
    round_count = round(training_gradient_count / case.gradients_per_step / fleet_steps_per_round)
    settings: dict[str, object] = {
        "method.name": case.method,
        "data.held_out": _HELD_OUT_FRACTION,
        "stop.accuracy": None,
        "stop.versions": None,
        "stop.steps": round_count * fleet_steps_per_round,
        "evaluation.every_seconds": 1e6,  # Only the last version is adapted and scored.
    }
    if task == "fashion-mnist":
        settings |= _SKEWED_FLEET
    else:
        settings["training.learning_rate"] = 0.1
        if "fedmeta" in case.method:
            settings["method.server_rate"] = 0.008
    if case.adapt_step_count:
        settings["method.adapt_steps"] = case.adapt_step_count
    return settings | case.options


def _score_run(label: str, simulator: Simulator, adaptation_gradient_count: int) -> Iterator[Measurement]:
    """Run `simulator`, and yield its scores. A run without personal models is also scored with local priors."""
    requests: dict[str, EvaluateModel] = {}
    simulator.worker.on_evaluation = lambda name, request, _: requests.update({name: request})
    metrics = run_until_stopped(simulator).core.state.held_out_metrics
    cost = {"Gradients": simulator.worker.gradient_count + adaptation_gradient_count}
    if metrics.personal:
        serving = {"Devices that serve it, %": 100 * metrics.personal.serving / metrics.devices}
        yield Measurement(label, _get_accuracies(metrics.personal) | cost | serving, "Method")
        return
    yield Measurement(label, _get_accuracies(metrics) | cost, "Method")
    adjusted_metrics = _score_with_local_priors(simulator, requests)
    yield Measurement(f"{label}, with local class priors", _get_accuracies(adjusted_metrics) | cost, "Method")


def _get_accuracies(metrics: AggregatedMetrics | AggregatedPersonalMetrics) -> dict[str, float]:
    fractions = {"Accuracy, %": metrics.accuracy, "Worst tenth, %": metrics.worst_tenth}
    return {column: 100 * fraction for column, fraction in fractions.items() if fraction is not None}


def _score_with_local_priors(simulator: Simulator, requests: dict[str, EvaluateModel]) -> AggregatedMetrics:
    """Score the global logits plus ln(the device's class frequency / the fleet's), which needs no training."""
    data_config = Blob.from_bytes(DataConfig(held_out_fraction=_HELD_OUT_FRACTION).to_bytes())
    splits = {name: simulator.worker.get_prepared_dataset(name, data_config).split for name in requests}
    splits = {name: split for name, split in splits.items() if split}
    evaluator = simulator.worker.get_local_model("").evaluator
    data_spec = evaluator.spec.data
    class_counts = {}
    for name, split in splits.items():
        _, labels = split.training.get_batch(slice(None), data_spec)
        class_counts[name] = 1 + np.bincount(labels, minlength=data_spec.class_count)
    fleet_class_counts = sum(class_counts.values())
    scores = []
    for name, split in splits.items():
        x, y = split.held_out.get_batch(slice(None), data_spec)
        logits = evaluator.compute_outputs(tensors.view_weights(requests[name].weights.data), x)
        predictions = (logits + np.log(class_counts[name] / fleet_class_counts)).argmax(1)
        scores.append(HeldOutScore(version=0, samples=len(y), loss=None, accuracy=float(np.mean(predictions == y))))
    return aggregate_scores(scores, class_count=data_spec.class_count)
