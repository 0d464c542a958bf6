"""Measures the virtual time and the traffic that the general methods need to converge."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from covey.simulation.comparison_results import MethodComparison
from covey.simulation.report import plot_comparison
from covey.simulation.trial import TrialResult
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.trials import (
    MIXED_FLEET,
    MODEL_FILES,
    copy_project_file,
    get_best_accuracy,
    get_cost_to_target,
    get_final_accuracy,
    get_megabytes_to_target,
    get_seconds_to_target,
    run_trials,
)

_JOB_STEPS_OVERRIDE = "training.steps=30"
_LEARNING_RATE_KEY = "training.learning_rate"
_TUNING_GRIDS = {
    "fedavg": {_LEARNING_RATE_KEY: [0.1, 0.2, 0.3]},
    "fedavgm": {_LEARNING_RATE_KEY: [0.05, 0.1, 0.2], "momentum": [0.7, 0.9]},
    "fedbuff": {_LEARNING_RATE_KEY: [0.05, 0.1, 0.2], "buffer_size": [5, 10]},
}
_TUNING_TIMEOUTS_S = {"fedavg": 800, "fedavgm": 400, "fedbuff": 180}
# The best options that the suite `tune` found. FedBuff with LeNet uses the second best, because the best was unstable
# on the reported seeds.
_TUNED_OPTIONS = {
    "2nn": {
        "fedavg": f"{_LEARNING_RATE_KEY}=0.2",
        "fedavgm": f"{_LEARNING_RATE_KEY}=0.2:momentum=0.7",
        "fedbuff": f"{_LEARNING_RATE_KEY}=0.2:buffer_size=10",
    },
    "lenet": {
        "fedavg": f"{_LEARNING_RATE_KEY}=0.2",
        "fedavgm": f"{_LEARNING_RATE_KEY}=0.1:momentum=0.9",
        "fedbuff": f"{_LEARNING_RATE_KEY}=0.1:buffer_size=10",
    },
}
# Synchronous rounds leave fast devices idle, so they need four times as long for the same number of steps.
_SYNCHRONOUS_DURATION_S = 800
_ASYNCHRONOUS_DURATION_S = 200
_SYNCHRONOUS_METHODS = ("fedavg", "fedavgm", "fedprox", "fedadam", "fedyogi", "fednova", "scaffold", "flexible")
_ASYNCHRONOUS_METHODS = (
    *("fedasync", "fedbuff", "delay-adaptive", "ca2fl", "fadas", "fedfix"),
    *("fedcompass", "pisces", "sageflow", "scaffold-async"),
)
_LOCAL_WORK = {
    "1 epoch, one batch": "training.batch_size=600:training.learning_rate=0.1",
    "1 epoch, batches of 50": "training.batch_size=50",
    "5 epochs, batches of 50": "training.batch_size=50:training.epochs=5",
}


def measure_mixed_fleet(context: SuiteContext, model: str, plot: Path | None) -> Iterator[Measurement]:
    methods = {}
    averaged_methods = {}
    for name in context.select_cases([*_TUNED_OPTIONS[model], "default"]):
        if name == "default":
            methods[name] = f"default:stop.seconds={_ASYNCHRONOUS_DURATION_S}"
            continue
        is_synchronous = name in _SYNCHRONOUS_METHODS
        duration_s = _SYNCHRONOUS_DURATION_S if is_synchronous else _ASYNCHRONOUS_DURATION_S
        average = "for_rounds" if is_synchronous else "for_buffers"
        methods[name] = f"{name}:{_JOB_STEPS_OVERRIDE}:{_TUNED_OPTIONS[model][name]}:stop.seconds={duration_s}"
        averaged_methods[name] = f"{methods[name]}:stop.accuracy=0.8:serve=averages.{average}"
    settings = MIXED_FLEET | {"model.file": MODEL_FILES[model], "stop.accuracy": None, "evaluation.every_seconds": 0.9}
    project = context.create_project()
    copy_project_file("averages.py", project)
    trials = run_trials(project, methods, settings, context.seeds)
    yield from map(_summarise_trial, trials)
    for trial in run_trials(project, averaged_methods, settings, context.seeds):
        yield Measurement(trial.method, {"Seconds to 80 %, with averaging": get_seconds_to_target(trial)}, "Method")
    if plot:
        _save_plot(trials, "Fashion-MNIST on 30 simulated devices", plot)


def measure_methods(context: SuiteContext, plot: Path | None) -> Iterator[Measurement]:
    methods = {"default": "default:stop.seconds=120"}
    methods |= {name: f"{name}:stop.seconds=600:{_JOB_STEPS_OVERRIDE}" for name in _SYNCHRONOUS_METHODS}
    methods |= {name: f"{name}:stop.seconds=120" for name in _ASYNCHRONOUS_METHODS}
    methods = {name: methods[name] for name in context.select_cases(methods)}
    settings = MIXED_FLEET | {"model.file": MODEL_FILES["2nn"], "evaluation.every_seconds": 1.9}
    trials = run_trials(context.create_project(), methods, settings, context.seeds)
    yield from map(_summarise_trial, trials)
    if plot:
        _save_plot(trials, "The general methods, untuned, on the mixed fleet", plot)


def measure_tuning_grid(context: SuiteContext, model: str) -> Iterator[Measurement]:
    project = context.create_project()
    settings = MIXED_FLEET | {"model.file": MODEL_FILES[model], "evaluation.every_seconds": 2}
    for name in context.select_cases(_TUNING_GRIDS):
        axes = [[f"{key}={value}" for value in values] for key, values in _TUNING_GRIDS[name].items()]
        specifications = [":".join([name, _JOB_STEPS_OVERRIDE, *options]) for options in itertools.product(*axes)]
        methods = {f"`{specification}`": specification for specification in specifications}
        for trial in run_trials(project, methods, settings | {"stop.seconds": _TUNING_TIMEOUTS_S[name]}, context.seeds):
            yield Measurement(trial.method, {"Seconds to 80 %": get_seconds_to_target(trial)}, "Method")


def measure_local_work(context: SuiteContext) -> Iterator[Measurement]:
    methods = {label: f"fedavg:fraction=0.1:{_LOCAL_WORK[label]}" for label in context.select_cases(_LOCAL_WORK)}
    settings = {"model.file": MODEL_FILES["2nn"], "fleet.devices": 100}
    settings |= {"stop.accuracy": 0.75, "stop.versions": 600, "evaluation.every_seconds": 0}
    project = context.create_project()
    for column, split_kind in (("IID", "iid"), ("Sorted shards", "shards")):
        for trial in run_trials(project, methods, settings | {"split.kind": split_kind}, context.seeds):
            yield Measurement(trial.method, {column: get_cost_to_target(trial, 0.75, "version")}, "Rounds to 75 %")


def measure_traffic(context: SuiteContext) -> Iterator[Measurement]:
    cases = context.select_cases(["bytes", "accuracy"])
    project = context.create_project()
    if "bytes" in cases:
        settings = {"evaluation.every_seconds": 0, "stop.versions": 150}
        for trial in run_trials(project, {"fedavg": "fedavg", "default": "default"}, settings, context.seeds):
            yield Measurement(trial.method, {"MB to 80 %": get_megabytes_to_target(trial)}, "Method")
    if "accuracy" in cases:
        uncompressed = "default:compression.upload=exact:compression.download=exact"
        methods = {"default, uncompressed": uncompressed, "default": "default"}
        settings = {"stop.accuracy": None, "stop.versions": 60, "evaluation.every_seconds": 1000}
        for trial in run_trials(project, methods, settings, context.seeds):
            yield Measurement(trial.method, {"Accuracy after 60 versions, %": get_final_accuracy(trial)}, "Method")


def _summarise_trial(trial: TrialResult) -> Measurement:
    values = {
        "Seconds to 80 %": get_seconds_to_target(trial),
        "MB to 80 %": get_megabytes_to_target(trial),
        "Best accuracy, %": get_best_accuracy(trial),
    }
    return Measurement(trial.method, values, "Method")


def _save_plot(trials: list[TrialResult], title: str, plot_file: Path) -> None:
    comparison = MethodComparison.from_trials(trials, 0.8)
    figure = plot_comparison(comparison, f"{title}: median and range of {len(comparison.seeds)} seeds")
    figure.savefig(plot_file, dpi=110)
