"""Measures what each part of the default method contributes, and the method on fleets that it was not tuned on."""

from collections.abc import Iterator

from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.trials import (
    MIXED_FLEET,
    MODEL_FILES,
    copy_project_file,
    get_best_accuracy,
    get_final_accuracy,
    get_seconds_to_target,
    run_trials,
)

_ABLATIONS = {
    "nothing": "default",
    "job sizing": "default:training.steps=20",
    "short-job weight": "default:short_job_exponent=0",
    "momentum": "default:momentum=0",
    "server rate": "default:server_rate=1",
    "square-root weight": "default:weigh=parts.by_samples",
    "averaging": "default:averaging=0",
    "rate decay": "default:training.schedule=constant",
}
# Each scenario is a column: its settings, the function that scores a trial, and the ablations that it runs.
_SCENARIOS = {
    "Seconds to 80 %": (
        {},
        get_seconds_to_target,
        ("nothing", "job sizing", "short-job weight", "momentum", "server rate", "averaging"),
    ),
    "The same, under churn": (
        {"fleet.offline_share": 1 / 3},
        get_seconds_to_target,
        ("nothing", "square-root weight", "averaging"),
    ),
    "Best accuracy in 150 s, %": (
        {"stop.accuracy": None, "evaluation.every_seconds": 5},
        get_best_accuracy,
        ("nothing", "averaging", "rate decay"),
    ),
    "Accuracy of 8 devices at 600 s, %": (
        {"fleet.devices": 8, "stop.accuracy": None, "stop.seconds": 600, "evaluation.every_seconds": 10},
        get_final_accuracy,
        ("nothing", "averaging", "rate decay"),
    ),
}
# Each fleet is a task, its target accuracy, and its changes to the mixed fleet.
_FLEETS: dict[str, tuple[str, float, dict[str, object]]] = {
    "30 equal devices, IID": ("fashion-mnist", 0.8, {"fleet.slowdown": [1], "split.kind": "iid", "split.alpha": None}),
    "2 devices": ("fashion-mnist", 0.8, {"fleet.devices": 2}),
    "8 devices": ("fashion-mnist", 0.8, {"fleet.devices": 8}),
    "1,000 devices": ("fashion-mnist", 0.8, {"fleet.devices": 1000, "fleet.min_samples": 1}),
    "Spoken digits, 12 devices": ("spoken-digits", 0.9, {"fleet.devices": 12}),
}


def measure_ablation(context: SuiteContext) -> Iterator[Measurement]:
    selected_labels = context.select_cases(_ABLATIONS)
    settings = MIXED_FLEET | {"model.file": MODEL_FILES["2nn"], "evaluation.every_seconds": 0.9, "stop.seconds": 150}
    project = context.create_project()
    copy_project_file("parts.py", project)
    for column, (overrides, score_trial, labels) in _SCENARIOS.items():
        methods = {label: _ABLATIONS[label] for label in labels if label in selected_labels}
        for trial in run_trials(project, methods, settings | overrides, context.seeds):
            yield Measurement(trial.method, {column: score_trial(trial)}, "Without")


def measure_other_fleets(context: SuiteContext) -> Iterator[Measurement]:
    for label in context.select_cases(_FLEETS):
        task, target_accuracy, overrides = _FLEETS[label]
        settings = MIXED_FLEET | {"stop.accuracy": target_accuracy, "evaluation.every_seconds": 0.9} | overrides
        if task == "fashion-mnist":
            settings["model.file"] = MODEL_FILES["2nn"]
        methods = _list_methods(settings["fleet.devices"])
        for trial in run_trials(context.create_project(task), methods, settings, context.seeds):
            yield Measurement(label, {trial.method: get_seconds_to_target(trial, target_accuracy)}, "Seconds to target")


def _list_methods(device_count: int) -> dict[str, str]:
    """Return the default method and the baselines at each learning rate. At most 100 devices train at once."""
    baselines = {
        "fedavg": f"fedavg:training.steps=30:fraction={min(1, 100 / device_count)}:stop.seconds=400",
        "fedbuff": f"fedbuff:buffer_size={min(10, device_count)}:stop.seconds=120",
    }
    learning_rates = (0.05, 0.2) if device_count < 1000 else (0.2,)
    methods = {"default": "default:stop.seconds=120"}
    for name, specification in baselines.items():
        methods |= {f"{name}, rate {rate}": f"{specification}:training.learning_rate={rate}" for rate in learning_rates}
    return methods
