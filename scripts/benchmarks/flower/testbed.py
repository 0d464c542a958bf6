"""Prepares the workloads and the fleets that the cases measure."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.context import SuiteContext
from scripts.benchmarks.flower.covey_fleet import CoveyFleet
from scripts.benchmarks.flower.fleet import FrameworkFleet
from scripts.benchmarks.flower.flower_fleet import FlowerFleet
from scripts.benchmarks.flower.metrics import Metric, create_measurements
from scripts.benchmarks.flower.workload import Workload, prepare_workload
from scripts.benchmarks.results import COVEY, Measurement


@dataclass
class Testbed:
    context: SuiteContext
    frameworks: tuple[str, ...]
    duration_s: float | None
    """If set, this replaces the duration of each case that observes for a fixed time."""
    connection_count: int
    covey_settings: dict[str, str]

    @cached_property
    def task_directory(self) -> Path:
        return self.context.create_project("fashion-mnist")

    def generate_workloads(
        self, *, model_file: Path | None = None, trains: bool = True, first_seed_only: bool = False
    ) -> Iterator[Workload]:
        for seed in self.context.seeds[:1] if first_seed_only else self.context.seeds:
            with self.context.create_directory(f"seed-{seed}") as directory:
                yield prepare_workload(self.task_directory, directory, seed, model_file, trains)

    def measure_each_framework(
        self, workload: Workload, measure_fleet: Callable[[FrameworkFleet], Mapping[Metric, float]]
    ) -> Iterator[Measurement]:
        for framework in self.frameworks:
            with self.open_fleet(framework, workload) as fleet:
                values = measure_fleet(fleet)
            yield from create_measurements(framework, values)

    @contextmanager
    def open_fleet(self, framework: str, workload: Workload, parent: Path | None = None) -> Iterator[FrameworkFleet]:
        prefix = f"{framework.lower()}-{workload.seed}"
        with self.context.create_directory(prefix, parent) as directory, ProcessGroup() as process_group:
            if framework == COVEY:
                yield CoveyFleet(workload, directory, process_group, self.covey_settings)
            else:
                yield FlowerFleet(workload, directory, process_group)


@contextmanager
def create_tmpfs_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="covey-benchmark-", dir="/dev/shm") as directory:
        yield Path(directory)
