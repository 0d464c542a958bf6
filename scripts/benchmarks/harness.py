"""Runs the installed commands on loopback, as processes that can be killed and restarted. Tests use it too."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import covey
from coordinator.broker.endpoint import LOOPBACK_ADDRESS, can_listen, find_free_port
from coordinator.broker.mosquitto import find_mosquitto
from coordinator.subprocesses import ProcessGroup, read_last_log_line
from scripts.benchmarks.paths import AGENT_EXECUTABLE, COVEY_EXECUTABLE

COORDINATOR = "coordinator"
BROKER = "broker"
EXACT = {"compression.upload": "exact", "compression.download": "exact"}
COMPRESSED = {"compression.upload": "quantised", "compression.download": "patch"}
ENDLESS = {"method.name": "fedbuff", "method.buffer_size": 1, "stop.accuracy": "", "stop.versions": ""}

_PERCEPTRON_SOURCE = """\
from torch import nn


class Perceptron(nn.Sequential):
    def forward(self, x):
        return super().forward(x / {max_input})


def build():
    return Perceptron(nn.Flatten(), nn.Linear({input_size}, {width}), nn.ReLU(), nn.Linear({width}, 10))
"""


def use_perceptron(project: Path, width: int, input_size: int = 64, max_input: int = 16) -> Path:
    """Replace the model of `project`. The defaults suit the digits, where each unit of `width` adds 300 bytes."""
    source = _PERCEPTRON_SOURCE.format(input_size=input_size, width=width, max_input=max_input)
    (project / "model.py").write_text(source)
    return project


class FleetHarness:
    """The named processes of one project's fleet. Bundles, agent state and logs go in `work_directory`."""

    def __init__(self, project: Path, work_directory: Path, process_group: ProcessGroup) -> None:
        self.project = project
        self.work_directory = work_directory
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        """The processes that should be running."""
        self._process_group = process_group
        self._broker_port: int | None = None
        self._commands: dict[str, list[str]] = {}
        self._log_files: dict[str, list[Path]] = defaultdict(list)

    def start_broker(self, *config_lines: str) -> int:
        """Start Mosquitto without persistence, and return its port. Without this call, `covey run` starts a broker."""
        port = self._broker_port = find_free_port()
        lines = [f"listener {port} {LOOPBACK_ADDRESS}", "allow_anonymous true", "set_tcp_nodelay true", *config_lines]
        config_file = self.work_directory / "mosquitto.conf"
        config_file.write_text("".join(f"{line}\n" for line in lines))
        self.start_process(BROKER, find_mosquitto() or "mosquitto", "-c", config_file)
        self.wait_until(lambda: not can_listen(LOOPBACK_ADDRESS, port))
        return port

    def start_coordinator(self, settings: Mapping[str, object], *options: str, port: int | None = None) -> None:
        settings = {**self.get_broker_settings(port), **settings}
        overrides = [f"--set={name}={value}" for name, value in settings.items()]
        self.start_process(COORDINATOR, COVEY_EXECUTABLE, "run", self.project, *overrides, *options)

    def start_agent(self, name: str, *options: object, data: Path | None = None, port: int | None = None) -> None:
        bundle = self.work_directory / f"{name}.bundle"
        if not bundle.exists():
            covey.enroll(self.project, name, bundle, replace=True, overrides=self.get_broker_settings(port))
        data = data or self.project / "train.npz"
        arguments = ["run", bundle, "--data", data, "--state", self.get_state_directory(name), "--stay", *options]
        self.start_process(name, AGENT_EXECUTABLE, *arguments)

    def start_process(self, name: str, *command: object) -> None:
        self._commands[name] = list(map(str, command))
        self.restart(name)

    def get_state_directory(self, name: str) -> Path:
        return self.work_directory / f"{name}.state"

    def get_broker_settings(self, port: int | None) -> dict[str, object]:
        """Return the settings that select the broker of `start_broker`, through `port` if that is given."""
        if self._broker_port is None:
            return {}
        return {"broker.url": f"mqtt://{LOOPBACK_ADDRESS}:{port or self._broker_port}"}

    def restart(self, name: str) -> None:
        log_file = self.work_directory / f"{name}-{len(self._log_files[name])}.log"
        self._log_files[name].append(log_file)
        self.processes[name] = self._process_group.start_process(self._commands[name], log_file)

    def kill(self, name: str) -> None:
        self.check_running()
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def stop(self, name: str) -> int:
        """Send SIGTERM to the process `name`, and return its exit status."""
        self.processes[name].terminate()
        return self.wait_for_exit(name)

    def wait_for_exit(self, name: str, timeout_s: float = 240) -> int:
        return self.processes.pop(name).wait(timeout_s)

    def read_log(self, name: str, *, all_launches: bool = False) -> str:
        log_files = self._log_files[name] if all_launches else self._log_files[name][-1:]
        return "".join(log_file.read_text() for log_file in log_files)

    def check_running(self) -> None:
        """Raise `RuntimeError` if any of `processes` has exited."""
        for name, process in self.processes.items():
            if process.poll() is not None:
                last_line = read_last_log_line(self._log_files[name][-1])
                raise RuntimeError(f"Process {name} exited with status {process.returncode}. {last_line}")

    def wait_until[T](self, condition: Callable[[], T | None], timeout_s: float = 120, interval_s: float = 0.05) -> T:
        """Return the first truthy result of `condition`."""
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            self.check_running()
            if time.monotonic() > deadline:
                raise TimeoutError(f"The condition was still false after {timeout_s} s. Logs: {self.work_directory}")
            time.sleep(interval_s)
        return result

    def wait_for_status(
        self, condition: Callable[[covey.RunSummary], object], timeout_s: float = 120, interval_s: float = 0.1
    ) -> covey.RunSummary:
        def poll_status() -> covey.RunSummary | None:
            try:
                summary = covey.status(self.project)
            except covey.CoveyError:
                return None
            return summary if condition(summary) else None

        return self.wait_until(poll_status, timeout_s, interval_s)

    def wait_for_updates(self, total_count: int) -> covey.RunSummary:
        return self.wait_for_status(lambda run: run.updates >= total_count)
