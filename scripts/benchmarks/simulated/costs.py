"""Measures the simulator's own CPU time and memory, and how well virtual time predicts real time."""

import itertools
import math
import resource
import time
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import covey
from coordinator.project import Project
from coordinator.server.launcher import read_test_set
from coordinator.state.checkpoint import Checkpoint
from coordinator.subprocesses import ProcessGroup
from coordinator.workspace.project_workspace import export_model
from covey.fleet.cast import build_fleet
from covey.simulation.simulator import Simulator
from covey.simulation.trial import TrialResult
from edge_agent.training.procedures import LOADED_PROCEDURES, TrainingProcedure, run_supervised_steps
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.simulated.simulator import run_until_stopped
from scripts.benchmarks.simulated.trials import MIXED_FLEET, MODEL_FILES, get_seconds_to_target, truncate_test_set
from scripts.benchmarks.timing import measure_cpu_s

_METHODS = ("fedbuff", "default")


class _CpuProfile(NamedTuple):
    training_s: float
    total_s: float
    update_count: int

    @property
    def overhead_percent(self) -> float:
        return 100 * (self.total_s / self.training_s - 1)


def measure_agreement(context: SuiteContext, step_seconds: float) -> Iterator[Measurement]:
    settings = {
        "model.file": MODEL_FILES["2nn"],
        "fleet.group": [{"profile": profile, "count": 2} for profile in ("pi-5", "pi-4", "pi-zero-2w")],
        "fleet.step_seconds": step_seconds,
        "split.alpha": 1,
        "stop.accuracy": 0.825,
        "stop.seconds": 60,
        "evaluation.every_seconds": 0.25,
    }
    project = context.create_project()
    # On few cores, scoring the whole test set this often would slow the emulated devices.
    truncate_test_set(project, 2000)
    for seed in context.seeds:
        values = {}
        for column, run_fleet in (("Simulated, s", covey.simulate), ("Emulated, s", covey.emulate)):
            run_fleet(project, overrides=settings | {"seed": seed})
            trial = TrialResult(method="default", seed=seed, scores=covey.history(project))
            values[column] = get_seconds_to_target(trial)
        if math.inf not in values.values():
            values["Difference, %"] = 100 * (values["Emulated, s"] / values["Simulated, s"] - 1)
        yield Measurement(str(seed), values, "Seed")


def measure_overhead(context: SuiteContext) -> Iterator[Measurement]:
    cases = {f"{model}, {method}": (model, method) for model, method in itertools.product(MODEL_FILES, _METHODS)}
    for label in context.select_cases(cases):
        model, method = cases[label]
        settings = MIXED_FLEET | {"model.file": MODEL_FILES[model], "method.name": method, "stop.seconds": 25}
        profile = _profile_simulation(context, settings)
        yield Measurement(label, {"Training, s": profile.training_s, "Overhead, %": profile.overhead_percent})


def measure_scale(context: SuiteContext) -> Iterator[Measurement]:
    settings = {"split.samples_per_device": 300, "fleet.step_seconds": 1 / 30, "stop.versions": 7}
    for device_count in context.select_cases(["100", "1000", "10000"]):
        profile = _profile_simulation(context, settings | {"fleet.devices": int(device_count)})
        values = {
            "ms an update": 1000 * profile.total_s / profile.update_count,
            "Overhead, %": profile.overhead_percent,
            "Peak RSS, MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        yield Measurement(device_count, values, "Devices")


def _profile_simulation(context: SuiteContext, settings: dict[str, object]) -> _CpuProfile:
    """Return the CPU time inside the training procedure, and in total from the first event to the last."""
    job_durations_s = []

    def run_timed_steps(*arguments: object) -> Iterator[float]:
        started_at = time.process_time()
        yield from run_supervised_steps(*arguments)
        job_durations_s.append(time.process_time() - started_at)

    project = Project.load(context.create_project(), settings | {"stop.accuracy": None})
    with (
        mock.patch.dict(LOADED_PROCEDURES, supervised=TrainingProcedure(run_timed_steps)),
        context.create_directory("export") as export_directory,
        ProcessGroup() as process_group,
    ):
        # `open_simulator` would load every shard into memory, which uses too much for 10,000 devices.
        model = export_model(project, None, export_directory, process_group)
        checkpoint = Checkpoint.from_initial_weights("0" * 12, model.initial_weights)
        simulator = Simulator(build_fleet(project), model, read_test_set(project), checkpoint)
        total_s = measure_cpu_s(lambda: run_until_stopped(simulator))
    return _CpuProfile(sum(job_durations_s), total_s, simulator.core.state.update_count)
