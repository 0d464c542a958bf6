"""Times each command, in the order in which a user runs them, on a small and a large project."""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import covey
from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.harness import COORDINATOR, FleetHarness
from scripts.benchmarks.paths import AGENT_EXECUTABLE, COVEY_EXECUTABLE
from scripts.benchmarks.results import Measurement
from scripts.benchmarks.timing import measure_call_ms, measure_command_s

_NO_STOP_OPTIONS = ("--set=stop.accuracy=", "--set=dashboard.enabled=false")
_POLL_INTERVAL_S = 0.02


def measure_commands(context: SuiteContext) -> Iterator[Measurement]:
    for case in context.select_cases(["start-up", "digits", "fashion-mnist"]):
        if case == "start-up":
            yield time_command("`covey --help`", "Start-up", COVEY_EXECUTABLE, "--help")
            yield time_command("`covey-agent --help`", "Start-up", AGENT_EXECUTABLE, "--help")
            yield time_command("`covey methods`", "Start-up", COVEY_EXECUTABLE, "methods")
        else:
            with context.create_directory(case) as directory:
                yield from _ProjectTimer(case, directory).measure_all()


def time_command(label: str, case: str, *command: object, set_up: Callable[[], object] | None = None) -> Measurement:
    """Return the wall time and the CPU time of `command`, in two columns named after `case`."""
    wall_s, cpu_s = measure_command_s(*command, set_up=set_up)
    return Measurement(label, {f"{case}, s": wall_s, f"{case}, CPU s": cpu_s}, "Command")


class _ProjectTimer:
    """Times the commands on one project, in order, because each depends on the previous one's output."""

    def __init__(self, task: str, directory: Path) -> None:
        self._task = task
        self._directory = directory
        self._project = directory / "project"
        self._bundle = self._project / "pi.bundle"
        self._shards = self._project / "shards"

    def measure_all(self) -> Iterator[Measurement]:
        project = self._project
        delete_state = partial(shutil.rmtree, project / ".covey", ignore_errors=True)
        yield self._time_subcommand(
            "init", "--from", self._task, set_up=partial(shutil.rmtree, project, ignore_errors=True)
        )
        delete_shards = partial(shutil.rmtree, self._shards, ignore_errors=True)
        yield self._time_subcommand("partition", "-o", self._shards, set_up=delete_shards)
        yield self._time_subcommand("check", set_up=delete_state)
        yield self._time_subcommand("skew", "-o", project / "skew.png", set_up=delete_state)
        yield self._time_subcommand("simulate", *_NO_STOP_OPTIONS, "--set=stop.versions=10", set_up=delete_state)
        delete_state()
        yield self._time_start_up("emulate", "to the first job", min_update_count=1)
        delete_state()
        yield self._time_subcommand(
            "revoke", "gone", set_up=lambda: covey.enroll(project, "gone", self._bundle, replace=True)
        )
        self._bundle.unlink()
        yield self._time_subcommand("enroll", "pi", "-o", self._bundle, "--replace")
        yield self._time_start_up("run", "until it accepts devices")
        yield from self._measure_agent()
        yield self._time_subcommand("status")
        yield self._time_subcommand("report", "-o", project / "report.html")
        yield self._time_subcommand("export", "-o", project / "model.onnx")
        for command in ("pause", "resume", "rollback"):
            yield self._time_subcommand(command)

    def _measure_agent(self) -> Iterator[Measurement]:
        bundle = self._bundle
        shard = min(self._shards.iterdir())
        with ProcessGroup() as process_group:
            harness = FleetHarness(self._project, self._directory, process_group)
            harness.start_coordinator({}, *_NO_STOP_OPTIONS)
            harness.start_process("pi", AGENT_EXECUTABLE, "run", bundle, "--data", shard, "--stay")
            harness.wait_for_status(lambda run: run.running and run.served_version, 600, _POLL_INTERVAL_S)
            yield time_command("`covey-agent doctor`", self._task, AGENT_EXECUTABLE, "doctor", bundle, "--data", shard)
            # The coordinator deploys its model as it shuts down, which `predict` needs.
            harness.stop(COORDINATOR)
        yield self._time_start_up("run", "resuming", is_resuming=True)
        test_file = self._project / "test.npz"
        command = (AGENT_EXECUTABLE, "predict", bundle, "--data", test_file)
        yield time_command("`covey-agent predict`, the test set", self._task, *command)
        predictor = covey.Predictor(bundle)
        x = np.load(test_file)["x"][:256]
        for label, function, call_count in (
            ("`Predictor()`", lambda: covey.Predictor(bundle), 1),
            ("`Predictor.predict`", lambda: predictor.predict(x[0]), 200),
            ("`Predictor.predict_many` of 256", lambda: predictor.predict_many(x), 5),
        ):
            yield Measurement(label, {self._task: measure_call_ms(function, call_count)}, "Call, CPU ms")

    def _time_subcommand(
        self, command: str, *arguments: object, set_up: Callable[[], object] | None = None
    ) -> Measurement:
        label = f"`covey {command}`"
        return time_command(label, self._task, COVEY_EXECUTABLE, command, self._project, *arguments, set_up=set_up)

    def _time_start_up(
        self, command: str, description: str, min_update_count: int = 0, is_resuming: bool = False
    ) -> Measurement:
        with ProcessGroup() as process_group:
            harness = FleetHarness(self._project, self._directory, process_group)
            started_at = time.monotonic()
            harness.start_process(COORDINATOR, COVEY_EXECUTABLE, command, self._project, *_NO_STOP_OPTIONS)
            run = harness.wait_for_status(
                lambda run: run.running and run.updates >= min_update_count, 600, _POLL_INTERVAL_S
            )
            elapsed_s = time.monotonic() - started_at
        if not is_resuming:
            elapsed_s -= run.seconds  # A run's clock starts with its first job.
        return Measurement(f"`covey {command}`, {description}", {f"{self._task}, s": elapsed_s}, "Command")
