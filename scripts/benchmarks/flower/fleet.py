"""The interface through which a case drives either framework's server and devices."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import psutil

from coordinator.subprocesses import ProcessGroup
from scripts.benchmarks.flower.workload import Workload
from scripts.benchmarks.harness import COORDINATOR, FleetHarness


class FleetProgress(NamedTuple):
    elapsed_s: float
    """The time since the first job."""
    version_count: int
    update_count: int


class TimedAccuracy(NamedTuple):
    elapsed_s: float
    accuracy: float


class FrameworkFleet(FleetHarness, ABC):
    """A fleet of either framework. Its server is the process named `COORDINATOR`."""

    def __init__(self, workload: Workload, work_directory: Path, process_group: ProcessGroup) -> None:
        super().__init__(work_directory / "project", work_directory, process_group)
        self.workload = workload
        self.first_job_at: float | None = None
        """The monotonic time of the first job, once `read_progress` has seen an update."""

    @abstractmethod
    def start_server(self, device_count: int) -> None:
        """Return once the server accepts devices. Its first job waits for `device_count` of them."""

    @abstractmethod
    def start_device(self, name: str, *, short_jobs: bool = False) -> None: ...

    @abstractmethod
    def read_progress(self) -> FleetProgress: ...

    @abstractmethod
    def read_accuracies(self) -> list[TimedAccuracy]: ...

    @abstractmethod
    def count_jobs(self) -> dict[str, int]:
        """Return, for each device, a counter that increases when the device is seen to train."""

    @abstractmethod
    def count_acknowledged_updates(self) -> int: ...

    @abstractmethod
    def count_stored_updates(self) -> int:
        """Return the number of updates that a restarted server would resume from."""

    def start(self) -> None:
        self.start_server(len(self.workload.shards))
        for name in self.workload.shards:
            self.start_device(name)

    def wait_for_new_versions(self, count: int, interval_s: float = 0.02) -> FleetProgress:
        expected_count = self.read_progress().version_count + count

        def poll_progress() -> FleetProgress | None:
            progress = self.read_progress()
            return progress if progress.version_count >= expected_count else None

        return self.wait_until(poll_progress, 300, interval_s)

    def get_server_pids(self) -> list[int]:
        """Return the PIDs of the server and of its children, such as a broker."""
        return [self.processes[COORDINATOR].pid, *(child.pid for child in self.get_server_children())]

    def get_device_pids(self) -> list[int]:
        return [process.pid for name, process in self.processes.items() if name != COORDINATOR]

    def get_server_children(self) -> list[psutil.Process]:
        return psutil.Process(self.processes[COORDINATOR].pid).children()
