"""Runs Covey through its installed commands, with default settings and the Mosquitto broker that it starts."""

import contextlib
import math
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

import covey
from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.flower.fleet import FleetProgress, FrameworkFleet, TimedAccuracy
from scripts.benchmarks.flower.workload import PROGRAMS_DIRECTORY, Workload
from scripts.benchmarks.timing import read_peak_rss_mib

_NO_EVALUATION = {"data.test": "", "data.held_out": 0, "model.input_shape": [1, 28, 28], "model.classes": 10}


class CoveyFleet(FrameworkFleet):
    def __init__(
        self, workload: Workload, work_directory: Path, process_group: ProcessGroup, settings: Mapping[str, object]
    ) -> None:
        super().__init__(workload, work_directory, process_group)
        self.exporter_peak_mib = 0.0
        task_directory = workload.task_directory
        self.project.mkdir()
        shutil.copy(task_directory / "covey.toml", self.project)
        shutil.copy(workload.model_file, self.project / "model.py")
        for file in (task_directory / "train.npz", task_directory / "test.npz", workload.weights_file):
            (self.project / file.name).symlink_to(file)
        self._settings = {
            "seed": workload.seed,
            "model.weights": workload.weights_file.name,
            "stop.accuracy": "",
            "broker.program": "mosquitto",
            **({} if workload.trains else _NO_EVALUATION),
            **settings,
        }
        self._bundles = {
            name: covey.enroll(self.project, name, work_directory / f"{name}.bundle") for name in workload.shards
        }

    def start_server(self, device_count: int) -> None:
        self.start_coordinator({"fleet.wait_for": device_count, **self._settings})
        self.wait_until(self._poll_start_up, 300)

    def start_device(self, name: str, *, short_jobs: bool = False) -> None:
        """Start the agent `name`. `short_jobs` changes nothing, because Covey's first job is already short."""
        shard = self.workload.shards[name]
        if self.workload.trains:
            self.start_agent(name, data=shard)
        else:
            arguments = [self._bundles[name], "--data", shard, "--state", self.get_state_directory(name), "--stay"]
            self.start_process(name, sys.executable, PROGRAMS_DIRECTORY / "covey_random_agent.py", "run", *arguments)

    def start_agent_pool(self, name: str, device_names: list[str], state_directory: Path, step_s: float) -> None:
        """Start one process that runs an agent for each of `device_names`."""
        paths = [path for device in device_names for path in (self._bundles[device], self.workload.shards[device])]
        program = PROGRAMS_DIRECTORY / "covey_agent_pool.py"
        self.start_process(name, sys.executable, program, state_directory, step_s, *paths)

    def read_progress(self) -> FleetProgress:
        run = covey.status(self.project)
        if run.updates:
            # The stored clock lags by the time since the last save, so the earliest estimate is the most accurate.
            self.first_job_at = min(self.first_job_at or math.inf, time.monotonic() - run.seconds)
        return FleetProgress(run.seconds, run.versions, run.updates)

    def read_accuracies(self) -> list[TimedAccuracy]:
        return [TimedAccuracy(score.seconds, score.accuracy or 0.0) for score in covey.history(self.project)]

    def count_jobs(self) -> dict[str, int]:
        return {device.name: device.updates for device in covey.status(self.project).devices}

    def count_acknowledged_updates(self) -> int:
        return sum(self.read_log(name, all_launches=True).count(" accepted: ") for name in self.workload.shards)

    def count_stored_updates(self) -> int:
        return covey.status(self.project).updates

    def find_broker(self) -> psutil.Process:
        return next(child for child in self.get_server_children() if child.name() == "mosquitto")

    def _poll_start_up(self) -> bool:
        """Sample the exporter's peak memory, and return whether the coordinator is ready."""
        for child in self.get_server_children():
            with contextlib.suppress(psutil.Error, OSError):
                if "coordinator.export" in child.cmdline():
                    self.exporter_peak_mib = max(self.exporter_peak_mib, read_peak_rss_mib(child.pid))
        try:
            run = covey.status(self.project)
        except covey.CoveyError:
            return False
        return run.running and (run.accuracy is not None or not self.workload.trains)
