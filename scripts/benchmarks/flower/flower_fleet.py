"""Runs Flower in its fastest mode, `start_server` and `start_client`, on loopback."""

import json
from pathlib import Path

from coordinator.broker.endpoint import LOOPBACK_ADDRESS, find_free_port
from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.flower.environments import ensure_flower_environment
from scripts.benchmarks.flower.fleet import FleetProgress, FrameworkFleet, TimedAccuracy
from scripts.benchmarks.flower.workload import PROGRAMS_DIRECTORY, Workload
from scripts.benchmarks.harness import COORDINATOR

_ENVIRONMENT_VARIABLES = (
    "FLWR_TELEMETRY_ENABLED=0",
    "FLWR_DISABLE_UPDATE_CHECK=1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1",
    "FLWR_LOG_LEVEL=ERROR",
    f"no_grpc_proxy={LOOPBACK_ADDRESS}",
    "OPENBLAS_NUM_THREADS=1",
)


class FlowerFleet(FrameworkFleet):
    def __init__(self, workload: Workload, work_directory: Path, process_group: ProcessGroup) -> None:
        super().__init__(workload, work_directory, process_group)
        self._address = f"{LOOPBACK_ADDRESS}:{find_free_port()}"
        python = ensure_flower_environment() / "bin/python"
        self._python_command = ["env", *_ENVIRONMENT_VARIABLES, f"FLWR_HOME={work_directory}", python]

    def start_server(self, device_count: int) -> None:
        workload = self.workload
        arguments = [self._address, workload.weights_file.with_suffix(".npz"), "--wait-for", device_count]
        if workload.trains:
            arguments += ["--model", workload.model_file, "--test", workload.task_directory / "test.npz"]
        self.start_process(COORDINATOR, *self._python_command, PROGRAMS_DIRECTORY / "flower_server.py", *arguments)
        self.wait_until(self._read_version_lines)

    def start_device(self, name: str, *, short_jobs: bool = False) -> None:
        workload = self.workload
        arguments: list[object] = [self._address]
        if workload.trains:
            seed = workload.seed * 1000 + list(workload.shards).index(name)
            arguments += ["--model", workload.model_file, "--data", workload.shards[name], "--seed", seed]
        if short_jobs:
            arguments += ["--max-steps", 1]
        self.start_process(name, *self._python_command, PROGRAMS_DIRECTORY / "flower_client.py", *arguments)

    def read_progress(self) -> FleetProgress:
        record = json.loads(self._read_version_lines()[-1])
        self.first_job_at = record["first_job_at"]
        return FleetProgress(record["elapsed_s"], record["version"], record["update_count"])

    def read_accuracies(self) -> list[TimedAccuracy]:
        records = map(json.loads, self._read_version_lines())
        return [TimedAccuracy(record["elapsed_s"], record["accuracy"]) for record in records]

    def count_jobs(self) -> dict[str, int]:
        return {name: self.read_log(name, all_launches=True).count("job started") for name in self.workload.shards}

    def count_acknowledged_updates(self) -> int:
        return self.read_progress().update_count

    def count_stored_updates(self) -> int:
        """Return 0, because Flower's FedAvg stores nothing unless its user adds checkpoints."""
        return 0

    def _read_version_lines(self) -> list[str]:
        return [line for line in self.read_log(COORDINATOR).splitlines() if line.startswith("{") and line.endswith("}")]
