"""Runs a generated Compose project: applies the fleet's timeline to its containers, and reports the run's progress."""

import logging
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coordinator.server.launcher import handle_stop_signals
from coordinator.state.summary import RunSummary, SummaryCallback
from coordinator.subprocesses import ProcessGroup, read_last_log_line, stop_processes
from covey.containers.compose import COMPOSE_FILE, get_container_name
from covey.containers.engine import ContainerEngine, ContainerExit
from covey.containers.exchange_files import REPORT_FILE, ContainerStatusReport
from covey.containers.staging import AGENT_DATA_DIRECTORY, COORDINATOR_SERVICE, StagedFleet
from covey.fleet.cast import Cast
from covey.fleet.restart_schedule import RestartSchedule
from covey.fleet.timeline import TimelineEvent, TimelineEventKind
from covey.fleet.timeline_player import TimelinePlayer
from fleet_protocol.errors import CoveyError

logger = logging.getLogger("covey")

_REPORT_POLL_INTERVAL_S = 0.1
_INSPECT_INTERVAL_S = 2.0
_STOP_TIMEOUT_S = "3"
_COORDINATOR_STOP_TIMEOUT_S = "10"
"""This is longer than `_STOP_TIMEOUT_S`, so that the coordinator can save a checkpoint."""
_SIGNAL_EXIT_CODE_OFFSET = 128


class ComposeSupervisor:
    def __init__(
        self,
        engine: ContainerEngine,
        staged_fleet: StagedFleet,
        fleet: Cast,
        process_group: ProcessGroup,
        log_directory: Path,
    ) -> None:
        self._engine = engine
        self._staged_fleet = staged_fleet
        self._fleet = fleet
        self._process_group = process_group
        self._log_directory = log_directory
        compose_path = staged_fleet.directory / COMPOSE_FILE
        self._compose_command = [*engine.compose_command, "-p", staged_fleet.name, "-f", str(compose_path)]
        self._coordinator_container = get_container_name(staged_fleet, COORDINATOR_SERVICE)
        self._services = {get_container_name(staged_fleet, service.name): service for service in staged_fleet.services}
        self._containers_by_device = {
            service.device.name: container for container, service in self._services.items() if service.device
        }
        self._running_containers = {
            container
            for container, service in self._services.items()
            if not (service.device and service.device.conditions.joins_at)
        }
        # This lock is held while a container changes state, so that a scheduled crash is never reported as a failure.
        self._state_lock = threading.Lock()
        self._restart_schedule = RestartSchedule()
        self._last_sequence_number = 0

    def build_images(self) -> None:
        log_path = self._log_directory / "compose-build.log"
        logger.info("building the images, which takes minutes the first time; see %s", log_path)
        self._run_compose("build")

    def run_fleet(self, on_summary: SummaryCallback | None) -> None:
        """Run the containers until the run finishes or is interrupted, and then remove them."""
        with self._remove_containers_on_exit():
            self._run_compose("up", "--no-start", "--no-build")
            self._engine.run("start", *(name for name in self._services if name in self._running_containers))
            agent_count = len(self._running_containers.intersection(self._containers_by_device.values()))
            logger.info("started %d agents in containers", agent_count)
            interrupted = threading.Event()
            with TimelinePlayer(self._fleet, self._apply_event) as player, handle_stop_signals(interrupted.set):
                self._monitor_run(player, on_summary, interrupted)
            self._engine.run("stop", "-t", _COORDINATOR_STOP_TIMEOUT_S, self._coordinator_container)
            self._read_report()

    def _monitor_run(
        self, player: TimelinePlayer, on_summary: SummaryCallback | None, interrupted: threading.Event
    ) -> None:
        previous_summary = None
        next_inspection_time = time.monotonic() + _INSPECT_INTERVAL_S
        while not interrupted.is_set():
            summary = self._read_report().summary
            if summary and not summary.running:
                return
            if summary and summary != previous_summary:
                previous_summary = summary
                player.handle_summary(summary)
                if on_summary:
                    on_summary(summary)
            if time.monotonic() >= next_inspection_time:
                self._handle_exited_containers(summary)
                next_inspection_time = time.monotonic() + _INSPECT_INTERVAL_S
            time.sleep(_REPORT_POLL_INTERVAL_S)

    def _read_report(self) -> ContainerStatusReport:
        """Log the coordinator's new lines, and return its status report. Raise `CoveyError` if that has an error."""
        path = self._staged_fleet.directory / COORDINATOR_SERVICE / REPORT_FILE
        try:
            report = ContainerStatusReport.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return ContainerStatusReport()
        for line in report.log_lines:
            if line.sequence_number > self._last_sequence_number:
                self._last_sequence_number = line.sequence_number
                logger.log(line.level, "%s", line.text)
        if report.error:
            raise CoveyError(report.error)
        return report

    def _apply_event(self, event: TimelineEvent) -> None:
        """Apply a lifecycle or data event. The coordinator's container applies link events, as it runs the relays."""
        container = self._containers_by_device[event.device.name]
        with self._state_lock:
            if event.kind in (TimelineEventKind.START, TimelineEventKind.CRASH, TimelineEventKind.LEAVE):
                self._restart_schedule.cancel_restart(event.device.name)
            match event.kind:
                case TimelineEventKind.START:
                    self._start_container(container)
                case TimelineEventKind.CRASH if container in self._running_containers:
                    self._engine.run("kill", container)
                    self._running_containers.remove(container)
                case TimelineEventKind.LEAVE if container in self._running_containers:
                    self._engine.run("stop", "-t", _STOP_TIMEOUT_S, container)
                    self._running_containers.remove(container)
                case TimelineEventKind.DATA_CHANGE:
                    event.device.write_phase_data(
                        self._staged_fleet.directory / self._services[container].name / AGENT_DATA_DIRECTORY,
                        event.phase,
                    )

    def _start_container(self, container: str) -> None:
        self._engine.run("start", container)
        self._running_containers.add(container)

    def _handle_exited_containers(self, summary: RunSummary | None) -> None:
        """Restart the agents that a signal killed. Raise `CoveyError` for any other container that exited early."""
        with self._state_lock:
            exits = self._engine.get_exited_containers(sorted(self._running_containers))
            final_summary = self._read_report().summary if self._coordinator_container in exits else None
            if final_summary and not final_summary.running:
                return
            for container, container_exit in exits.items():
                self._running_containers.remove(container)
                device = self._services[container].device
                has_failed = container_exit.is_oom_killed or 0 < container_exit.exit_code < _SIGNAL_EXIT_CODE_OFFSET
                if device is None or has_failed:
                    raise self._build_exit_error(container, container_exit)
                if not self._restart_schedule.schedule_restart(device.name, device.conditions.restart_seconds, summary):
                    raise self._build_exit_error(container, container_exit)
            for device_name in self._restart_schedule.pop_due_restarts():
                self._start_container(self._containers_by_device[device_name])

    def _build_exit_error(self, container: str, container_exit: ContainerExit) -> CoveyError:
        service = self._services[container]
        subject = f"The agent {service.device.name}" if service.device else f"The {service.name}"
        if container_exit.is_oom_killed and service.device:
            return CoveyError(
                f"{subject} exceeded its memory limit of {service.device.conditions.memory_mb} MB.",
                hint="Raise [fleet] memory_mb, or give the device less data.",
            )
        log_path = self._log_directory / f"{service.name}.log"
        self._process_group.start_process(
            [self._engine.executable, "logs", "--tail", "1000", container], log_path
        ).wait()
        return CoveyError(f"{subject} exited with status {container_exit.exit_code}. {read_last_log_line(log_path)}")

    def _run_compose(self, subcommand: str, *arguments: str) -> None:
        log_path = self._log_directory / f"compose-{subcommand}.log"
        process = self._process_group.start_process([*self._compose_command, subcommand, *arguments], log_path)
        try:
            process.wait()
        finally:
            # Otherwise an interrupted `up` could create containers after `down` has listed them.
            stop_processes([process])
        if process.returncode:
            raise CoveyError(
                f"`compose {subcommand}` failed in {self._staged_fleet.directory}. {read_last_log_line(log_path)}"
            )

    @contextmanager
    def _remove_containers_on_exit(self) -> Iterator[None]:
        """Start a shell that runs `compose down` when its stdin closes, which happens even after SIGKILL."""
        log_path = self._log_directory / "compose-down.log"
        with log_path.open("wb") as log_file:
            cleanup_process = subprocess.Popen(
                ["/bin/sh", "-c", 'read -r _; exec "$@"', "sh", *self._compose_command, "down", "-t", _STOP_TIMEOUT_S],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        try:
            yield
        finally:
            cleanup_process.communicate()
            if cleanup_process.returncode:
                logger.warning(
                    "containers named %s-* may remain. %s", self._staged_fleet.name, read_last_log_line(log_path)
                )
